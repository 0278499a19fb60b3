"""gs:// through TensorFlow's own filesystem, which is how user code and the stock components reach it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.buckets import googleapis
from tests.support import buckets

EXAMPLE = Path(__file__).parents[2] / "pipelines/penguin"


def run(*words):
    command = [*googleapis.NAMESPACES, sys.executable, "-m", googleapis.__name__, sys.executable, *map(str, words)]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=550)
    assert ran.returncode == 0, ran.stderr[-6000:]
    return ran.stdout


@pytest.mark.timeout(600)
def test_the_penguin_pipeline_runs_from_a_bucket(tmp_path):
    root = f"gs://{buckets.BUCKET}/penguin"
    output = run(EXAMPLE / "pipeline.py", "--backend", "vertex", "--emulate", "--root", root, "--out", tmp_path)
    assert float(re.search(r"Held-out accuracy: +(\S+)", output)[1]) >= 0.9
    assert list((tmp_path / "serving").glob("*/saved_model.pb"))


def test_a_replicas_tensorflow_outwaits_its_usual_ten_tries():
    script = f"""
import os, pathlib, threading
os.environ.update(GCS_RETRY_CONFIG_INIT_DELAY_TIME_US="1000", GCS_RETRY_CONFIG_MAX_DELAY_TIME_US="1000")
from tfx_flock.frameworks.tensorflow import imports
imports.preload()
import tensorflow as tf
tf.io.write_file("gs://{buckets.BUCKET}/file", "content")
(outage := pathlib.Path(os.environ["TEST_OUTAGE_FILE"])).touch()
threading.Timer(12, outage.unlink).start()  # Each try adds up to a second, so ten are over by then.
print(tf.io.read_file("gs://{buckets.BUCKET}/file").numpy())"""
    assert run("-c", script).strip() == "b'content'"
