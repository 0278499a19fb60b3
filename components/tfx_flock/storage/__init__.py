"""The state directory: an object store, and the typed files through which a job's processes talk."""
