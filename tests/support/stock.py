"""Runs the stock executors, each in a process of its own that has never imported tfx-flock.

As a script, this imports TFX once and forks for each request on its standard input.
"""

import atexit
import functools
import gc
import json
import os
import subprocess
import sys
import traceback


@functools.cache
def _server(legacy_keras):
    env = {name: value for name, value in os.environ.items() if name != "TF_USE_LEGACY_KERAS"}
    env |= {"TF_USE_LEGACY_KERAS": "1"} if legacy_keras else {}
    server = subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
    )
    atexit.register(server.kill)
    return server


class StockFailed(Exception):
    pass


def execute(kind, inputs, outputs, properties, folder, legacy_keras=False):
    """`kind` is `tuner` or `trainer`. The log and temporary files go to `folder`."""
    from tfx.types import artifact_utils

    folder.mkdir(parents=True, exist_ok=True)
    artifacts = [artifact_utils.jsonify_artifact_dict(side) for side in (inputs, outputs)]
    server = _server(legacy_keras)
    print(json.dumps([kind, *artifacts, properties, str(folder)]), file=server.stdin, flush=True)
    if int(server.stdout.readline()):
        raise StockFailed((folder / "stock.log").read_text()[-3000:])


def _run(kind, inputs, outputs, properties, folder):
    from tfx.components.trainer.executor import GenericExecutor
    from tfx.components.tuner.executor import Executor
    from tfx.types import artifact_utils

    log = os.open(os.path.join(folder, "stock.log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(folder)
    if "module_file" in properties:  # In a pipeline, its siblings come along in the wheel.
        sys.path.append(os.path.dirname(properties["module_file"]))
    executor = {"tuner": Executor, "trainer": GenericExecutor}[kind]
    executor(Executor.Context(tmp_dir=folder, unique_id="1")).Do(
        *map(artifact_utils.parse_artifact_dict, (inputs, outputs)), properties
    )


def _serve():
    sys.path.pop(0)
    gc.disable()
    import tensorflow as tf

    tf.keras.Model  # noqa: B018 (a pipeline settles `tf.keras` before Transform sets the variable)
    import tfx.v1  # noqa: F401

    from tests.support import autograph_cache

    autograph_cache.install()
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        if not (child := os.fork()):
            code = 1
            try:
                _run(*json.loads(line))
                code = 0
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(code)
        print(os.waitpid(child, 0)[1], flush=True)


if __name__ == "__main__":
    _serve()
