"""The table of patches: what a step does without a set, and what it leaves behind."""

import ast
import re
import sys
import types
from pathlib import Path

import keras
import pytest
import tf_keras
from absl import flags

import tfx_flock
from tests.support.restarts import Job
from tests.unit.test_resuming import fit, line
from tfx_flock import ConfigError, JobError, Local, Replicas, Search
from tfx_flock.compat import names, patching, table
from tfx_flock.frameworks.keras import fit_snapshot, random_state, variables
from tfx_flock.frameworks.keras.variable import Variable
from tfx_flock.frameworks.keras.watched_fit import WatchedFit
from tfx_flock.frameworks.tensorflow import data_parallel, tracing
from tfx_flock.recovery import call_site
from tfx_flock.recovery.notice import NOTICE, RestartNeeded

GROUPS = [group for group in vars(names).values() if isinstance(group, type) and names.listed(group)]
ONE_WORKER = (table.KERAS, table.TF_KERAS, table.CHECKPOINTS, table.SAME_DRAWS)


def hide(patcher, name):
    """As if the library had renamed it: it is neither found nor reached."""
    patcher.setattr(name, "name", f"{name.name}_renamed")


def is_needed(name, row):
    return any(name is each for each in row.needs)


def test_every_set_suits_the_installed_libraries_and_every_name_belongs_to_one():
    assert {row.name: row.incompatibility() for row in table.TABLE.values()} == dict.fromkeys(table.TABLE)
    assert [str(n) for n in names.listed(*GROUPS) if not any(is_needed(n, row) for row in table.TABLE.values())] == []


def test_no_private_name_is_used_outside_compat():
    """ruff finds those that are written as attributes. The exceptions here are public names, or their ends."""
    source, found = Path(tfx_flock.__file__).parent, []
    for file in source.rglob("*.py"):
        for node in () if file.parent.name == "compat" else ast.walk(ast.parse(file.read_text())):
            text = getattr(node, "module", None) or getattr(node, "attr", None) or getattr(node, "value", None)
            is_module = isinstance(node, ast.ImportFrom) and re.search(r"\.(python|src)\b", text or "")
            is_name = (
                isinstance(node, ast.Constant)
                and "frameworks" in file.parts
                and re.fullmatch(r"_[a-zA-Z]\w+", str(text))
            )
            if (
                is_module
                or (is_name and text not in ("_function", "_step", "_names", "_order", "_fields"))
                or text == "__internal__"
            ):
                found.append(f"{file.name}: {text}")
    assert found == []


def test_without_any_one_name_its_sets_replace_nothing_and_several_workers_refuse():
    for name in names.listed(*GROUPS):
        with pytest.MonkeyPatch.context() as patcher, table.Patches((said := []).append) as patches:
            hide(patcher, name)
            rows = [row for row in table.TABLE.values() if is_needed(name, row)]
            assert not any(patches.install(row) for row in rows)
            assert all(
                row.feature in text and f"{name} is missing" in text for row, text in zip(rows, said, strict=True)
            )
            if is_needed(name, table.DATA_PARALLEL):
                with pytest.raises(ConfigError, match="Several workers cannot"):
                    data_parallel.install(patches)


@pytest.mark.parametrize(("K", "row"), [(keras, table.KERAS), (tf_keras, table.TF_KERAS)], ids=["keras", "tf_keras"])
def test_without_any_one_name_a_fit_trains_as_stock_and_loses_only_what_the_step_says(tmp_path, K, row):
    def train():
        return fit(job, line(K), epochs=1, steps_per_epoch=1)

    wanted = (job := Job(tmp_path)).calmly(train)
    for number, name in enumerate({id(name): name for each in ONE_WORKER for name in each.needs}.values()):
        (folder := tmp_path / str(number)).mkdir()
        with pytest.MonkeyPatch.context() as patcher:
            hide(patcher, name)
            job = Job(folder)
            assert job.run(train) == wanted, name
        assert len(job.said) == sum(is_needed(name, each) for each in ONE_WORKER), job.said
        assert bool(job.listeners) != is_needed(name, row), name
        assert bool(job.store.names()) != (is_needed(name, row) or is_needed(name, table.CHECKPOINTS)), name


