"""Steps that report to a real MLflow server on loopback. `make test-mlflow` installs it."""

import shutil
import socket

import pytest
from tfx.types import standard_artifacts

from tests.support import mlflow_server
from tests.support.steps import artifact
from tests.support.waiting import until
from tests.unit.test_cluster import tfx_flock as command
from tfx_flock import JobError, Local, MLflow, Replicas, Search, load_curves
from tfx_flock.tracking import delivery, listener


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    with mlflow_server.serving(tmp_path_factory.mktemp("mlflow")) as address:
        yield address


class Experiment:
    def __init__(self, uri, name):
        import mlflow  # Once its telemetry is off.

        self.client, self.name = mlflow.MlflowClient(uri), name
        self.properties = {"flock_listeners": listener.encode([MLflow(uri, name)])}

    def runs(self):
        found = self.client.get_experiment_by_name(self.name)
        runs = self.client.search_runs([found.experiment_id]) if found else []
        by_name = {run.info.run_name: run for run in runs}
        assert len(by_name) == len(runs), "a run is there twice"
        return by_name

    def curve(self, run, key):
        return sorted((each.step, each.value) for each in self.client.get_metric_history(run.info.run_id, key))


@pytest.fixture
def experiment(uri, request, monkeypatch):
    for name in ("CLOSING_SECONDS", "STUCK_SECONDS"):  # The server shares its cores with other tests.
        monkeypatch.setattr(delivery, name, 120)
    return Experiment(uri, f"it's {request.node.name}")


@pytest.mark.parametrize("loses_its_note", [False, True])
def test_a_search_appears_live_and_a_resumed_one_repeats_nothing(step, experiment, loses_its_note):
    step.backend, search = Local(hourly_price=3600), Search(directory=str(step.root / "state"))
    options = {"search": search, "properties": experiment.properties, "steps": 3, "faults": {"0": "raise", "3": "wait"}}
    first = step.in_background(step.tune, **options)
    until(lambda: (run := experiment.runs().get("trial 3")) and len(experiment.curve(run, "loss")) == 3)
    assert {experiment.runs()[name].info.status for name in ("Tuner", "trial 3")} == {"RUNNING"}
    command("cancel", search.directory)
    with pytest.raises(JobError, match="cancelled"):
        first.result()
    assert experiment.runs()["trial 3"].data.tags["tfx_flock.status"] == "interrupted"

    if loses_its_note:  # As when the step's own process is killed.
        shutil.rmtree(step.root / "state/listeners")
    (step.notes / "go").touch()
    step.execution = 2
    step.tune(**options)

    runs = experiment.runs()
    parent, curves = runs.pop("Tuner"), load_curves(step.output("tuner_results"))
    assert [runs[f"trial {number}"].info.status for number in range(6)] == ["FAILED", *["FINISHED"] * 5]
    assert "ZeroDivisionError" in runs["trial 0"].data.tags["final/error"]
    for number in range(1, 6):
        run, own = runs[f"trial {number}"], curves[curves.trial_id == str(number)]
        assert (run.data.params, run.data.tags["mlflow.parentRunId"]) == ({"x": str(number)}, parent.info.run_id)
        assert experiment.curve(run, "loss") == list(zip(own.step, own.value, strict=True))
        assert experiment.curve(run, "final/score") == [(0, number + 0.1)]
    (results,) = step.outputs["tuner_results"]
    assert (parent.info.status, parent.data.tags["uri/tuner_results"]) == ("FINISHED", results.uri)
    assert (parent.data.metrics["final/best_score"], parent.data.tags["final/best/x"]) == (1.1, "1")
    assert parent.data.metrics["final/cost"] == results.get_float_custom_property("cost") > 0
    assert len(best := experiment.curve(parent, "best_score")) == len(dict(best))


def test_a_training_appears_once_through_a_restart(step, experiment):
    step.backend = Local(hourly_price=1)
    (folder := step.root / "hyperparameters").mkdir()
    (folder / "best_hyperparameters.txt").write_text('{"space": [], "values": {"../rate@1": 0.5}}')
    step.inputs["hyperparameters"] = [artifact(standard_artifacts.HyperParameters, folder)]
    step.train("usual_mistakes", Replicas(checkpoint_interval=0), experiment.properties, best="stop", dies_in=4)

    (run,) = experiment.runs().values()
    curve = experiment.curve(run, "val_loss")
    assert [number for number, _ in curve] == [1, 2, 3, 4, 5, 6]
    assert run.data.metrics["final/val_loss"] == curve[2][1] == pytest.approx(step.result()["val_loss"], rel=1e-4)
    assert run.data.params == {"backend": "Local", "replicas/checkpoint_interval": "0", "rate_1": "0.5"}
    assert (run.data.tags["uri/model"], run.data.metrics["final/cost"] > 0) == (str(step.output("model")), True)


@pytest.mark.parametrize("answers_never", [False, True])
def test_a_server_that_is_down_or_hangs_costs_only_a_warning(step, capfd, answers_never):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if answers_never:
            server.listen()
        listeners = listener.encode([MLflow(f"http://127.0.0.1:{server.getsockname()[1]}")])
        assert len(step.tune(properties={"flock_listeners": listeners})) == 6
    assert "the listener MLflow has not been told everything" in capfd.readouterr().err
