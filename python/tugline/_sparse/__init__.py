"""Sparse tables, their files, and the embedding layer on top of them."""
