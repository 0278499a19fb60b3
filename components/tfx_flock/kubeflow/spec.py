"""Turns the message that TFX's compiler makes into a bare 2.1 PipelineSpec."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from google.protobuf import json_format
from ml_metadata.proto import metadata_store_pb2
from tfx.orchestration import data_types_utils
from tfx.orchestration.portable import outputs_utils
from tfx.proto.orchestration import executable_spec_pb2, pipeline_pb2

from tfx_flock.backends.rendering import env_list, without_empty
from tfx_flock.errors import ConfigError
from tfx_flock.kubeflow import containers, metadata, nodes, parameters, refusals, retries, task
from tfx_flock.kubeflow.parameters import Parameter
from tfx_flock.launch.preflight import IMAGE_VARIABLE

Message = dict[str, object]
"""A protobuf message, as its JSON."""

MAX_TASK_BYTES = 80_000
"""Linux allows an argument 128 KiB, and the server puts this one inside others."""
_ENTRY_POINT = ["python", "-m", "tfx_flock.kubeflow"]
_TYPES = {int: "NUMBER_INTEGER", float: "NUMBER_DOUBLE", str: "STRING"}
_THIS_RUN = "tfx-flock-run"


@dataclass(frozen=True)
class Pods:
    """What every step's pod gets."""

    image: str
    env: dict[str, str]
    secret_env: dict[str, str]
    claims: dict[str, str]
    image_pull_secrets: list[str]
    retries: int
    server: tuple[int, ...] | None
    has_bundled_store: bool
    """Whether the one endpoint that a pod has is that of the server's own store."""


