import psutil


def ancestor(pid, generations=1):
    """Only ever a process that this one started: an orphan's parent may be init, which must not be signalled."""
    process = psutil.Process(pid).parents()[generations - 1]
    if psutil.Process() not in process.parents():
        raise psutil.NoSuchProcess(process.pid, msg="not a descendant of this process")
    return process
