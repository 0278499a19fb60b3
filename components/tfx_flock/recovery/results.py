"""What a `run_fn` has produced so far. A restart begins without it, so a loop's checkpoint brings it back."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from tfx_flock.recovery import archive
from tfx_flock.recovery.checkpoint import Checkpoint, ResultsPart, Writer
from tfx_flock.storage.location import Location


@dataclass(frozen=True)
class Results:
    """The metrics that it has reported, and the files in its model's folder, such as the best weights so far."""

    metrics: dict[str, float] = field(default_factory=dict)
    model: Location | None = None

    def save(self, writer: Writer) -> ResultsPart:
        files = {}
        for file in self.model.files() if self.model else ():
            with file.open() as stream:
                files[file.uri.removeprefix(f"{self.model}/")] = writer.put_stream(stream)
        return ResultsPart(self.metrics, files)

    def restore(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.record.results or ResultsPart({}, {})
        self.metrics.update(saved.metrics)
        for name, blob in saved.model_files.items():
            if self.model and ".." not in Path(name).parts:
                with checkpoint.open(blob) as stream, (copy := archive.temporary_file()).open("wb") as file:
                    shutil.copyfileobj(stream, file)
                (self.model / name).take(copy)
