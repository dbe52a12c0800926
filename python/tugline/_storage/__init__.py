"""Atomic saves of folders: locks, checksums, manifests and the commit."""
