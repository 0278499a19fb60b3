"""Runs one TFX node as TFX's own launcher would, with the server in place of ML Metadata."""

from __future__ import annotations

import base64
import json
import sys
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tfx.dsl.compiler import placeholder_utils
from tfx.dsl.io import fileio
from tfx.orchestration import data_types_utils
from tfx.orchestration.portable import (
    beam_executor_operator,
    data_types,
    inputs_utils,
    merge_utils,
    outputs_utils,
    python_executor_operator,
)
from tfx.proto.orchestration import executable_spec_pb2
from tfx.utils import import_utils

from tfx_flock.backends import fallbacks
from tfx_flock.backends import table as backends
from tfx_flock.errors import DataError, JobError
from tfx_flock.jsonable import JsonObject
from tfx_flock.kubeflow import metadata, nodes, parameters, places, refusals
from tfx_flock.kubeflow.places import Places, RuntimeArtifact
from tfx_flock.kubeflow.task import Task
from tfx_flock.launch import component
from tfx_flock.runtime import staging
from tfx_flock.runtime.program import Artifacts
from tfx_flock.storage.location import Location
from tfx_flock.storage.run import STATE_FOLDER
from tfx_flock.tracking.executor import Executor


@dataclass(frozen=True)
class Call:
    """What the server has resolved for this step."""

    parameters: Mapping[str, parameters.Value]
    inputs: Mapping[str, RuntimeArtifact]
    outputs: Mapping[str, RuntimeArtifact]
    copies: Mapping[str, str]
    """The launcher's local path for each URI."""


