"""The listener for MLflow. Only its first call imports that library."""

from __future__ import annotations

import functools
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from tfx_flock.errors import ConfigError
from tfx_flock.storage.notes import Point
from tfx_flock.tracking.listener import Listener, TrackedRun

if TYPE_CHECKING:
    import mlflow

_ID_TAG = "tfx_flock.id"
_STATUSES = {"completed": "FINISHED", "unfinished": "FINISHED", "failed": "FAILED", "diverged": "FAILED"}
_NAME_CHARACTERS, _VALUE_CHARACTERS = 250, 5000


@dataclass
class _Logged:
    """What the server has of one run. A parameter cannot be changed there, and a metric would be added twice."""

    run_id: str
    parameters: set[str]
    latest: dict[str, float]
    steps: dict[str, int]
    is_new: bool = False


class MLflow(Listener):
    """Shows a step in MLflow while it runs: a search as a run with a child for each trial, and a training as a run.

    Args:
        tracking_uri: the server. By default MLflow's own choice, such as `MLFLOW_TRACKING_URI`.
        experiment: its name, by default `MLFLOW_EXPERIMENT_NAME` or "tfx-flock". It is made if it does not exist.
    """

    def __init__(self, tracking_uri: str | None = None, experiment: str | None = None) -> None:
        for name, value in {"tracking_uri": tracking_uri, "experiment": experiment}.items():
            if not (value is None or (isinstance(value, str) and value.strip())):
                raise ConfigError(f"MLflow({name}={value!r}): it must be text that is not empty, or None.")
        self._uri, self._experiment = tracking_uri and tracking_uri.strip(), experiment
        if self._uri and urlsplit(self._uri).password:
            raise ConfigError(
                "MLflow(tracking_uri=...) holds a password, which would be stored with the pipeline. "
                "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD where the step runs."
            )
        if self._uri and re.fullmatch(r"[\w.-]+:\d+/?", self._uri):
            raise ConfigError(f"MLflow(tracking_uri={self._uri!r}): it needs a scheme, as in 'http://{self._uri}'.")
        self._runs: dict[str, _Logged] = {}
        self._asked_for: set[str] = set()

    def on_start(self, run: TrackedRun) -> None:
        client = self._client
        # A call that has failed may have made the run all the same.
        may_exist = run.parent_id is None or not self._runs[run.parent_id].is_new or run.id in self._asked_for
        self._asked_for.add(run.id)
        query = f"tags.`{_ID_TAG}` = '{run.id}'"
        if may_exist and (found := client.search_runs([self._experiment_id], query, max_results=1)):
            run_id, data = found[0].info.run_id, found[0].data
            steps = {key: max(each.step for each in client.get_metric_history(run_id, key)) for key in data.metrics}
            client.update_run(run_id, status="RUNNING")
            self._runs[run.id] = _Logged(run_id, set(data.params), dict(data.metrics), steps)
        else:
            parent = {"mlflow.parentRunId": self._runs[run.parent_id].run_id} if run.parent_id else {}
            tags = {_ID_TAG: run.id, "tfx_flock.kind": run.kind, **parent}
            made = client.create_run(self._experiment_id, _milliseconds(run.started), tags, run.name)
            self._runs[run.id] = _Logged(made.info.run_id, set(), {}, {}, is_new=True)
        self._log(run, [], {"tfx_flock.status": run.status})

    def on_metrics(self, run: TrackedRun, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        given = [
            Metric(_key(name), value, _milliseconds(point.time), point.step)
            for point in points
            for name, value in point.metrics.items()
        ]
        self._log(run, [each for each in given if each.step > self._runs[run.id].steps.get(each.key, -1)], {})

    def on_end(self, run: TrackedRun) -> None:
        from mlflow.entities import Metric

        logged, moment = self._runs[run.id], _milliseconds(run.ended or run.started)
        results = {_key(f"final/{name.removeprefix('metrics/')}"): value for name, value in run.results.items()}
        numbers = {key: value for key, value in results.items() if not isinstance(value, str)}
        changed = [Metric(key, value, moment, 0) for key, value in numbers.items() if _differs(value, logged, key)]
        tags = {key: value for key, value in results.items() if isinstance(value, str)}
        tags |= {"tfx_flock.status": run.status, **{f"uri/{key}": uri for key, uri in run.artifacts.items()}}
        self._log(run, changed, tags)
        self._client.set_terminated(logged.run_id, _STATUSES.get(run.status, "KILLED"), moment)

    @functools.cached_property
    def _client(self) -> mlflow.MlflowClient:
        # It would print two links for each trial.
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        try:
            import mlflow
        except ModuleNotFoundError as error:
            raise ConfigError(f"{error}. Install tfx-flock[mlflow] where the step runs") from None
        return mlflow.MlflowClient(self._uri)

    @functools.cached_property
    def _experiment_id(self) -> str:
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "tfx-flock"
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    def _log(self, run: TrackedRun, metrics: list[mlflow.entities.Metric], tags: Mapping[str, str]) -> None:
        """With any parameters that the server lacks."""
        from mlflow.entities import Param, RunTag

        logged = self._runs[run.id]
        fresh = {
            key: str(value) for name, value in run.parameters.items() if (key := _key(name)) not in logged.parameters
        }
        parameters = [Param(key, text[:_VALUE_CHARACTERS]) for key, text in fresh.items()]
        texts = [RunTag(key, text[-_VALUE_CHARACTERS:]) for key, text in tags.items()]
        self._client.log_batch(logged.run_id, metrics, parameters, texts, synchronous=True)
        logged.parameters.update(fresh)


def _differs(value: float, logged: _Logged, key: str) -> bool:
    """As text, in which NaN equals itself."""
    return str(float(value)) != str(logged.latest.get(key))


def _key(name: str) -> str:
    """MLflow takes few characters in a name, and none that could leave a folder."""
    safe = re.sub(r"[^\w\-. /]", "_", name)[:_NAME_CHARACTERS]
    return posixpath.normpath(safe).lstrip("./") or "_"


def _milliseconds(seconds: float) -> int:
    return round(1000 * seconds)
