import inspect
import json

import pytest
from tfx import v1 as tfx
from tfx.types import Channel, standard_artifacts

from tfx_flock import ConfigError, Local, Replicas, Search, Trainer, Tuner, TunerExecutor

EXAMPLES = Channel(type=standard_artifacts.Examples)
COMMON = {
    "examples": EXAMPLES,
    "module_file": "m.py",
    "train_args": tfx.proto.TrainArgs(num_steps=3),
    "custom_config": {"a": [1]},
}


@pytest.mark.parametrize(("ours", "stock"), [(Tuner, tfx.components.Tuner), (Trainer, tfx.components.Trainer)])
def test_the_stock_arguments_give_the_stock_node(ours, stock):
    positional = [COMMON.get(name) for name in inspect.signature(stock).parameters]
    expected = stock(**COMMON)
    for made in (ours(**COMMON), ours(*positional)):
        assert (made.id, made.inputs, made.exec_properties) == (
            expected.id,
            expected.inputs,
            expected.exec_properties,
        )
        assert {key: out.type for key, out in made.outputs.items()} == {
            key: out.type for key, out in expected.outputs.items()
        }


def parameter(name, kind=str):
    return tfx.dsl.experimental.RuntimeParameter(name=name, ptype=kind)


@pytest.mark.parametrize(("ours", "stock"), [(Tuner, tfx.components.Tuner), (Trainer, tfx.components.Trainer)])
@pytest.mark.parametrize(
    "arguments",
    [
        {"train_args": {"num_steps": parameter("steps", int)}, "eval_args": {"num_steps": 2}},
        {"train_args": parameter("train"), "module_file": parameter("module")},
        {"train_args": '{"num_steps": 5}', "eval_args": {"splits": [parameter("split")]}},
        {"eval_args": tfx.dsl.placeholders.exec_property("train_args")},
        {"custom_config": parameter("config")},
        {"custom_config": ["a", "list"]},
        {
            "custom_config": {
                "ai_platform_enable_vertex": True,
                "ai_platform_vertex_region": parameter("region"),
                **{f"ai_platform_{kind}_args": {"project": parameter("project")} for kind in ("tuning", "training")},
            }
        },
    ],
)
def test_whatever_constructs_a_stock_component_constructs_ours(ours, stock, arguments):
    made, expected = (sorted(kind(**COMMON | arguments).exec_properties.items()) for kind in (ours, stock))
    assert repr(made) == repr(expected)


def test_the_number_of_parallel_trials_may_be_a_runtime_parameter():
    arguments = {**COMMON, "tune_args": {"num_parallel_trials": parameter("trials", int)}}
    assert Tuner(**arguments).exec_properties == tfx.components.Tuner(**arguments).exec_properties


def test_settings_travel_apart_from_custom_config():
    tuner = Tuner(**COMMON, backend=Local(timeout=5), search=Search(timeout=3))
    assert json.loads(tuner.exec_properties["custom_config"]) == {"a": [1]}
    assert Search.from_json(tuner.exec_properties["flock_search"]).timeout == 3
    assert Trainer(**COMMON, replicas=Replicas(workers=3)).preview()["workers"] == 3


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Tuner(**COMMON, backend="local"), "it must be Local()"),
        (lambda: Trainer(**COMMON, replicas=2), "it must be Replicas(...)"),
        (
            lambda: Tuner(**COMMON, tune_args=tfx.proto.TuneArgs(num_parallel_trials=-1)),
            "num_parallel_trials=-1",
        ),
        (lambda: Tuner(**COMMON, tune_args=tfx.proto.TuneArgs(num_parallel_trials=9999)), "from 1 to 256"),
        (lambda: Tuner(examples=EXAMPLES), "Exactly one of 'module_file' or 'tuner_fn'"),
        (
            lambda: Search(timeout=tfx.dsl.experimental.RuntimeParameter(name="t", ptype=float)),
            "whole settings",
        ),
        (lambda: TunerExecutor().Do({}, {}, {"tuner_fn": "__main__.tuner_fn"}), "replicas cannot import it"),
        (lambda: TunerExecutor().Do({}, {}, {"module_file": "nowhere.py"}), "does not exist"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(make, words):
    with pytest.raises(ValueError) as error:  # noqa: PT011
        make()
    assert words in str(error.value)


def test_a_local_step_inside_someone_elses_cluster_is_refused(step, monkeypatch):
    monkeypatch.setenv(
        "TF_CONFIG",
        json.dumps({"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 0}}),
    )
    with pytest.raises(ConfigError, match="cluster of 2 replicas"):
        step.tune()