class Builder:
    """The translator of one pipeline."""

    def __init__(self, pipeline: pipeline_pb2.Pipeline, root: str, pods: Pods, wheels: Mapping[str, bytes]) -> None:
        self._pipeline, self._root, self._pods, self._wheels = pipeline, root, pods, wheels
        self._deployment = nodes.deployment_of(pipeline)
        self._nodes = {each.pipeline_node.node_info.id: each.pipeline_node for each in pipeline.nodes}
        self._names = _task_names(list(self._nodes))
        self._parameters: dict[str, Parameter] = {}
        self._may_be_skipped: set[str] = set()

    def build(self) -> list[Message]:
        """The file's two documents: the pipeline, and what only Kubernetes understands of it."""
        tasks, components, executors, platforms = {}, {}, {}, {}
        for node in self._nodes.values():
            refusals.check_node(node, self._nodes)
            if self._pods.has_bundled_store:
                refusals.check_one_endpoint(node, self._root)
            name = self._names[node.node_info.id]
            tasks[name], components[f"comp-{name}"], executors[f"exec-{name}"] = self._step(node, name)
            if "container" in executors[f"exec-{name}"] and (platform := self._platform(node)):
                platforms[f"exec-{name}"] = platform
        inputs = without_empty({"parameters": {name: _definition(each) for name, each in self._parameters.items()}})
        spec: Message = {
            "schemaVersion": "2.1.0",
            "sdkVersion": "tfx-flock",
            "pipelineInfo": {"name": self._pipeline.pipeline_info.id},
            "root": without_empty({"dag": {"tasks": tasks}, "inputDefinitions": inputs}),
            "components": components,
            "deploymentSpec": {"executors": executors},
        }
        kubernetes: Message = {"platforms": {"kubernetes": {"deploymentSpec": {"executors": platforms}}}}
        return [spec, kubernetes] if platforms else [spec]

    def _step(self, node: pipeline_pb2.PipelineNode, name: str) -> tuple[Message, Message, Message]:
        node_id, options = node.node_info.id, node.execution_options
        sources = {key: _sources(node, key) for key, spec in sorted(node.inputs.inputs.items()) if not spec.hidden}
        channels = {source: channel for each in sources.values() for source, channel in each.items()}
        producers = {channel.producer_node_query.id for channel in channels.values()}
        if node.inputs.conditionals or producers & self._may_be_skipped:
            self._may_be_skipped.add(node_id)
        used = self._declare(node)
        given: dict[str, Message] = {each.name: {"componentInputParameter": each.name} for each in used}
        defined = {each.name: {"parameterType": _TYPES[each.kind]} for each in used}
        is_importer = node_id not in self._deployment.executor_specs
        # The server cannot see that ExampleGen's files, or a module with no wheel, have changed.
        reads_files = node_id in self._deployment.custom_driver_specs or "module_file" in node.parameters.parameters
        is_cached = options.caching_options.enable_cache and not reads_files
        if not (is_cached or is_importer):  # A run can force caching on.
            given[_THIS_RUN] = {"runtimeValue": {"constant": "{{$.pipeline_job_uuid}}"}}
            defined[_THIS_RUN] = {"parameterType": "STRING"}
        inputs = {
            source: {
                "taskOutputArtifact": {
                    "producerTask": self._names[channel.producer_node_query.id],
                    "outputArtifactKey": channel.output_key,
                }
            }
            for source, channel in channels.items()
        }
        count = 0 if is_importer else self._retries_of(node)
        step: Message = {
            "taskInfo": {"name": name},
            "componentRef": {"name": f"comp-{name}"},
            "dependentTasks": sorted(self._names[each] for each in {*node.upstream_nodes, *producers}),
            "inputs": without_empty({"parameters": given, "artifacts": inputs}),
            "cachingOptions": {"enableCache": bool(is_cached)},
            "retryPolicy": retries.policy(count, self._pods.server) if count else None,
        }
        takes = {source: {"artifactType": _type(channel.artifact_query.type)} for source, channel in channels.items()}
        gives: dict[str, Message] = {
            key: {"artifactType": _type(each.artifact_spec.type)} for key, each in node.outputs.outputs.items()
        }
        if is_importer:
            executor = self._importer(node)
        else:
            executor = self._container(node, {key: list(each) for key, each in sources.items()})
            is_ours = not isinstance(self._spec(node), executable_spec_pb2.ContainerExecutableSpec)
            gives = {key: {**each, **({} if is_ours else _known_metadata(node, key))} for key, each in gives.items()}
        component: Message = {
            "executorLabel": f"exec-{name}",
            "inputDefinitions": without_empty({"parameters": defined, "artifacts": takes}),
            "outputDefinitions": without_empty({"artifacts": gives}),
        }
        return without_empty(step), without_empty(component), executor

    def _retries_of(self, node: pipeline_pb2.PipelineNode) -> int:
        return int(node.execution_options.max_execution_retries or self._pods.retries)

    def _declare(self, node: pipeline_pb2.PipelineNode) -> list[Parameter]:
        used = parameters.used_by(node)
        for parameter in used:
            if (other := self._parameters.setdefault(parameter.name, parameter)) != parameter:
                raise ConfigError(f"Two RuntimeParameters have one name: {other} and {parameter}. Make them agree.")
        return used

    def _importer(self, node: pipeline_pb2.PipelineNode) -> Message:
        if node.inputs.conditionals:
            raise refusals.refusal(node.node_info.id, "puts no Importer under a condition. Move it out of the Cond")
        ((key, output),), properties = node.outputs.outputs.items(), node.parameters.parameters
        if properties["artifact_uri"].HasField("runtime_parameter"):
            uri = {"runtimeParameter": properties["artifact_uri"].runtime_parameter.name}
        elif not (uri := {"constant": nodes.constant(node, "artifact_uri")})["constant"]:
            raise refusals.refusal(node.node_info.id, "imports a fixed URI, or a whole RuntimeParameter. Give one")
        default = properties["artifact_uri"].runtime_parameter.default_value.string_value
        refusals.check_importer(node, uri.get("constant") or default, self._root)
        reimport = bool(data_types_utils.get_metadata_value(properties["reimport"].field_value))
        described = {"typeSchema": _type(output.artifact_spec.type), **_known_metadata(node, key)}
        return {"importer": {"artifactUri": uri, "reimport": reimport, **described}}

    def _container(self, node: pipeline_pb2.PipelineNode, sources: dict[str, list[str]]) -> Message:
        pods, spec, node_id = self._pods, self._spec(node), node.node_info.id
        own_retries = 0 if retries.are_left_to(pods.server) else self._retries_of(node)
        if isinstance(spec, executable_spec_pb2.ContainerExecutableSpec):
            if own_retries:
                warnings.warn(
                    f"Kubeflow Pipelines 2.17 and later retry the container {node_id} after a failure only if the file "
                    "is compiled for them, with KubeflowRunner(server_version='2.18') or later.",
                    stacklevel=2,
                )
            if node_id in self._may_be_skipped or any(len(each) > 1 for each in sources.values()):
                problem = "runs a container always, on one artifact for each input. Keep it out of Cond and union"
                raise refusals.refusal(node_id, problem)
            image, words = spec.image, containers.command(node, spec, self._root)
        else:
            refusals.check_executor(node, spec, self._root, pods.claims.values())
            refusals.check_backend(node, self._root, pods.env)
            image, words = pods.image, [*_ENTRY_POINT, self._task(node, sources), "{{$}}"]
            inputs = sorted(source for each in sources.values() for source in each)
            words += [containers.artifact("inputs", source, "path") for source in inputs]
            words += [containers.artifact("outputs", key, "path") for key in sorted(node.outputs.outputs)]
        env = {**pods.env, IMAGE_VARIABLE: image}
        container = {
            "image": image,
            "command": words[:1],
            "args": words[1:],
            "env": env_list(env | ({retries.VARIABLE: str(own_retries)} if own_retries else {})),
            "resources": self._resources(node_id),
        }
        return {"container": without_empty(container)}

    def _task(self, node: pipeline_pb2.PipelineNode, sources: dict[str, list[str]]) -> str:
        wheel = nodes.constant(node, "module_path").partition("@")[2]
        argument = task.Task(
            version=task.VERSION,
            pipeline=task.to_text(nodes.alone(self._pipeline, node).SerializeToString(deterministic=True)),
            sources=sources,
            wheels={wheel: task.to_text(self._wheels[wheel])} if wheel in self._wheels else {},
            env=self._pods.env,
            secret_env=self._pods.secret_env,
            root=self._root,
            mounts=list(self._pods.claims.values()),
        ).to_argument()
        if len(argument) > MAX_TASK_BYTES:
            problem = f"takes {MAX_TASK_BYTES:,} bytes of properties, not {len(argument):,}. Move large ones to a file"
            raise refusals.refusal(node.node_info.id, problem)
        return argument

    def _spec(self, node: pipeline_pb2.PipelineNode) -> object:
        return nodes.executor_spec(self._deployment, node.node_info.id)

    def _resources(self, node_id: str) -> Message:
        if node_id not in self._deployment.node_level_platform_configs:
            return {}
        packed = self._deployment.node_level_platform_configs[node_id]
        if not packed.TypeName().endswith(".PipelineContainerSpec.ResourceSpec"):
            raise refusals.refusal(node_id, f"takes a ResourceSpec as platform_config, and not {packed.TypeName()}")
        resources = {name: value for name, value in json_format.MessageToDict(packed).items() if name != "@type"}
        accelerator = resources.get("accelerator", {})
        if (kind := accelerator.get("resourceType") or accelerator.get("type")) and "/" not in kind:
            problem = f"asks Kubernetes for a resource that is called {kind!r}. Give one such as 'nvidia.com/gpu'"
            raise refusals.refusal(node_id, problem)
        return resources

    def _platform(self, node: pipeline_pb2.PipelineNode) -> Message:
        keys = defaultdict(list)
        for variable, source in self._pods.secret_env.items():
            secret, _, key = source.partition("/")
            keys[secret].append({"secretKey": key, "envVar": variable})
        return without_empty(
            {
                "secretAsEnv": [{"secretName": secret, "keyToEnv": each} for secret, each in keys.items()],
                "pvcMount": [{"constant": claim, "mountPath": path} for claim, path in self._pods.claims.items()],
                "imagePullSecret": [{"secretName": name} for name in self._pods.image_pull_secrets],
                "activeDeadlineSeconds": node.execution_options.execution_timeout_sec or None,
            }
        )


