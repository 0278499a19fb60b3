"""What a rehearsal takes, and what a listener costs."""

import contextlib
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tfx_flock
from tests.support import mlflow_server, warm
from tests.support.steps import MODULES
from tfx_flock.compat.patching import patched

PENGUIN = Path(__file__).parent.parent / "pipelines/penguin"


def seconds(function, *args, **kwargs):
    began = time.monotonic()
    function(*args, **kwargs)
    return time.monotonic() - began


def transformed_penguins(root):
    sys.path.insert(0, str(PENGUIN))
    example = runpy.run_path(str(PENGUIN / "pipeline.py"))
    tfx, steps = example["tfx"], example["components"](str(PENGUIN / "data"), root, None, None)[:4]
    metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config(f"{root}/metadata.db")
    pipeline = tfx.dsl.Pipeline("penguin", root, metadata, steps, beam_pipeline_args=example["BEAM_ARGS"])
    tfx.orchestration.LocalDagRunner().run(pipeline)
    (examples,), (graph,) = (
        Path(root, "Transform", key).iterdir() for key in ("transformed_examples", "transform_graph")
    )
    return {
        "examples": examples,
        "transform_graph": graph,
        "train_args": {"num_steps": 20},
        "eval_args": {"num_steps": 3},
    }


def rehearsal():
    """Every process starts cold, and the time of a process that only imports is taken off for each job."""
    module = PENGUIN / "penguin_model.py"
    with tempfile.TemporaryDirectory() as root, patched(subprocess, "Popen", warm.COLD_POPEN):
        inputs = transformed_penguins(root)
        importing = [sys.executable, "-c", "import os, tfx_flock.direct.rehearsing as r; r.preload(); os._exit(0)"]
        imports = seconds(subprocess.run, importing, check=True, capture_output=True)

        def whole():
            tfx_flock.train(module, root=root, hyperparameters=tfx_flock.tune(module, root=root, **inputs), **inputs)

        return {
            "ours": seconds(tfx_flock.rehearse, module, **inputs) - imports,
            "whole": seconds(whole) - 2 * imports,
            "imports": imports,
        }


def listener():
    def search(*uris):
        config = {"notes": root, "trials": 80, "seconds": 1, "steps": 10}
        options = {"custom_config": config, "tune_args": {"num_parallel_trials": 4}}
        listeners = list(map(tfx_flock.MLflow, uris))
        return seconds(tfx_flock.tune, MODULES / "toy_search.py", root=root, listeners=listeners, **options)

    with contextlib.ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory())
        uri, silent = (
            stack.enter_context(mlflow_server.serving(root)),
            stack.enter_context(socket.create_server(("127.0.0.1", 0))),
        )
        search()  # It warms the fork server up.
        return {"none": search(), "mlflow": search(uri), "hung": search(f"http://127.0.0.1:{silent.getsockname()[1]}")}
