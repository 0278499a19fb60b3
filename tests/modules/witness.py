"""How the test modules tell a test what happened in their processes. Also a sibling module."""

import json
import os
import time

import numpy as np


def note(config, kind, **fields):
    with open(os.path.join(config["notes"], f"{kind}.jsonl"), "a") as file:
        file.write(json.dumps({"pid": os.getpid(), "time": time.time(), **fields}) + "\n")


def first_time(config, what):
    """True once in a whole test, whichever process asks."""
    try:
        os.mkdir(os.path.join(config["notes"], what))
    except FileExistsError:
        return False
    return True


def replica_pid():
    """This process's parent. An orphan's parent is init, which must never be signalled."""
    parent = os.getppid()
    assert parent != 1, "The replica has ended."
    return parent


def wait_for(config, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not os.path.exists(os.path.join(config["notes"], what)):
        assert time.monotonic() < deadline, f"{what} never appeared"
        time.sleep(0.02)


def save_result(fn_args, result):
    """Stands for the model."""
    os.makedirs(fn_args.serving_model_dir, exist_ok=True)
    with open(os.path.join(fn_args.serving_model_dir, "result.json"), "w") as file:
        json.dump(result, file, default=lambda array: np.array(array).tolist())
