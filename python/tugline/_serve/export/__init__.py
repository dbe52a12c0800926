"""`tugline.export`: a model as a folder that can be served without its source."""
