"""How every folder is written: locks, checksums, manifests, and the switch from old to new."""
