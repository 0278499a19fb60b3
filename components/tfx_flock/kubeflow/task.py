"""All that a compiled file tells one step. Compiled files outlive releases, so it has a version."""

from __future__ import annotations

import base64
import json
import zlib
from dataclasses import dataclass, field

from tfx.proto.orchestration import pipeline_pb2

from tfx_flock import jsonable
from tfx_flock.errors import ConfigError

VERSION = 1


@dataclass(frozen=True)
class Task:
    """The settings of one compiled step."""

    version: int
    pipeline: str
    """A TFX Pipeline message with this node alone, as `to_text` gives it."""
    sources: dict[str, list[str]]
    """For each of the node's input keys, the task's inputs that feed it."""
    wheels: dict[str, str] = field(default_factory=dict)
    """By file name, as `to_text` gives them."""
    env: dict[str, str] = field(default_factory=dict)
    secret_env: dict[str, str] = field(default_factory=dict)
    root: str = ""
    """The pipeline root that the keys were chosen for."""
    mounts: list[str] = field(default_factory=list)

    def to_argument(self) -> str:
        """Argo, Kubernetes and the launcher each expand `{{...}}` or `$(...)` in a command, and base64 has neither."""
        return to_text(zlib.compress(jsonable.encode(self), 9))

    @classmethod
    def from_argument(cls, text: str) -> Task:
        fields = json.loads(zlib.decompress(base64.b64decode(text)))
        if fields["version"] > VERSION:
            raise ConfigError("A newer tfx-flock than the image's compiled this pipeline. Upgrade it in the image.")
        return jsonable.load(cls, fields)

    def message(self) -> pipeline_pb2.Pipeline:
        return pipeline_pb2.Pipeline.FromString(base64.b64decode(self.pipeline))


def to_text(data: bytes) -> str:
    return base64.b64encode(data).decode()
