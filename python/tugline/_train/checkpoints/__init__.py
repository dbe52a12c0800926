"""Checkpoints that open under any layout, and recovery from a lost node."""
