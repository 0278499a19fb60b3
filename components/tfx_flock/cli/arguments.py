"""Reads arguments that several commands take."""

from __future__ import annotations

import json
from pathlib import Path

from tfx_flock.errors import ConfigError


def json_or_file(flag: str, given: str, example: str) -> str:
    if (given := given.strip()).startswith("{"):
        return given
    try:
        data = Path(given).expanduser().read_bytes()
        return data.decode(json.detect_encoding(data))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{flag} is neither JSON nor a file of it ({type(error).__name__}). Give {example}."
        ) from None
