"""Where an executor finds each artifact: at its URI, or in the launcher's copy on this pod's disk."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ml_metadata.proto import metadata_store_pb2
from tfx import types
from tfx.types import artifact_utils, value_artifact

from tfx_flock.errors import ConfigError
from tfx_flock.jsonable import JsonObject
from tfx_flock.kubeflow import metadata
from tfx_flock.storage.location import Location
from tfx_flock.storage.stores import table


@dataclass(frozen=True)
class RuntimeArtifact:
    """An artifact as the server gives it, with no type."""

    uri: str
    name: str = ""
    metadata: JsonObject = field(default_factory=dict)


def needs_copy(uri: str) -> bool:
    """TensorFlow and Beam reach `gs://` by themselves, also from Dataflow."""
    return table.scheme_of(uri) in ("s3", "minio")


def remove_markers(uri: str) -> None:
    """TensorFlow marks each folder with an empty object, which a later step's launcher would copy as a file."""
    for name in ("", *(entry.name for entry in Location.of(uri).walk() if entry.is_folder)):
        (Location.of(uri) / name).delete()


class Places:
    """The paths of one step's artifacts."""

    def __init__(self, copies: Mapping[str, str]) -> None:
        """`copies` has the local path of each URI that is not to be used as it is."""
        self._copies = {uri.rstrip("/"): path.rstrip("/") for uri, path in copies.items()}

    def path(self, uri: str) -> str:
        return self._copies.get(uri.rstrip("/"), uri)

    def inputs(self, given: RuntimeArtifact, kind: metadata_store_pb2.ArtifactType) -> list[types.Artifact]:
        artifacts = []
        for message in metadata.artifacts_in(given.metadata):
            message.uri = self.path(given.uri) + message.uri
            message.id = int(given.name) if given.name.isdecimal() else zlib.crc32(given.uri.encode())
            artifacts.append(artifact := artifact_utils.deserialize_artifact(kind, message))
            is_folder = not isinstance(artifact, value_artifact.ValueArtifact)
            if is_folder and self.path(given.uri) != given.uri and not os.path.exists(artifact.uri):
                os.makedirs(artifact.uri)  # A bucket keeps no empty folder.
        return artifacts

    def describe(self, key: str, uri: str, artifacts: Sequence[types.Artifact]) -> JsonObject:
        """The metadata of an output, with no path of this pod in it."""
        messages = []
        for artifact in artifacts:
            if not f"{artifact.uri}/".startswith(f"{self.path(uri)}/"):
                raise ConfigError(
                    f"The executor moved its output {key!r} to {artifact.uri}. Kubeflow Pipelines records only "
                    f"what lies in the output's own folder, so write it to {self.path(uri)}."
                )
            message = metadata_store_pb2.Artifact(uri=artifact.uri.removeprefix(self.path(uri)))
            for kind in ("properties", "custom_properties"):
                for name, value in getattr(artifact.mlmd_artifact, kind).items():
                    (copy := getattr(message, kind)[name]).CopyFrom(value)
                    if value.string_value:
                        copy.string_value = self._uri(value.string_value)
            messages.append(message)
        return metadata.of(messages)

    def _uri(self, text: str) -> str:
        for uri, path in self._copies.items():
            if f"{text}/".startswith(f"{path}/"):
                return uri + text.removeprefix(path)
        return text
