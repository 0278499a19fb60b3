"""Tells experiment trackers of a step, from the step's own process. Replicas know nothing of them."""
