"""A folder as one ZIP object. Both components keep their checkpoints in this form."""

from __future__ import annotations

import io
import logging
import os
import zipfile
from pathlib import Path

from tfx_flock.storage.location import Location


def store(folder: Path, target: Location, leave_out: str | None = None) -> bool:
    """Writes all but the entry `leave_out`, durably. False, with nothing written, if there are no files."""
    files = [file for file in _regular_files(folder) if file.parts[0] != leave_out]
    if not files:
        return False
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zipped:
        for file in files:
            try:
                zipped.write(folder / file, file)
            except (FileNotFoundError, PermissionError) as error:
                logging.getLogger(__name__).warning("A file is left out of a checkpoint: %r", error)
    target.write(archive.getvalue(), durable=True)
    return True


def fetch(source: Location, folder: Path) -> None:
    """Raises FileNotFoundError, or zipfile.BadZipFile."""
    zipfile.ZipFile(io.BytesIO(source.read())).extractall(folder)


def _regular_files(folder: Path) -> list[Path]:
    """Not pipes, sockets or broken links, which hold nothing that another process could use."""
    paths = (Path(root, name) for root, _, names in os.walk(folder) for name in names)
    return [path.relative_to(folder) for path in paths if os.path.isfile(path) and _is_text(path.relative_to(folder))]


def _is_text(path: Path) -> bool:
    return not any("\udc80" <= character <= "\udcff" for character in str(path))
