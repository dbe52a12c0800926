"""`tugline.DistModel`."""
