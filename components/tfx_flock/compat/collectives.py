"""TensorFlow has no public way to ask whether this process ever joined a multi-worker strategy."""

from tensorflow.python.eager import context


def are_configured() -> bool:
    return bool(context.context()._collective_leader)
