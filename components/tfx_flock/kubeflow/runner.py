"""The runner that compiles a TFX pipeline for open-source Kubeflow Pipelines."""

from __future__ import annotations

import io
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import yaml
from tfx.dsl.compiler import compiler
from tfx.orchestration import pipeline as tfx_pipeline
from tfx.proto.orchestration import pipeline_pb2

from tfx_flock.backends.kubernetes.settings import Kubernetes
from tfx_flock.compat import packaging
from tfx_flock.errors import ConfigError
from tfx_flock.kubeflow import bundled_store, nodes, refusals, spec
from tfx_flock.settings.base import Settings, Text, between, matching
from tfx_flock.storage.location import BRIEF_SECONDS, Location

MAX_CARRIED_WHEEL_BYTES = 24_000


@dataclass(frozen=True, kw_only=True)
class KubeflowRunner(Settings):
    """Compiles a TFX pipeline to a file that open-source Kubeflow Pipelines runs. See docs/kubeflow.md."""

    image: Text
    output: Annotated[str, matching(r".*\.ya?ml", "It must end in .yaml")] = "pipeline.yaml"
    env: dict[str, str] = field(default_factory=dict)
    secret_env: dict[str, str] = field(default_factory=dict)
    claims: dict[str, str] = field(default_factory=dict)
    image_pull_secrets: list[str] = field(default_factory=list)
    retries: Annotated[int, between(0, 100)] = 0
    server_version: (
        Annotated[str, matching(r"v?2\.\d+(\.\d+)?", "It must be a release of Kubeflow Pipelines, such as '2.18'")]
        | None
    ) = None

    def run(self, pipeline: tfx_pipeline.Pipeline) -> None:
        """Writes `output`. The pipeline's components are left as they were.

        Raises:
            ConfigError: the pipeline needs something that the server cannot do.
        """
        root = pipeline.pipeline_info.pipeline_root or bundled_store.ROOT
        refusals.check_pipeline(pipeline, root)
        root = root.rstrip("/")
        with tempfile.TemporaryDirectory() as folder, packaging.modules_packaged(pipeline.components, folder):
            compiled = compiler.Compiler().compile(pipeline)
            wheels = _take_wheels(compiled, folder, root)
        carried = {name: data for name, data in wheels.items() if "://" not in name}
        documents = spec.Builder(compiled, root, self._pods(root), carried).build()
        if pipeline.pipeline_info.pipeline_root:  # The UI offers it. A server may have one of its own for each team.
            documents[0]["defaultPipelineRoot"] = root
        for uri in wheels.keys() - carried:
            if not pipeline.pipeline_info.pipeline_root:
                raise ConfigError(
                    f"{_too_large(wheels[uri])} Name it as pipeline_root: {root} on a server of your own, or "
                    "minio://mlpipeline/private-artifacts/NAMESPACE/v2/artifacts on one that has profiles."
                )
            _upload(uri, wheels[uri])
        Location.of(self.output).write(yaml.safe_dump_all(documents, width=120).encode())

    def _pods(self, root: str) -> spec.Pods:
        given = self._as_backend()
        is_bundled = root.startswith("minio://") and bundled_store.VARIABLE not in {*self.env, *self.secret_env}
        if root.startswith("minio://"):
            given = given.with_variables({bundled_store.VARIABLE: bundled_store.ENDPOINTS[0]}, bundled_store.KEYS)
        server = tuple(map(int, self.server_version.lstrip("v").split(".")[:2])) if self.server_version else None
        return spec.Pods(
            self.image,
            given.env,
            given.secret_env,
            self.claims,
            self.image_pull_secrets,
            self.retries,
            server,
            is_bundled,
        )

    def _as_backend(self) -> Kubernetes:
        return Kubernetes(image=self.image, env=self.env, secret_env=self.secret_env, claims=self.claims)

    def _check(self) -> None:
        try:
            self._as_backend()
        except ConfigError as error:
            raise ConfigError(str(error).replace("Kubernetes(", "KubeflowRunner(", 1)) from None


def _take_wheels(pipeline: pipeline_pb2.Pipeline, folder: str, root: str) -> dict[str, bytes]:
    """Small wheels travel in the file, by name, since the server's store is seldom within reach. Others have a URI."""
    wheels = {}
    for node in (each.pipeline_node for each in pipeline.nodes):
        module, _, wheel = nodes.constant(node, "module_path").partition("@")
        if wheel.startswith(folder):
            data, name = _without_times(Path(wheel)), Path(wheel).name
            name = name if len(data) <= MAX_CARRIED_WHEEL_BYTES else f"{root.partition('?')[0]}/_wheels/{name}"
            wheels[name] = data
            node.parameters.parameters["module_path"].field_value.string_value = f"{module}@{name}"
    return wheels


def _without_times(wheel: Path) -> bytes:
    """So that the same code compiles to the same file, and the server's cache knows its steps."""
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(data := io.BytesIO(), "w") as target:
        for name in sorted(source.namelist()):
            lines = source.read(name)
            lines = b"".join(sorted(lines.splitlines(keepends=True))) if name.endswith("/RECORD") else lines
            target.writestr(zipfile.ZipInfo(name), lines, zipfile.ZIP_DEFLATED, 9)
    return data.getvalue()


def _upload(uri: str, data: bytes) -> None:
    try:
        Location.of(uri, BRIEF_SECONDS).write(data)
    except OSError as error:
        raise ConfigError(
            f"{_too_large(data)} {error} "
            "Give this process access to it, or move the module and its helpers to a folder of their own."
        ) from None


def _too_large(wheel: bytes) -> str:
    return (
        f"The .py files beside a module_file take {len(wheel):,} bytes, and the compiled file holds up to "
        f"{MAX_CARRIED_WHEEL_BYTES:,}, so they must go to the pipeline root."
    )
