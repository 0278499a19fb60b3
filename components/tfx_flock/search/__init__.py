"""A search's rules, record and protocol. Nothing here imports TensorFlow."""
