"""Every upstream private name that we use, and the one table of the patches that we make."""
