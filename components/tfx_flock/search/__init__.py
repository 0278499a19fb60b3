"""The chief of a search: its journal, leases, server and client. No TensorFlow and no TFX."""
