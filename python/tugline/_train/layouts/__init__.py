"""Chooses how a pipeline lays its step out over ranks and micro-batches."""
