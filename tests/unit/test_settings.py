import dataclasses
from pathlib import Path

import numpy as np
import pytest

from tfx_flock import ConfigError, Local, Replicas, Search


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        (Search, {"timeout": 0}, "Search(timeout=0): It must be a positive number of seconds"),
        (Search, {"timeout": float("nan")}, "timeout=nan"),
        (Search, {"timeout": "60"}, "Search(timeout='60'): It must be of type float | None"),
        (Search, {"pruner": "hyperband"}, "'asha', 'median'"),
        (Search, {"directory": ""}, "must not be empty"),
        (Replicas, {"workers": 0}, "from 1 to 1000"),
        (Replicas, {"workers": True}, "type int"),
        (Replicas, {"parameter_servers": 1}, "use 2 or more"),
        (Replicas, {"evaluator": True, "checkpoint_every": 0}, "needs checkpoints"),
        (Local, {"env": {"TF_CONFIG": "{}"}}, "TF_CONFIG of its own"),
    ],
)
def test_a_wrong_value_is_named_with_its_rule(kind, fields, words):
    with pytest.raises(ConfigError) as error:
        kind(**fields)
    assert words in str(error.value)


def test_errors_do_not_show_the_values_of_variables():
    with pytest.raises(ConfigError) as error:
        Local(env={"API_KEY": "hunter2", "bad name": ""})
    assert "hunter2" not in str(error.value)


def test_unknown_options_are_errors():
    with pytest.raises(TypeError, match="timout"):
        Search(timout=1)
    with pytest.raises(ConfigError, match="Did you mean 'timeout'"):
        Search.from_json('{"timout": 1}')


def test_settings_are_frozen_copies_that_survive_json():
    env = {"A": "1"}
    local = Local(env=env)
    env["B"] = "2"
    assert Local.from_json(local.to_json()) == Local(env={"A": "1"})
    assert Search.from_json(Search(directory=Path("/x"), timeout=5).to_json()) == Search(directory="/x", timeout=5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        local.timeout = 1


def test_numpy_s_numbers_are_taken_for_python_s():
    search = Search(timeout=np.float32(0.5), max_failed_trials=np.int64(3), target_score=np.array(1))
    assert search.to_json() == Search(timeout=0.5, max_failed_trials=3, target_score=1).to_json()
    assert Replicas(workers=np.uint8(2), evaluator=np.True_) == Replicas(workers=2, evaluator=True)
