"""A replica for the backend contract: it records where it runs, and does as its script says."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from tfx_flock import cluster


def preload():
    pass


def main(argv):
    folder, view = Path(argv[0]), cluster.current()
    script = json.loads((folder / "script.json").read_text())
    start = len(list(folder.glob(f"{view.name}.*.seen")))
    seen = {"pid": os.getpid(), "text": os.environ.get("TEXT"), **view.as_dict()}
    (folder / f"{view.name}.new").write_text(json.dumps(seen))
    (folder / f"{view.name}.new").rename(folder / f"{view.name}.{start}.seen")
    deadline = time.monotonic() + 120
    while len(list(folder.glob("*.0.seen"))) < script["replicas"] and time.monotonic() < deadline:
        time.sleep(0.02)
    action = script.get(view.name, ["wait"])[start]
    if action == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "wait":
        time.sleep(120)
    return int(action == "fail")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
