"""Reads the scalars of a TensorBoard log directory, with TensorBoard's own reader."""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tfx_flock.errors import DataError
from tfx_flock.storage.location import BRIEF_SECONDS, Location


class Point(NamedTuple):
    """One logged value of a scalar."""

    step: int
    value: float
    wall_time: float


def read_metrics(directory: str | os.PathLike[str], names: Iterable[str] = ()) -> dict[str, list[Point]]:
    """Each scalar's points in order of step, under names like `validation/epoch_accuracy`.

    Stray files are skipped, and a file that was cut off gives what it has. Where a step was logged
    twice, as after a restart, the later value counts.

    Args:
        names: only these. Keras's names for them, such as `val_accuracy`, are understood too.

    Raises:
        DataError: the directory is missing, or one of `names` is not in it.
    """
    root = Location.of(directory, BRIEF_SECONDS)
    if not root.is_directory():
        raise DataError(f"{root} is not a directory. Give a log directory, such as a Trainer's model_run.")
    found: dict[str, list[Point]] = defaultdict(list)
    for file in root.files():
        if "tfevents" in file.name and not file.name.endswith(".profile-empty"):
            run = file.parent.uri.removeprefix(root.uri).strip("/")
            with tempfile.NamedTemporaryFile() as copy:
                if not file.is_local:
                    file.download(Path(copy.name))
                for tag, point in _scalars(file.uri if file.is_local else copy.name):
                    found[f"{run}/{tag}" if run else tag].append(point)
    series = {
        name: sorted({point.step: point for point in sorted(points, key=lambda p: p.wall_time)}.values())
        for name, points in sorted(found.items())
    }
    wanted = [names] if isinstance(names, str) else list(names)
    return {name: series[_resolve(name, series, root)] for name in wanted} if wanted else series


def _resolve(name: str, series: dict[str, list[Point]], root: Location) -> str:
    as_keras_logs_it = f"validation/epoch_{name[4:]}" if name.startswith("val_") else f"train/epoch_{name}"
    if name in series:
        return name
    matches = [known for known in series if f"/{known}".endswith((f"/{name}", f"/{as_keras_logs_it}"))]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise DataError(f"{name!r} could be any of: {', '.join(matches)}. Give the whole name.")
    raise DataError(f"{root} has no metric {name!r}. It has: {', '.join(series) or 'no scalars at all'}.")


def _scalars(path: str) -> Iterator[tuple[str, Point]]:
    from google.protobuf import message
    from tensorboard.backend.event_processing import event_file_loader
    from tensorboard.compat import tf
    from tensorboard.util import tensor_util

    # Only a tag's first event need say what kind it is. The loader turns legacy summaries into tensors.
    plugins: dict[str, str] = {}
    try:
        for event in event_file_loader.EventFileLoader(path).Load():
            for value in event.summary.value:
                if plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name) == "scalars":
                    number = tensor_util.make_ndarray(value.tensor).item()
                    yield value.tag, Point(event.step, float(number), event.wall_time)
    except (tf.errors.DataLossError, message.DecodeError):
        return
