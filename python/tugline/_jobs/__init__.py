"""Runs pipeline jobs, graph jobs and scripts, and shows their progress."""
