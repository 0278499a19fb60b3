"""Trains a digit classifier with PyTorch on two workers. It needs `torch`, and has the digits example's data."""

from __future__ import annotations

import argparse
import json
import os
import runpy
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from tfx import v1 as tfx

from tfx_flock import Replicas, Trainer

HERE = Path(__file__).resolve().parent


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/pytorch"))
    out = parser.parse_args().out.resolve()
    runpy.run_path(str(HERE.parent / "digits/pipeline.py"))["write_examples"](out / "examples")
    examples = tfx.dsl.Importer(
        source_uri=str(out / "examples"),
        artifact_type=tfx.types.standard_artifacts.Examples,
        properties={"split_names": '["train", "eval"]'},
    )
    trainer = Trainer(
        examples=examples.outputs["result"], module_file=str(HERE / "net.py"), replicas=Replicas(workers=2)
    )
    metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config(str(out / "metadata.db"))
    tfx.orchestration.LocalDagRunner().run(
        tfx.dsl.Pipeline("pytorch", str(out / "pipeline"), metadata, [examples, trainer])
    )

    latest = max((out / "pipeline/Trainer/model_run").iterdir(), key=lambda path: int(path.name))
    print(f"Held-out accuracy: {json.loads((latest / 'metrics.json').read_text())['metrics']['accuracy']:.3f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
