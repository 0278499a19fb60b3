"""Frozen settings, checked when the pipeline is defined and carried as JSON execution properties."""
