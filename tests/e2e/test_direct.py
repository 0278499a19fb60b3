"""`tune` and `train`, from tests, scripts and cells. Replicas import this very file."""

import glob
import json
import os
import runpy
import sys
import textwrap
import types

import keras_tuner
import pytest

import tfx_flock
from tests.support.steps import MODULES, write_examples
from tfx_flock import ConfigError, DataError, JobError, Local, Search, Vertex

pytestmark = pytest.mark.usefixtures("warm")
HERE = Local(in_process=True)
TARGET = 3
SETTINGS = {"offset": 0}
PROCESS = os.getpid()


class Parabola(keras_tuner.GridSearch):
    def run_trial(self, trial):
        assert PROCESS
        return (trial.hyperparameters.Int("x", 0, 5) - TARGET) ** 2 + SETTINGS["offset"]


def search_parabola(fn_args):
    return types.SimpleNamespace(tuner=Parabola(), fit_kwargs={})


def write_arguments(fn_args):
    seen = {name: getattr(fn_args, name) for name in ("hyperparameters", "train_steps", "custom_config", "base_model")}
    for side in ("train", "eval"):
        files = [file for pattern in getattr(fn_args, f"{side}_files") for file in glob.glob(pattern)]
        seen[side] = sorted(map(os.path.realpath, files))
    os.makedirs(fn_args.serving_model_dir)
    with open(os.path.join(fn_args.serving_model_dir, "seen.json"), "w") as file:
        json.dump(seen, file)
    tfx_flock.training.report_metrics({"loss": 0.5})


def seen_by(trained):
    with open(f"{trained.model_path}/seen.json") as file:
        return json.load(file)


def test_functions_of_a_test_file_run_in_replicas(tmp_path):
    tuned = tfx_flock.tune(search_parabola, root=tmp_path, tune_args={"num_parallel_trials": 2})
    assert (tuned.best_hyperparameters.values, tuned.best_score, tuned.model_path) == ({"x": 3}, 0, None)
    assert list(tuned.trials.score) == [9, 4, 1, 0, 1, 4]
    assert (os.path.getsize(tuned.report) > 10**6, tuned.properties["end_reason"]) == (True, "completed")

    trained = tfx_flock.train(write_arguments, root=tmp_path, hyperparameters=tuned, train_args={"num_steps": 7})
    seen = seen_by(trained)
    assert (seen["hyperparameters"]["values"], seen["train_steps"], seen["train"]) == ({"x": 3}, 7, [])
    assert (trained.metrics, trained.report, trained.best_score) == ({"loss": 0.5}, tuned.report, 0)
    assert len(tfx_flock.load_search(tmp_path)) == len(trained.trials) == 6


def test_a_module_file_gives_the_components_result(step):
    config = {"notes": str(step.notes), "oracle": "random", "seed": 1}
    examples = step.inputs["examples"][0]
    examples.span = 7
    tuned = tfx_flock.tune(MODULES / "toy_search.py", examples, root=step.root / "runs", custom_config=config)
    assert tfx_flock.report.sources.search(tuned).ledger.opened.spans == [7]
    step.backend = HERE
    assert sorted(tuned.trials.score) == [row["score"] for row in step.tune(parallel=1, oracle="random", seed=1)]


@pytest.mark.parametrize("change", [("TARGET", 5), ("SETTINGS", {"offset": 1})], ids=["number", "dict"])
def test_a_global_that_replicas_would_not_see_is_refused_and_is_seen_in_process(tmp_path, monkeypatch, change):
    monkeypatch.setitem(globals(), *change)
    with pytest.raises(JobError, match=f"The global variable {change[0]} has another value"):
        tfx_flock.tune(search_parabola if change[0] == "TARGET" else f"{__name__}.search_parabola", root=tmp_path)
    assert not list(tmp_path.glob("Tuner/best_hyperparameters/*"))
    tuned = tfx_flock.tune(search_parabola, root=tmp_path, backend=HERE)
    assert (tuned.best_hyperparameters["x"], tuned.best_score) == (TARGET, SETTINGS["offset"])


SCRIPT = """
import argparse, json, os
import tfx_flock
from helpers import double

parser = argparse.ArgumentParser()
parser.add_argument("--number", type=int, default=1)
args = parser.parse_args()
RATE = 1

def run_fn(fn_args):
    os.makedirs(fn_args.serving_model_dir)
    with open(fn_args.serving_model_dir + "/seen.json", "w") as file:
        json.dump([double(args.number) * RATE, os.getpid(), os.path.dirname(__file__)], file)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs SCRIPT with an ending, as `python my-script.py --number 4` would."""

    def run(ending, **names):
        (tmp_path / "helpers.py").write_text("def double(number):\n    return 2 * number\n")
        (tmp_path / "my-script.py").write_text(SCRIPT + textwrap.dedent(ending))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["my-script.py", "--number", "4"])
        return runpy.run_path("my-script.py", names, "__main__")

    yield run
    sys.modules.pop("helpers", None)


