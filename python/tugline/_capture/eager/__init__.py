"""Runs the functions that cannot be traced as Python on a rank, with their gradients."""
