"""A real MLflow server on loopback, with an SQLite store. `make test-mlflow` installs it."""

import contextlib
import os

import psutil

from tests.support.buckets import TOOLS, running
from tfx_flock.processes.resources import Ports

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", no_proxy="*")


@contextlib.contextmanager
def serving(folder):
    """Gives its URI."""
    with contextlib.closing(Ports()) as ports:
        port = ports.take()
        options = [
            "--host=127.0.0.1",
            f"--port={port}",
            "--workers=1",
            f"--backend-store-uri=sqlite:///{folder}/runs.db",
        ]
        with running([TOOLS / "mlflow/bin/mlflow", "server", *options], port) as server:
            try:
                yield f"http://127.0.0.1:{port}"
            finally:
                for child in psutil.Process(server.pid).children(recursive=True):
                    child.kill()