def test_an_untested_keras_is_left_alone_unless_the_user_accepts_it(tmp_path, monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.99.0.dev1")
    job = Job(tmp_path)
    job.run(lambda: [fit(job, line(K), epochs=1) for K in (keras, tf_keras)])
    assert (len(job.listeners), len(job.store.names())) == (1, 1), "tf_keras keeps all of its features"
    assert re.search(r"without the progress.*Keras 3.*this is 3\.99", job.said[0])
    monkeypatch.setenv(table.UNTESTED_VARIABLE, "1")
    assert table.Patches(print).problem(table.KERAS) is None


@pytest.mark.parametrize(
    ("owner", "hook", "lost"),
    [
        (variables, "weights", "checkpoints"),
        (fit_snapshot.FitSnapshot, "__init__", "checkpoints"),
        (fit_snapshot.FitSnapshot, "before_step", "checkpoints"),
        (fit_snapshot.FitSnapshot, "obstacle", "checkpoints"),
        (tracing, "_is_state", "checkpoints"),
        (sys.modules[WatchedFit.__module__], "numbers", "keras"),
        (sys.modules[Job.__module__].Listener, "on_epoch", "keras"),
    ],
)
def test_a_fault_in_our_own_hook_costs_its_feature_and_not_the_training(tmp_path, monkeypatch, owner, hook, lost):
    job = Job(tmp_path)
    wanted = job.calmly(lambda: fit(job, line()))
    monkeypatch.setattr(owner, hook, lambda *_, **__: 1 / 0)
    assert job.run(lambda: fit(job, line())) == wanted
    assert f"{lost!r} is off, as it raised ZeroDivisionError" in job.said[0]
    assert (job.listeners[0].is_watched, job.store.names()) == (lost == "checkpoints", [])


@pytest.mark.parametrize(("owner", "hook"), [(call_site, "user_frames"), (random_state, "capture_quickly")])
def test_a_fault_in_our_own_hook_fails_no_trial(step, monkeypatch, owner, hook):
    step.backend = Local(in_process=True)
    monkeypatch.setattr(owner, hook, lambda: 1 / 0)
    assert len(step.tune("keras_search", 1, keras="keras", tuner="RandomSearch", options={"max_trials": 1})) == 1


def test_a_fault_in_our_own_restore_runs_the_fit_again(tmp_path, monkeypatch):
    job = Job(tmp_path, {6: "kill"})
    wanted = job.calmly(lambda: fit(job, line()))
    monkeypatch.setattr(Variable, "write", lambda *_: 1 / 0)
    assert (job.run(lambda: fit(job, line())), job.starts) == (wanted, 3)


def test_a_set_is_switched_off_by_name_and_a_misspelt_one_is_refused(step, capfd):
    step.backend = Local(env={table.OFF_VARIABLE: "keras, checkpoint"})
    with pytest.raises(ConfigError, match="has 'checkpoint'"):
        step.tune()
    step.backend = Local(env={table.OFF_VARIABLE: "All"})
    assert [row["x"] for row in step.tune(trials=3, directory=str(step.root / "kt"))] == [0, 1, 2]
    assert "goes without parallel trials" in capfd.readouterr().err


def test_several_workers_refuse_an_untested_keras(step):
    (step.root / "model.py").write_text("""
import numpy as np, tensorflow as tf
def run_fn(fn_args):
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        (model := tf.keras.Sequential([tf.keras.layers.Dense(1)])).compile("sgd", "mse")
    model.fit(np.ones((2, 1)), np.ones(2))
""")
    step.backend = Local(env={table.OFF_VARIABLE: "data_parallel_keras"})
    with pytest.raises(JobError, match="Keras 3 cannot give the right result here"):
        step.train("unused", Replicas(workers=2), properties={"module_file": str(step.root / "model.py")})


def upstream():
    """Every attribute of the libraries' modules and classes that is code."""
    libraries = (
        "tensorflow",
        "keras",
        "tf_keras",
        "keras_tuner",
        "absl",
        "signal",
        "logging",
        "warnings",
        "random",
        "pdb",
    )
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in libraries]
    classes = [each for module in modules for each in vars(module).values() if issubclass(type(each), type)]
    code = (types.FunctionType, types.MethodType, types.SimpleNamespace, property, staticmethod)
    return {
        (id(owner), name): each
        for owner in (*modules, *classes)
        for name, each in vars(owner).items()
        if type(each) in code
    }


def changes(before):
    owners = {owner for owner, _ in before}
    return sorted(key[1] for key, each in upstream().items() if key[0] in owners and before.get(key) is not each)


def test_each_set_is_undone(patches, monkeypatch):
    monkeypatch.setattr(flags.FlagValues, "mark_as_parsed", lambda _: None)
    arguments = {"keras": [print], "tf_keras": [print], "late_strategy": [print, print, print], "fresh_seeds": [1]}
    arguments |= {"console": [print, "package"], "flags": [{}], "rehearsal": [3, None]}
    of_other_libraries = (table.TORCH, table.JAX, table.TRANSFORMERS, table.WEIGHTS)  # See tests/frameworks.
    for row in (row for row in table.TABLE.values() if row not in of_other_libraries):
        with patches.applied(row, *arguments.get(row.name, ())):
            pass  # Each imports its own code.
        before = upstream()
        with patches.applied(row, *arguments.get(row.name, ())) as is_in_place:
            assert (is_in_place, bool(changes(before))) == (True, True), row.name
            keras.metrics.MeanAbsoluteError(), tf_keras.metrics.MeanAbsoluteError()
        assert changes(before) == [], row.name


def test_a_patch_on_top_of_ours_stays_and_ours_stops():
    owner = types.SimpleNamespace(function=lambda: "stock")
    with patching.wrapping(owner, "function", lambda original: f"our {original()}"):
        ours = owner.function
        owner.function = lambda: f"their {ours()}"
        assert owner.function() == "their our stock"
    assert owner.function() == "their stock"


def test_a_step_in_the_pipeline_s_process_leaves_nothing_patched_and_cannot_end_it(step):
    step.backend = Local(in_process=True)
    config = {"keras": "keras", "tuner": "RandomSearch", "options": {"max_trials": 1}}
    step.tune("keras_search", 1, Search(pruner="asha", confirm=2, keep_best=1), **config)
    step.train("mishaps", case="worker_dies_after_the_chief")

    def is_ours(each):
        code = getattr(getattr(each, "fget", each), "__code__", None)
        return (isinstance(each, types.SimpleNamespace) and "optimizers" in vars(each)) or "tfx_flock" in getattr(
            code, "co_filename", ""
        )

    assert [key[1] for key, each in upstream().items() if is_ours(each)] == []
    with pytest.raises(RestartNeeded):
        NOTICE.exit()
