"""The module files that ship inside the `tfx` package give what they give under the stock components."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tfx as tfx_package
from tfx import v1 as tfx
from tfx.types import standard_artifacts as types

from tests.support.steps import artifact
from tests.support.stock import StockFailed
from tfx_flock import Replicas, training
from tfx_flock.frameworks.tensorflow import imports

TFX = Path(next(iter(tfx_package.__path__)))
DATA = TFX / "components/testdata"
PENGUIN = TFX / "examples/penguin/penguin_utils_keras.py"
STEPS = {"train_args": json.dumps({"num_steps": 30}), "eval_args": json.dumps({"num_steps": 5})}
SPLITS = '["train", "eval"]'


@pytest.fixture(scope="module")
def transformed(tmp_path_factory):
    """Gives the inputs that a stock Transform makes, and some raw records to serve."""
    made = {}

    def transform(examples, schema, module):
        if module not in made:
            root = tmp_path_factory.mktemp("transform")
            rows = tfx.dsl.Importer(str(examples), types.Examples, properties={"split_names": SPLITS}).with_id("rows")
            described = tfx.dsl.Importer(str(schema), types.Schema).with_id("schema")
            node = tfx.components.Transform(
                rows.outputs["result"],
                described.outputs["result"],
                preprocessing_fn=f"{module}.preprocessing_fn",
                disable_statistics=True,
            )
            metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config(str(root / "metadata.db"))
            beam = ["--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner", "--sdk_container_image=none"]
            tfx.orchestration.LocalDagRunner().run(
                tfx.dsl.Pipeline("p", str(root), metadata, [rows, described, node], beam_pipeline_args=beam)
            )
            made[module] = root / "Transform"
        inputs = {
            "examples": [artifact(types.Examples, next(made[module].glob("transformed_examples/*")))],
            "transform_graph": [artifact(types.TransformGraph, next(made[module].glob("transform_graph/*")))],
            "schema": [artifact(types.Schema, schema)],
        }
        inputs["examples"][0].split_names = SPLITS
        raw = tf.data.TFRecordDataset([str(file) for file in sorted(examples.glob("Split-eval/*"))], "GZIP")
        return inputs, list(itertools.islice(raw.as_numpy_iterator(), 20))

    return transform


def penguins(transformed):
    return transformed(DATA / "penguin/data", DATA / "penguin/schema", "tfx.examples.penguin.penguin_utils_base")


def taxis(module):
    return lambda transformed: transformed(DATA / "csv_example_gen", DATA / "schema_gen", module)


def on_whichever_keras_works(step, monkeypatch, run):
    """Runs stock on the installed Keras, or else on tf_keras, which our steps then get too."""
    try:
        run(stock := step.stock())
    except StockFailed:
        run(stock := step.stock(legacy_keras=True))
        monkeypatch.setattr(imports, "keras_environment", lambda: {"TFX_FLOCK_KERAS": "tf_keras"})
    return stock


def outcome(step, records):
    served = tf.saved_model.load(str(step.output("model") / "Format-Serving"))
    predicted = served.signatures["serving_default"](examples=tf.constant(records))["outputs"]
    losses = training.read_metrics(step.output("model_run"), ["loss", "val_loss"])
    return np.concatenate([np.ravel(predicted), [points[-1].value for points in losses.values()]])


@pytest.mark.parametrize(
    ("path", "data"),
    [
        ("examples/penguin/penguin_utils_keras.py", penguins),
        ("experimental/templates/penguin/models/model.py", penguins),
        ("examples/chicago_taxi_pipeline/taxi_utils.py", taxis("tfx.examples.chicago_taxi_pipeline.taxi_utils")),
        (
            "experimental/templates/taxi/models/keras_model/model.py",
            taxis("tfx.experimental.templates.taxi.models.preprocessing"),
        ),
    ],
    ids=["penguin", "penguin template", "taxi", "taxi template"],
)
def test_run_fn(step, monkeypatch, transformed, path, data):
    step.inputs, records = data(transformed)
    given = {"properties": STEPS, "path": str(TFX / path)}
    stock = on_whichever_keras_works(step, monkeypatch, lambda steps: steps.train("shipped", **given))
    wanted = outcome(stock, records)
    assert np.std(wanted) > 0.01

    step.train("shipped", **given)
    np.testing.assert_allclose(outcome(step, records), wanted, atol=1e-5)

    # The template multiplies its batch by the number of replicas, so it stays as it is, and trains separate models.
    if "templates/penguin" not in path:
        edited = step.root / "edited.py"
        source = (TFX / path).read_text()
        assert source.count("tf.distribute.MirroredStrategy()") == 1
        edited.write_text(
            source.replace("tf.distribute.MirroredStrategy()", "tf.distribute.MultiWorkerMirroredStrategy()")
        )
        given["path"] = str(edited)
    step.execution = 2
    step.train("shipped", Replicas(workers=2), **given)
    np.testing.assert_allclose(outcome(step, records), wanted, atol=1e-4)


def test_the_penguin_tuner_fn(step, monkeypatch, transformed):
    def scores(steps, **settings):
        rows = steps.tune("shipped", properties=STEPS, path=str(PENGUIN), **settings)
        return {(row["learning_rate"], row["num_layers"]): row["score"] for row in rows}

    step.inputs, _ = penguins(transformed)
    wanted = {}
    on_whichever_keras_works(step, monkeypatch, lambda steps: wanted.update(scores(steps)))
    assert len(set(wanted.values())) > 1
    for step.execution, parallel in enumerate((1, 3)):
        found = scores(step, parallel=parallel)
        # The stock search may give up before it has drawn all six points.
        assert (len(found), {point: found[point] for point in wanted}) == (6, pytest.approx(wanted))
