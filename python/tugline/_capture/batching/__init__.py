"""Cuts a step into micro-batches, so that it gives the result of the whole batch."""
