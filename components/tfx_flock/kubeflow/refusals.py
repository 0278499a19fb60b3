"""What open-source Kubeflow Pipelines cannot do, said before anything runs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence

from tfx.components import InfraValidator
from tfx.components.example_gen import driver
from tfx.dsl.components.base import base_component, base_driver, base_node
from tfx.dsl.components.common import importer
from tfx.orchestration import pipeline as tfx_pipeline
from tfx.proto.orchestration import executable_spec_pb2, pipeline_pb2

from tfx_flock.backends import fallbacks
from tfx_flock.backends import table as backends
from tfx_flock.errors import ConfigError
from tfx_flock.kubeflow.nodes import channels_of, class_path, constant
from tfx_flock.kubeflow.places import needs_copy
from tfx_flock.launch import component
from tfx_flock.storage.location import is_local
from tfx_flock.storage.stores.table import scheme_of

_OPTIONS = pipeline_pb2.NodeExecutionOptions
_PLAIN_TRIGGERS = (_OPTIONS.TRIGGER_STRATEGY_UNSPECIFIED, _OPTIONS.ALL_UPSTREAM_NODES_SUCCEEDED)
_REMOTE_BEAM = re.compile(r"--runner[= ]\S*(dataflow|flink|spark|portable|samza)\w*( |$)", re.IGNORECASE)
_NO_RESOLVERS = "has no Resolvers. Name the artifact with an Importer, whose source_uri may be a RuntimeParameter"


def refusal(node: str, problem: str) -> ConfigError:
    return ConfigError(f"{node} cannot run on Kubeflow Pipelines, which {problem}.")


def check_pipeline(pipeline: tfx_pipeline.Pipeline, root: object) -> None:
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,127}", name := pipeline.pipeline_info.pipeline_name):
        raise ConfigError(f"pipeline_name={name!r}: it must be up to 128 lowercase letters, digits or -.")
    if not (isinstance(root, str) and re.match(r"(minio|s3|gs)://[^/]", root)):
        raise ConfigError(
            f"pipeline_root={root!r}: Kubeflow Pipelines takes only minio://, s3:// and gs:// roots. "
            "Give one, or '' for the server's own store."
        )
    if pipeline.execution_mode is not tfx_pipeline.ExecutionMode.SYNC:
        raise refusal(name, "runs each step once for each run. Use ExecutionMode.SYNC")
    if not pipeline.components:
        raise refusal(name, "needs a step to run. Give the pipeline components")
    for node in pipeline.components:
        _check_kind(node)


def _check_kind(node: base_node.BaseNode) -> None:
    if isinstance(node, tfx_pipeline.Pipeline):
        raise refusal(node.id, "is not given pipelines inside pipelines. List its components in the outer one")
    if isinstance(node, InfraValidator):
        raise refusal(node.id, "gives a model server no way to read the model. Remove it")
    if not isinstance(node, base_component.BaseComponent | importer.Importer):
        raise refusal(node.id, _NO_RESOLVERS)
    has_own_driver = isinstance(node, base_component.BaseComponent) and node.driver_class is not base_driver.BaseDriver
    if has_own_driver and not issubclass(node.driver_class, driver.Driver):
        raise refusal(node.id, f"has no ML Metadata for {node.driver_class.__name__}. Do its work in the executor")


def check_node(node: pipeline_pb2.PipelineNode, known: Iterable[str]) -> None:
    name, options, known = node.node_info.id, node.execution_options, set(known)
    if node.inputs.input_graphs:
        raise refusal(name, f"has no ForEach, and {_NO_RESOLVERS}")
    for key in node.inputs.inputs:
        channels = channels_of(node, key)
        if not channels or any(
            each.producer_node_query.id not in known or each.HasField("metadata_connection_config") for each in channels
        ):
            raise refusal(name, f"passes only the outputs of this run's steps. Give its input {key!r} an Importer")
    for key, output in node.outputs.outputs.items():
        if output.artifact_spec.external_artifact_uris or output.artifact_spec.is_async:
            raise refusal(name, f"keeps outputs under the run's root, at the step's end. Make {key!r} an ordinary one")
    if options.strategy not in _PLAIN_TRIGGERS or options.node_success_optional:
        raise refusal(name, "runs a step only when those before it have succeeded. Drop its trigger options")


def check_importer(node: pipeline_pb2.PipelineNode, uri: str, root: str) -> None:
    """`uri` is empty if only the run will know it."""
    name = node.node_info.id
    if node.upstream_nodes:
        raise refusal(name, "starts an Importer at once. Drop its upstream nodes, or have the steps after it wait")
    if uri and not re.match(r"(minio|s3|gs)://[^/]", uri):
        raise refusal(name, f"imports only from minio://, s3:// and gs://, and not {uri}. Put it into a bucket")
    if uri.startswith("minio://") and not f"{uri}/".startswith(_bucket_of(root)):
        raise refusal(name, f"opens {uri} without the store's address and keys. Copy it to {_bucket_of(root)}")
    if uri.startswith("s3://") and root.startswith("minio://"):
        raise refusal(name, f"would look for {uri} on AWS, with the keys to {root}. Copy it to {_bucket_of(root)}")


def check_one_endpoint(node: pipeline_pb2.PipelineNode, root: str) -> None:
    """For a pod whose S3 client leads to the server's own store. The root's bucket is there under either scheme."""
    for key, value in node.parameters.parameters.items():
        for uri in re.findall(r"s3://[\w.-]+", str(value)):
            if f"{uri}/".replace("s3", "minio", 1) != _bucket_of(root):
                raise refusal(
                    node.node_info.id,
                    f"gives a step one S3 endpoint, so {uri} in {key} would be looked for in the cluster's own store. "
                    "Write minio:// if it is there, or else give the pipeline an s3:// root",
                )


def _bucket_of(uri: str) -> str:
    return "/".join(uri.partition("?")[0].split("/")[:3]) + "/"


def check_executor(node: pipeline_pb2.PipelineNode, spec: object, root: str, mounts: Iterable[str]) -> None:
    name, path = node.node_info.id, class_path(spec)
    if path.startswith("__main__."):
        raise refusal(name, "imports each executor in a pod of its own. Move it to a module that the image has")
    if path.startswith("tfx.extensions.google_cloud_ai_platform") and needs_copy(root):
        raise refusal(name, f"keeps {root} out of Google's reach. Use a gs:// root")
    if isinstance(spec, executable_spec_pb2.BeamExecutableSpec):
        check_beam(name, [flag.value.string_value for flag in spec.beam_pipeline_args_placeholders], root)
    check_push(name, constant(node, "push_destination"), mounts)


def check_push(node: str, destination: object, mounts: Iterable[str]) -> None:
    if isinstance(destination, str) and destination.startswith("{"):
        given = json.loads(destination).get("filesystem", {})
        folder = given.get("base_directory") or given.get("baseDirectory")
        if (
            folder
            and is_local(folder)
            and not any(f"{folder}/".startswith(f"{mount.rstrip('/')}/") for mount in mounts)
        ):
            raise refusal(node, f"would lose {folder} with the step's pod. Push to a bucket, or to one of `claims`")


def check_root(compiled_for: str, output: str) -> None:
    if compiled_for and output and scheme_of(compiled_for) != scheme_of(output):
        raise ConfigError(
            f"The pipeline was compiled for {compiled_for}, and this run writes to {output}. The server takes the root "
            "from the run alone: give it as pipeline_root when you start one, or compile for the server's root."
        )


def check_backend(node: pipeline_pb2.PipelineNode, root: str, env: dict[str, str]) -> None:
    if root.startswith("minio://") and (text := constant(node, component.BACKEND)):
        for settings in fallbacks.choices(fallbacks.with_variables(backends.parse(text), env, {})):
            if backends.connect(settings).capacity().is_remote and "AWS_ENDPOINT_URL" not in settings.env:
                problem = f"keeps {root} inside its cluster. Use a gs:// root, or Kubernetes(...)"
                raise refusal(node.node_info.id, problem)


def check_beam(node: str, flags: Sequence[str], root: str) -> None:
    if needs_copy(root) and (found := _REMOTE_BEAM.search(" ".join(flags))):
        raise refusal(
            node, f"copies {root} to the step's own disk, where {found[0].strip()} cannot see it. Use a gs:// root"
        )
