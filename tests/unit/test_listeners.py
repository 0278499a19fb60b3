"""What a listener is told, whatever it does and however the step ends."""

import dataclasses
import threading
import time

import pytest
from tfx.types import Channel, standard_artifacts

from tests.support.searches import Driver
from tests.support.steps import artifact
from tests.support.waiting import until
from tfx_flock import ConfigError, Listener, MLflow, TrackedRun, Tuner
from tfx_flock.launch.step import Step
from tfx_flock.search.messages import Progress
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Epoch
from tfx_flock.storage.run import State
from tfx_flock.tracking import delivery, listener, steps
from tfx_flock.tracking.feeds import SearchFeed, TrainingFeed
from tfx_flock.trainer import curves


@dataclasses.dataclass
class Diary(Listener):
    title: str = ""

    def __post_init__(self):
        self.calls, self.trouble = [], lambda call: None

    def _note(self, *call):
        self.trouble(call)
        self.calls.append(call)

    def on_start(self, run):
        self._note("start", run.name)

    def on_metrics(self, run, points):
        for point in points:
            self._note("metrics", run.name, point.step, point.metrics)

    def on_end(self, run):
        self._note("end", run.name, run.status)

    def of(self, name):
        return [(kind, *rest) for kind, run, *rest in self.calls if run == name]


def following(folder, diary, feed=SearchFeed):
    state, outputs = State(Location.of(folder)), {"model_run": [artifact(standard_artifacts.ModelRun, folder / "out")]}
    step = Step("tuner", {}, outputs, {}, None)
    make = (lambda: TrainingFeed(state, step)) if feed is TrainingFeed else lambda: SearchFeed(state)
    return steps.tracked([diary], TrackedRun("ab", "search", "step", {}, time.time()), make, step, state)


def report(search, worker, *steps):
    for step in steps:
        search.coordinator.progress(Progress(*search.lease(worker), step, 1 / step, metrics={"mae": float(step)}))
    search.flush()


def test_a_search_is_told_live_and_a_resumed_one_repeats_nothing(tmp_path):
    def first_run():
        with following(tmp_path, first):
            search = Driver(tmp_path)
            search.ask("a/1")
            search.finish("a/1", 0.5)
            search.ask("a/1")
            report(search, "a/1", 1, 2)
            until(lambda: len(first.of("trial 1")) == 3)
            raise OSError("The job was lost.")

    first, second = Diary(), Diary()
    with pytest.raises(OSError, match="lost"):
        first_run()
    assert first.of("trial 0") == [("start",), ("end", "completed")]
    assert first.of("trial 1")[2:] == [("metrics", 2, {"mae": 2.0, "loss": 0.5}), ("end", "interrupted")]
    assert first.of("step") == [("start",), ("metrics", 1, {"best_score": 0.5}), ("end", "failed")]

    search = Driver(tmp_path, run="run-2")
    search.ask("b/1")
    with following(tmp_path, second):
        report(search, "b/1", 1, 2, 4)
        search.finish("b/1", 0.25)
    assert second.of("trial 0") == []
    assert second.of("trial 1") == [("start",), ("metrics", 4, {"mae": 4.0, "loss": 0.25}), ("end", "completed")]
    assert second.of("step") == [("start",), ("metrics", 2, {"best_score": 0.25}), ("end", "completed")]


def three_trials(folder):
    search = Driver(folder)
    while search.ask("a/1"):
        report(search, "a/1", 1)
        search.finish("a/1")


def test_a_call_that_raises_is_made_again_and_holds_no_other_trial_up(tmp_path, capsys):
    def trouble(call):
        if call[:2] == ("metrics", "trial 0") or (call == ("start", "step") and not outage.is_set()):
            outage.set()
            raise SystemExit("no")

    diary, outage = Diary(), threading.Event()
    diary.trouble = trouble
    three_trials(tmp_path)
    with following(tmp_path, diary):
        until(lambda: len(diary.of("trial 2")) == 3)
    assert (diary.of("trial 0"), diary.of("step")[-1]) == ([("start",)], ("end", "completed"))
    said = capsys.readouterr().err
    assert (said.count("Diary raised"), said.count("has not been told everything")) == (1, 1)


def test_an_error_at_the_very_end_is_tried_again(tmp_path, capsys):
    diary, errors = Diary(), [OSError()]

    def trouble(call):
        if call[:2] == ("end", "step") and errors:
            raise errors.pop()

    diary.trouble = trouble
    with following(tmp_path, diary):
        pass
    assert diary.of("step") == [("start",), ("end", "completed")]
    assert "has not been told" not in capsys.readouterr().err


def test_a_step_ends_while_its_listener_hangs_which_then_gets_no_further_call(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "STUCK_SECONDS", 0.1)
    diary, hanging, release = Diary(), threading.Event(), threading.Event()
    diary.trouble = lambda call: hanging.set() or release.wait(600)
    three_trials(tmp_path)
    with following(tmp_path, diary):
        assert hanging.wait(600)
    assert diary.calls == []
    release.set()
    until(lambda: all(thread.name != "tfx-flock-listener" for thread in threading.enumerate()))
    assert diary.calls == [("start", "step")]


def test_a_trainings_steps_run_on_through_its_fits_and_come_once_after_a_restart(tmp_path):
    outputs = {"model_run": [artifact(standard_artifacts.ModelRun, tmp_path / "out")]}
    run = State(Location.of(tmp_path)).new_run(Step("tuner", {}, outputs, {}, None).execution)
    for epochs in ([1, 2, 1], [1, 2, 1, 2]):
        writer = curves.CurveWriter()
        for done in epochs:
            writer.on_epoch(Epoch(done, 2, {"loss": 1 / done}, is_last=False))
        writer.write(run)
    with following(tmp_path, diary := Diary(), TrainingFeed):
        pass
    assert [(call[1], call[2]["loss"]) for call in diary.of("step")[1:-1]] == [(1, 1), (2, 0.5), (3, 1), (4, 0.5)]


def test_a_dense_curve_is_thinned_and_a_sparse_one_beside_it_is_not(tmp_path):
    writer, run = curves.CurveWriter(), State(Location.of(tmp_path)).new_run("ab")
    for step in range(1, 5001):
        writer.on_report({"loss": 1.0} if step % 999 else {"accuracy": 1.0}, step)
    writer.write(run)
    points = run.curve_part(0).read().points
    assert [point.step for point in points if "accuracy" in point.metrics] == [999, 1998, 2997, 3996, 4995]
    assert (len(points) <= 1005, points[-1].step) == (True, 5000)


def test_a_component_carries_its_listeners_as_json(tmp_path):
    given = [Diary(title="a"), MLflow("http://127.0.0.1:1", experiment="e")]
    tuner = Tuner(Channel(type=standard_artifacts.Examples), module_file="m.py", listeners=given)
    text, said = tuner.exec_properties["flock_listeners"], []
    assert [type(each) for each in listener.decode(text, said.append)] == [Diary, MLflow]
    assert listener.decode(text, said.append)[0] == Diary("a")
    assert listener.decode('[{"kind": "os:system", "args": ["false"], "kwargs": {}}]', said.append) == []
    assert len(said) == 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: listener.encode([Diary(object())]), "must be JSON"),
        (lambda: MLflow("https://me:hunter2@example.invalid"), "holds a password"),
        (lambda: MLflow("localhost:5000"), "needs a scheme"),
    ],
)
def test_a_wrong_listener_is_refused(make, words):
    with pytest.raises(ConfigError, match=words) as refusal:
        make()
    assert "hunter2" not in str(refusal.value)