GUARDED = "if __name__ == '__main__':\n    trained = tfx_flock.train(run_fn, backend=backend)"


def test_the_running_script_works_here_and_is_shipped_to_a_cluster(script, emulator, tmp_path):
    number, process, folder = seen_by(script(GUARDED, backend=None)["trained"])
    assert (number, process != os.getpid(), folder) == (8, True, str(tmp_path))
    number, _, folder = seen_by(
        script(GUARDED, backend=Vertex(project="p", region="us-central1", image="i"))["trained"]
    )
    assert (number, "user-code-" in folder, len(emulator.jobs)) == (8, True, 1)


def test_a_file_that_is_given_by_its_path_gets_the_command_line(script):
    assert seen_by(script("if __name__ == '__main__':\n    trained = tfx_flock.train(__file__)")["trained"])[0] == 8


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("tfx_flock.train(run_fn)", "Each replica imports my-script.py"),
        ("if __name__ == '__main__':\n    pass\ntfx_flock.train(run_fn)", "Each replica imports your file"),
        ("if __name__ == '__main__':\n    RATE = 2\n    tfx_flock.train(run_fn)", "variable RATE, which line 16"),
        ("if __name__ == '__main__':\n    args.number = 2\n    tfx_flock.train(run_fn)", "variable args has another"),
    ],
)
def test_a_script_that_replicas_would_run_otherwise_is_refused(script, ending, words):
    with pytest.raises(tfx_flock.FlockError, match=words):
        script(ending)


def test_a_cells_function_runs_in_process_or_the_error_says_how(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    notebook.search_parabola = search_parabola
    exec("def tuner_fn(fn_args):\n    return search_parabola(fn_args)", vars(notebook))  # noqa: S102
    assert tfx_flock.tune(notebook.tuner_fn, root=tmp_path).best_hyperparameters["x"] == 3
    assert "in a notebook's cell or at a prompt, so it runs in this process" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="%%writefile"):
        tfx_flock.tune(notebook.tuner_fn, root=tmp_path, tune_args={"num_parallel_trials": 2})
    with pytest.raises(ConfigError, match="not a function at the top level"):
        tfx_flock.tune(lambda fn_args: None, root=tmp_path, backend=Local())


def test_examples_may_be_any_of_the_usual_paths(tmp_path):
    write_examples(tmp_path / "artifact")
    train, evaluation = (str(tmp_path / f"artifact/Split-{split}/data.gz") for split in ("train", "eval"))
    for stray in (".DS_Store", ".ipynb_checkpoints/data.gz", "_temporary/0/data.gz"):
        (tmp_path / "artifact/Split-train" / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "artifact/Split-train" / stray).touch()
    (plain := tmp_path / "plain [1]").mkdir()
    (plain / "train").symlink_to(tmp_path / "artifact/Split-train")
    (plain / "eval").mkdir()
    (plain / "eval/monday").symlink_to(tmp_path / "artifact/Split-eval")
    for examples, wanted in [
        (plain, ([train], [evaluation])),
        (train, ([train], [])),
        ({"train": f"{tmp_path}/artifact/Split-train/*"}, ([train], [])),
        ({"train": f"{tmp_path}/artifact/*/*.gz", "eval": plain / "eval"}, ([evaluation, train], [evaluation])),
    ]:
        seen = seen_by(tfx_flock.train(write_arguments, examples, root=tmp_path, backend=HERE))
        assert (seen["train"], seen["eval"]) == wanted
    for examples, words in [(plain / "train", "unclear which files"), (tmp_path / "absent", "no file at")]:
        with pytest.raises(DataError, match=words):
            tfx_flock.train(write_arguments, examples, root=tmp_path, backend=HERE)


def test_plain_values_and_an_earlier_model_reach_run_fn(tmp_path):
    first = tfx_flock.train(write_arguments, root=tmp_path, backend=HERE, hyperparameters={"units": 24})
    assert keras_tuner.HyperParameters.from_config(seen_by(first)["hyperparameters"]).Int("units", 8, 64) == 24
    for base in (first, first.model_path):
        second = tfx_flock.train(write_arguments, root=tmp_path, backend=HERE, base_model=base)
        assert seen_by(second)["base_model"] == first.model_path


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"tune_args": {"workers": 2}}, "a dict with num_parallel_trials"),
        ({"custom_config": {"rate": object()}}, "custom_config must be JSON"),
        ({"tuner_fn": "modle.py"}, "is no file"),
        ({"tuner_fn": types.SimpleNamespace()}, "must be a function, not called"),
        ({"train_args": {"splits": ["a"]}}, "no effect without examples"),
        ({"search": {"timeout": 5}}, r"must be Search\("),
        ({"listeners": tfx_flock.MLflow()}, "must be a list"),
    ],
)
def test_a_wrong_argument_is_named_and_leaves_nothing(tmp_path, arguments, words):
    with pytest.raises(ConfigError, match=words):
        tfx_flock.tune(**{"tuner_fn": search_parabola, "root": tmp_path, "search": Search(), **arguments})
    assert list(tmp_path.iterdir()) == []
