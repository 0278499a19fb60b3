"""Tuning, training and rehearsing from a script or a test, with no pipeline."""
