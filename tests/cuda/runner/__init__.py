"""Runs the GPU checks, and bundles them for other hosts. It needs only the standard library."""
