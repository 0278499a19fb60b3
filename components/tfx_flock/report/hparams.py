"""TensorBoard HParams logs for a whole search.

Without one schema for all trials, TensorBoard shows only the columns of the trials that it read first.
"""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2, summary_v2
from tensorboard.summary.writer import record_writer

from tfx_flock.report import axes, metrics, table
from tfx_flock.search.events import TrialStatus
from tfx_flock.search.ledger import Ledger, Trial
from tfx_flock.storage.location import Location
from tfx_flock.storage.stores.base import CONNECTIONS

_PUBLISHED = (TrialStatus.COMPLETED, TrialStatus.UNFINISHED)
MAX_TRIALS = 10_000
_FILE = "events.out.tfevents.0.tfx-flock"


def write(ledger: Ledger, folder: Location) -> None:
    others = (t for t in ledger.trials.values() if t.is_settled and t.status is not TrialStatus.COMPLETED)
    trials = [*ledger.ranked(), *others][:MAX_TRIALS]
    kinds: dict[str, Callable[..., object]] = {}
    columns = []
    for name in table.parameter_names(ledger):
        values = {table.cell(trial, name) for trial in trials} - {None}
        if numbers := axes.as_numbers(values):
            kinds[name], domain = float, summary_v2.RealInterval(min(numbers), max(numbers))
        else:
            kinds[name] = bool if values and all(isinstance(value, bool) for value in values) else str
            domain = summary_v2.Discrete(set(map(kinds[name], values)), kinds[name])
        columns.append(summary_v2.HParam(name, domain))
    objective = ledger.objective
    finals = {trial.id: metrics.at_best(trial, objective) for trial in trials}
    names = metrics.names([objective.parts, *finals.values()], objective)
    schema = summary_v2.hparams_config_pb(columns, list(map(summary_v2.Metric, names)), ledger.first_time)
    _write(folder, [(0, schema)], ledger.first_time)

    def write_trial(trial: Trial) -> None:
        values = {name: kinds[name](value) for name, value in trial.values.items() if value is not None}
        attempt = trial.attempts[-1]
        summaries = [(0, summary_v2.hparams_pb(values, trial.id, attempt.started))]
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for name, curve in metrics.curves(trial, objective).items():
            for step, value in curve.items():
                by_step[step][f"{name} by epoch"] = value
        summaries += [(step, _scalars(logs)) for step, logs in sorted(by_step.items())]
        # The table shows a metric's last value, and a pruned trial has no score to compare.
        if trial.status in _PUBLISHED:
            summaries.append(
                (0, _scalars({**finals[trial.id], **trial.objectives, objective.name: trial.score or 0.0}))
            )
        _write(folder / f"trial_{trial.id}", [*summaries, (0, _session_end(trial))], attempt.ended or attempt.started)

    with ThreadPoolExecutor(1 if folder.is_nearby else CONNECTIONS) as pool:
        list(pool.map(write_trial, trials))


def _scalars(values: dict[str, float]) -> summary_pb2.Summary:
    return summary_pb2.Summary(value=[{"tag": tag, "simple_value": value} for tag, value in values.items()])


def _session_end(trial: Trial) -> summary_pb2.Summary:
    is_good = trial.status in (*_PUBLISHED, TrialStatus.PRUNED)
    end = {
        "status": api_pb2.STATUS_SUCCESS if is_good else api_pb2.STATUS_FAILURE,
        "end_time_secs": trial.attempts[-1].ended,
    }
    about = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(session_end_info=end))
    summary = summary_pb2.Summary(value=[{"tag": metadata.SESSION_END_INFO_TAG, "tensor": metadata.NULL_TENSOR}])
    summary.value[0].metadata.MergeFromString(about.SerializeToString())
    return summary


def _write(folder: Location, summaries: list[tuple[int, summary_pb2.Summary]], time: float) -> None:
    buffer = io.BytesIO()
    writer = record_writer.RecordWriter(buffer)
    writer.write(event_pb2.Event(wall_time=time, file_version="brain.Event:2").SerializeToString())
    for step, summary in summaries:
        event = event_pb2.Event(wall_time=time, step=step)
        event.summary.MergeFromString(summary.SerializeToString())
        writer.write(event.SerializeToString())
    (folder / _FILE).write(buffer.getvalue())
