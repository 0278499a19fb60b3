"""Trains a digit classifier on two workers, while an evaluator scores each epoch's checkpoint.

The data ships with scikit-learn: E. Alpaydin and C. Kaynak's optical digits, from the UCI repository.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tensorflow as tf
from sklearn.datasets import load_digits
from tfx import v1 as tfx

from tfx_flock import Replicas, Trainer, training


def write_examples(folder: Path) -> None:
    """Every fifth image is held out."""
    images, digits = load_digits(return_X_y=True)
    for split in ("train", "eval"):
        (folder / f"Split-{split}").mkdir(parents=True, exist_ok=True)
        with tf.io.TFRecordWriter(str(folder / f"Split-{split}/digits.gz"), "GZIP") as writer:
            for row in (row for row in range(len(digits)) if (row % 5 == 0) == (split == "eval")):
                example = tf.train.Example()
                example.features.feature["pixels"].float_list.value.extend(images[row])
                example.features.feature["digit"].int64_list.value.append(int(digits[row]))
                writer.write(example.SerializeToString())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/digits"))
    out = parser.parse_args().out.resolve()
    write_examples(out / "examples")
    examples = tfx.dsl.Importer(
        source_uri=str(out / "examples"),
        artifact_type=tfx.types.standard_artifacts.Examples,
        properties={"split_names": '["train", "eval"]'},
    )
    trainer = Trainer(
        examples=examples.outputs["result"],
        module_file=str(Path(__file__).resolve().parent / "digits_model.py"),
        replicas=Replicas(workers=2, evaluator=True),
    )
    metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config(str(out / "metadata.db"))
    pipeline = tfx.dsl.Pipeline("digits", str(out / "pipeline"), metadata, [examples, trainer])
    tfx.orchestration.LocalDagRunner().run(pipeline)

    logs = max((out / "pipeline/Trainer/model_run").iterdir(), key=lambda path: int(path.name))
    for point in training.read_metrics(logs, ["evaluator/accuracy"])["evaluator/accuracy"]:
        print(f"Held-out accuracy after epoch {point.step}: {point.value:.3f}")
    print(f"TensorBoard logs: {logs}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
