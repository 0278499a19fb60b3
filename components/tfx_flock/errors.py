"""The exceptions that tfx-flock raises on purpose."""


class FlockError(Exception):
    """Base of every error below. Its message is written for the user."""


class ConfigError(FlockError, ValueError):
    """A setting is wrong, and nothing was started."""


class ClusterError(ConfigError):
    """The error for a `TF_CONFIG` or `CLUSTER_SPEC` that is malformed or ambiguous."""


class EndlessData(ConfigError):
    """The error for a call that would read data with no end, and has no count of steps."""


class MissingFunction(ConfigError):
    """The error for a module that has no `tuner_fn`, or no `run_fn`."""


class DataError(FlockError):
    """The error for input files or logs that cannot be read as what they claim to be."""


class JobError(FlockError, RuntimeError):
    """A job failed, timed out or was cancelled."""


class JournalError(FlockError):
    """A search's journal is damaged, too new, or belongs to another search."""