def _task_names(node_ids: list[str]) -> dict[str, str]:
    """Argo takes letters, digits and -, with a letter first. The server adds a `NAME-driver` for each."""
    names: dict[str, str] = {}
    for number, node_id in enumerate(node_ids):
        name = re.sub(r"[^A-Za-z0-9]+", "-", node_id)[:40].strip("-")
        name = name if name[:1].isalpha() else f"step-{name}"
        while name.lower() in map(str.lower, names.values()) or name.endswith("-driver"):
            name = f"{name}-{number}"
        names[node_id] = name
    return names


def _sources(node: pipeline_pb2.PipelineNode, key: str) -> dict[str, pipeline_pb2.InputSpec.Channel]:
    """The server gives an input one artifact, so a union needs several."""
    channels = nodes.channels_of(node, key)
    return {f"{key}-{number}" if number else key: channel for number, channel in enumerate(channels)}


def _type(kind: metadata_store_pb2.ArtifactType) -> Message:
    return {"schemaTitle": f"tfx.{re.sub(r'[^A-Za-z0-9_]', '_', kind.name)}", "schemaVersion": "0.0.1"}


def _known_metadata(node: pipeline_pb2.PipelineNode, key: str) -> Message:
    """For an output that no step of ours describes."""
    (artifact,) = outputs_utils.generate_output_artifacts(0, node.outputs.outputs, "unused")[key]
    artifact.mlmd_artifact.ClearField("uri")
    return {"metadata": metadata.of([artifact.mlmd_artifact])}


def _definition(parameter: Parameter) -> Message:
    optional = {} if parameter.default is None else {"defaultValue": parameter.default, "isOptional": True}
    return {"parameterType": _TYPES[parameter.kind], **optional}
