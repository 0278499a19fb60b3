"""Tunes the learning rate of a small pretrained text model, and fine-tunes it. It needs `transformers[torch]`.

The task is to tell which part of Python's standard library a docstring is from. The data is read from your own Python,
and is under the Python Software Foundation's licence. The model is downloaded from the Hugging Face Hub.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import json
import os
import random
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tensorflow as tf
from tfx import v1 as tfx

from tfx_flock import Search, Trainer, Tuner

TOPICS = {
    "numbers": ["math", "statistics", "decimal", "fractions"],
    "mail": ["mailbox", "imaplib", "smtplib"],
    "logging": ["logging", "logging.handlers"],
    "archives": ["tarfile", "zipfile", "shutil", "gzip"],
}
ROWS_OF_A_TOPIC = 100


def first_lines(module_names: list[str]) -> list[str]:
    found = set()
    for module in map(importlib.import_module, module_names):
        classes = [
            each for each in vars(module).values() if inspect.isclass(each) and each.__module__ == module.__name__
        ]
        for owner in (module, *classes):
            public = (each for name, each in vars(owner).items() if name[0] != "_" and inspect.isroutine(each))
            found |= {each.__doc__.strip().splitlines()[0] for each in public if each.__doc__}
    return sorted(found)


def write_examples(folder: Path) -> None:
    """Every fifth row is held out."""
    rows, draws = [], random.Random(0)
    for label, module_names in enumerate(TOPICS.values()):
        lines = first_lines(module_names)
        rows += [(line, label) for line in draws.sample(lines, min(len(lines), ROWS_OF_A_TOPIC))]
    for split in ("train", "eval"):
        (folder / f"Split-{split}").mkdir(parents=True, exist_ok=True)
        with tf.io.TFRecordWriter(str(folder / f"Split-{split}/lines.gz"), "GZIP") as writer:
            for text, label in (row for number, row in enumerate(rows) if (number % 5 == 0) == (split == "eval")):
                example = tf.train.Example()
                example.features.feature["text"].bytes_list.value.append(text.encode())
                example.features.feature["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/text"))
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="its name, or a folder")
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    write_examples(out / "examples")
    examples = tfx.dsl.Importer(
        source_uri=str(out / "examples"),
        artifact_type=tfx.types.standard_artifacts.Examples,
        properties={"split_names": '["train", "eval"]'},
    )
    inputs = {
        "examples": examples.outputs["result"],
        "module_file": str(Path(__file__).resolve().parent / "text_model.py"),
        "custom_config": {"model": arguments.model, "labels": list(TOPICS)},
    }
    tuner = Tuner(**inputs, tune_args=tfx.proto.TuneArgs(num_parallel_trials=2), search=Search(pruner="auto"))
    trainer = Trainer(**inputs, hyperparameters=tuner.outputs["best_hyperparameters"])
    metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config(str(out / "metadata.db"))
    pipeline = tfx.dsl.Pipeline("text", str(out / "pipeline"), metadata, [examples, tuner, trainer])
    tfx.orchestration.LocalDagRunner().run(pipeline)

    latest = max((out / "pipeline/Trainer/model_run").iterdir(), key=lambda path: int(path.name))
    print(f"Held-out accuracy: {json.loads((latest / 'metrics.json').read_text())['metrics']['eval_accuracy']:.3f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
