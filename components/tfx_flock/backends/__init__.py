"""Where jobs run: a folder for each backend, and `table`, which names them."""
