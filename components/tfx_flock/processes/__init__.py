"""Child processes, and the ports, cores and GPUs that they share."""
