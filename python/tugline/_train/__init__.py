"""`tugline.Pipeline`: its programs, its state and its optimiser."""
