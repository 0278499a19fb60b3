"""Every use of an upstream private name. One workaround a file, each with its reason."""
