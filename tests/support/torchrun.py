"""Runs a module's `run_fn` under the real torchrun, with nothing of ours. As a script, this is one of its processes."""

import importlib
import json
import os
import subprocess
import sys
import time
import types

LAUNCHER = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def start(module, folder, processes, **config):
    (folder / "notes").mkdir(parents=True)
    given = json.dumps({"notes": str(folder / "notes"), **config})
    command = [*LAUNCHER, f"--nproc-per-node={processes}", "-m", __name__, module, folder, given]
    return subprocess.Popen(command, env={**os.environ, "USE_TF": "0"})


def run(module, folder, processes, **config):
    """Returns what the module wrote as its result."""
    with start(module, folder, processes, **config) as launcher:
        try:
            assert launcher.wait(200) == 0
        finally:
            launcher.terminate()
    return json.loads((folder / "model/result.json").read_text())


def _helpers_that_do_nothing(folder):
    def checkpoint_dir():
        os.makedirs(shared := f"{folder}/checkpoints", exist_ok=True)
        return shared

    return types.SimpleNamespace(
        checkpoint_dir=checkpoint_dir,
        restore_checkpoint=lambda state: (state, 0),
        save_checkpoint=lambda state, step: None,
        report_metrics=lambda metrics, step: None,
        TransformersCallback=lambda: importlib.import_module("transformers").TrainerCallback(),
    )


if __name__ == "__main__":
    module, folder, config = sys.argv[1:]
    sys.modules["tfx_flock"] = types.SimpleNamespace(training=_helpers_that_do_nothing(folder))
    arguments = types.SimpleNamespace(custom_config=json.loads(config), serving_model_dir=f"{folder}/model")
    # Gloo can deadlock as it frees a group, so this process leaves that to its exit.
    importlib.import_module("torch.distributed").destroy_process_group = lambda: None
    importlib.import_module(module).run_fn(arguments)
    time.sleep(1)  # Its peers may still be reading its last message.
    os._exit(0)
