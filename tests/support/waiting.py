import time

import psutil


def until(condition, seconds=600):
    """Returns the first truthy value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def ending_of(backend, job):
    """The job's final status."""
    deadline = time.monotonic() + 120
    while not (status := backend.status(job)).state.is_final:
        assert time.monotonic() < deadline, f"still {status}"
        time.sleep(backend.poll_seconds)
    return status
