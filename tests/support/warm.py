"""Starts `python -m tfx_flock...` commands as real processes that skip only the import of TFX."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preloaded"])
_MODULES = ("tfx_flock.backends.local.host", "tfx_flock.replica", "tfx_flock.diagnosis.probe", "tfx_flock.kubeflow")
_MAIN = sys.modules["__main__"]
COLD_POPEN = subprocess.Popen


def use(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", Popen)


def start_executor(root, backend=None, **config):
    """Runs a search's executor in a process of its own, whose job is then a true child of that process."""
    process = CONTEXT.Process(target=_execute, args=(dict(os.environ), root, backend, config))
    process.start()
    return process


def _execute(env, root, backend, config):
    from tests.support.steps import Steps

    global CONTEXT
    CONTEXT, subprocess.Popen = multiprocessing.get_context("fork"), Popen
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    steps = Steps(root)
    steps.backend = backend
    steps.tune(**config)


class Popen(COLD_POPEN):
    def __new__(cls, args, *rest, **options):
        is_ours = isinstance(args, list) and len(args) > 2 and args[1] == "-m" and args[2] in _MODULES
        if is_ours and options["env"].get("TFX_FLOCK_KERAS", "keras") == "keras":
            return _Forked(args, options["env"], options["stdout"].name)
        return super().__new__(cls)


class _Forked:
    def __init__(self, args, env, log):
        ready, child_end = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_run, args=(args[2:], env, log, os.getpid(), child_end))
        # The child would import a script that a test is running as `__main__`.
        running, sys.modules["__main__"] = sys.modules["__main__"], _MAIN
        self._process.start()
        sys.modules["__main__"] = running
        assert ready.poll(120)
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("python", timeout)
        return self.poll()


def _run(argv, env, log, starter, ready):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    sys.argv = [str(os.getppid()) if word == str(starter) else word for word in argv]
    ready.send(None)
    sys.modules.pop(argv[0], None)
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
