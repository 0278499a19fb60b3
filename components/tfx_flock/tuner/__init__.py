"""The Tuner: its component, its executor, and what its replicas do."""
