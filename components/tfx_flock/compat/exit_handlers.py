"""Runs a forked child's own `atexit` handlers, such as an experiment tracker's last upload.

Children leave through `os._exit`, because tearing TensorFlow down takes seconds and can hang on a lost
peer. Python has no public way to drop the parent's handlers, or to run the rest.
"""

import atexit


def forget() -> None:
    atexit._clear()


def run() -> None:
    atexit._run_exitfuncs()
