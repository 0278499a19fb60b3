"""Optional helpers for a `run_fn`. A module file works without them."""
