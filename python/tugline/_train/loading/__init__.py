"""`tugline.DataLoader`, and how each replica loads its own share of a batch."""