class Execution:
    """One run of one node."""

    def __init__(self, task: Task, call: Call, scratch: Path) -> None:
        self._task, self._call, self._scratch = task, call, scratch
        self._pipeline = task.message()
        # An output is ROOT/PIPELINE/RUN/TASK/TRY/KEY.
        self._folder = next((each.uri.rpartition("/")[0] for each in call.outputs.values()), "")
        root, _, self._run_id, *_ = [*self._folder.rsplit("/", 4), "", ""]
        parameters.substitute(
            self._pipeline, {**call.parameters, parameters.RUN_ID: self._run_id, parameters.ROOT: root}
        )
        self._node, self._deployment = self._pipeline.nodes[0].pipeline_node, nodes.deployment_of(self._pipeline)
        self._id = self._node.node_info.id
        self._spec = nodes.executor_spec(self._deployment, self._id)
        self._is_ours = issubclass(import_utils.import_class_by_path(nodes.class_path(self._spec)), Executor)
        # Our own replicas run in other pods, and stage what they need by themselves.
        copies = {} if self._is_ours else {uri: path for uri, path in call.copies.items() if places.needs_copy(uri)}
        self._places = Places(copies)

    def run(self) -> dict[str, JsonObject]:
        """Returns each output's metadata."""
        refusals.check_root(self._task.root, self._folder)
        inputs = self._inputs()
        if reason := self._reason_to_skip(inputs):
            print(f"[{self._id}] skipped: {reason}.", file=sys.stderr)
            return {key: metadata.of([]) for key in self._node.outputs.outputs}
        info = data_types.ExecutionInfo(
            execution_id=zlib.crc32(self._folder.encode()),
            input_dict=inputs,
            output_dict=self._outputs(),
            execution_output_uri=str(self._scratch / "executor_output.pb"),
            stateful_working_dir=self._work_folder("stateful_working_dir"),
            tmp_dir=self._work_folder("temp"),
            pipeline_node=self._node,
            pipeline_info=self._pipeline.pipeline_info,
            pipeline_run_id=self._run_id,
        )
        info.exec_properties = self._properties(info)
        refusals.check_push(self._id, info.exec_properties.get("push_destination"), self._task.mounts)
        if self._id in self._deployment.custom_driver_specs:
            self._find_span(info)
        self._provide_code(info.exec_properties)
        if self._is_ours:
            self._lend_variables(info.exec_properties)
        made = self._execute(info)
        for uri in (self._call.outputs[key].uri for key in made):
            if uri.startswith("gs://"):
                places.remove_markers(uri)
        return {key: self._places.describe(key, self._call.outputs[key].uri, made[key]) for key in made}

    def _inputs(self) -> Artifacts:
        inputs = {}
        for key, sources in self._task.sources.items():
            kind = nodes.channels_of(self._node, key)[0].artifact_query.type
            inputs[key] = [each for name in sources for each in self._places.inputs(self._call.inputs[name], kind)]
        return inputs

    def _reason_to_skip(self, inputs: Artifacts) -> str | None:
        """A step that is skipped publishes no artifacts, and so those that need them are skipped too."""
        for key, artifacts in inputs.items():
            if len(artifacts) < self._node.inputs.inputs[key].min_count:
                return f"there is no artifact for its input {key!r}"
        python_executor_operator.hydrate_value_artifacts(inputs)
        context = placeholder_utils.ResolutionContext(exec_info=data_types.ExecutionInfo(input_dict=inputs))
        for condition in self._node.inputs.conditionals.values():
            if not placeholder_utils.resolve_placeholder_expression(condition.placeholder_expression, context):
                return f"{placeholder_utils.debug_str(condition.placeholder_expression)} is false"
        return None

    def _outputs(self) -> Artifacts:
        outputs = dict(outputs_utils.generate_output_artifacts(0, self._node.outputs.outputs, "unused"))
        for key, (artifact,) in outputs.items():
            uri = self._call.outputs[key].uri
            artifact.uri = self._places.path(uri)
            if not self._is_ours and artifact.uri == uri:
                Location.of(uri).clear()  # A retry has the URIs of the try that failed.
        if not self._is_ours:
            outputs_utils.make_output_dirs(outputs)
        return outputs

    def _work_folder(self, name: str) -> str:
        """In the bucket where Beam's workers could be on other machines."""
        is_shared = self._folder.startswith("gs://") and not self._is_ours
        folder = f"{self._folder if is_shared else self._scratch}/.{name}/"
        fileio.makedirs(folder)
        return folder

    def _properties(self, info: data_types.ExecutionInfo) -> dict[str, object]:
        given = self._node.parameters
        context = placeholder_utils.ResolutionContext(exec_info=info, executor_spec=self._spec)
        return {
            **data_types_utils.build_parsed_value_dict(inputs_utils.resolve_parameters_with_schema(given)),
            **inputs_utils.resolve_dynamic_parameters(given, context),
        }

    def _find_span(self, info: data_types.ExecutionInfo) -> None:
        """ExampleGen's driver, which the server never runs."""
        spec = executable_spec_pb2.PythonClassExecutableSpec.FromString(
            self._deployment.custom_driver_specs[self._id].value
        )
        found = import_utils.import_class_by_path(spec.class_path)(None).run(info)
        for key, listed in found.output_artifacts.items():
            info.output_dict[key][0].set_mlmd_artifact(listed.artifacts[0])
        info.exec_properties.update(data_types_utils.build_value_dict(found.exec_properties))
        if places.needs_copy(base := str(info.exec_properties.get("input_base", ""))):
            patterns = [split["pattern"] for split in json.loads(info.exec_properties["input_config"])["splits"]]
            info.exec_properties["input_base"] = self._fetch(Location.of(base), patterns)

    def _fetch(self, base: Location, patterns: list[str]) -> str:
        """Only the span's own files."""
        folder, files = self._scratch / "input_base", {}
        for uri in (uri for pattern in patterns for uri in fileio.glob(f"{base}/{pattern}")):
            name = uri.removeprefix(f"{base}/")
            if fileio.isdir(uri):
                staging.place_for(base, name, folder).mkdir(parents=True, exist_ok=True)
            else:
                files[base / name] = staging.place_for(base, name, folder)
        if not files:
            raise DataError(f"No file in {base} matches {patterns}. Check ExampleGen's input_base and input_config.")
        staging.fetch_all(files)
        return str(folder)

    def _provide_code(self, properties: dict[str, object]) -> None:
        module, _, wheel = str(properties.get("module_path") or "").partition("@")
        file, name = str(properties.get("module_file") or ""), wheel.rpartition("/")[2]
        home = Location.of(self._folder) / STATE_FOLDER / "code" if self._is_ours else Location.of(self._scratch)
        if wheel in self._task.wheels:
            (home / name).write(base64.b64decode(self._task.wheels[wheel]))
            properties["module_path"] = f"{module}@{home / name}"
        elif "://" in wheel and not self._is_ours:  # TFX hands it to pip, which reads no bucket.
            (home / name).write(Location.of(wheel).read())
            properties["module_path"] = f"{module}@{home / name}"
        elif places.needs_copy(file) and not self._is_ours:
            (copy := home / Location.of(file).name).write(Location.of(file).read())
            properties["module_file"] = copy.uri

    def _lend_variables(self, properties: dict[str, object]) -> None:
        if text := properties.get(component.BACKEND):
            settings = fallbacks.with_variables(backends.parse(str(text)), self._task.env, self._task.secret_env)
            properties[component.BACKEND] = settings.to_json()

    def _execute(self, info: data_types.ExecutionInfo) -> Artifacts:
        if isinstance(self._spec, executable_spec_pb2.BeamExecutableSpec):
            context = placeholder_utils.ResolutionContext(exec_info=info, executor_spec=self._spec)
            flags = self._spec.beam_pipeline_args_placeholders
            resolved = [placeholder_utils.resolve_placeholder_expression(flag, context) for flag in flags]
            refusals.check_beam(self._id, resolved, self._folder)  # A run can have another root than the file's.
            result = beam_executor_operator.BeamExecutorOperator(self._spec).run_executor(info)
        else:
            result = python_executor_operator.PythonExecutorOperator(self._spec).run_executor(info)
        if result.execution_result.code:
            raise JobError(f"{self._id} failed: {result.execution_result.result_message}")
        updated = {key: listed.artifacts for key, listed in result.output_artifacts.items()}
        made = dict(merge_utils.merge_updated_output_artifacts(info.output_dict, updated))
        outputs_utils.tag_output_artifacts_with_version(made)
        return made
