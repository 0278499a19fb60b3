"""What a test module tells its test, and the faults that the test has ordered."""

import json
import os
import signal


def note(config, kind, **fields):
    with open(os.path.join(config["notes"], f"{kind}.jsonl"), "a") as file:
        file.write(json.dumps(fields) + "\n")


def strike(config, moment):
    """`faults` gives "kill", "notice" or "error" for some moments. Each comes once."""
    if fault := config.get("faults", {}).get(str(moment)):
        if os.path.exists(mark := os.path.join(config["notes"], f"struck {moment}")):
            return
        open(mark, "w").close()
        if fault == "error":
            raise ValueError("The labels are wrong.")
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGTERM)


def save_result(fn_args, **result):
    os.makedirs(fn_args.serving_model_dir, exist_ok=True)
    with open(os.path.join(fn_args.serving_model_dir, "result.json"), "w") as file:
        json.dump(result, file)
