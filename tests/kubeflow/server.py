"""The API server, Argo and the driver. They follow backend/src/apiserver/template and backend/src/v2."""

import copy
import graphlib
import hashlib
import json
import os
import re
import tempfile
import uuid

import yaml
from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2

from tests.kubeflow import launcher
from tests.kubeflow.launcher import LOGS
from tfx_flock.testing.containers import expand, resolve

_ARGUMENT_LIMIT = 128 * 1024
_PLATFORM_FIELDS = {"secretAsEnv", "pvcMount", "imagePullSecret", "activeDeadlineSeconds"}


class StepFailed(Exception):
    pass


class Server:
    """Runs each pod's launcher in this process. `secrets` maps `SECRET/KEY` to its value."""

    def __init__(self, store, secrets=(), cluster_env=(), default_root="minio://mlpipeline/v2/artifacts"):
        self.default_root = default_root  # Only the UI reads the file's own.
        self.store, self.secrets, self.cluster_env = store, dict(secrets), dict(cluster_env)
        self.cache, self.count, self.hosts = {}, 0, {}
        self.version = (2, 17)

    def run(self, file, root=None, force_caching=False, **values):
        """Returns each task's outputs, as later tasks are given them."""
        self.spec, *others = yaml.safe_load_all(file.read_text())
        known = copy.deepcopy(self.spec)
        for task in known["root"]["dag"]["tasks"].values() if self.version >= (2, 18) else ():
            assert task.get("retryPolicy", {}).pop("policy", "POLICY_ALWAYS") == "POLICY_ALWAYS"
        json_format.ParseDict(known, pipeline_spec_pb2.PipelineSpec(), ignore_unknown_fields=False)
        json_format.ParseDict(self.spec["deploymentSpec"], pipeline_spec_pb2.PipelineDeploymentConfig())
        assert self.spec["schemaVersion"] == "2.1.0"
        self.platform = others[0]["platforms"]["kubernetes"]["deploymentSpec"]["executors"] if others else {}
        defined = self.spec["root"].get("inputDefinitions", {}).get("parameters", {})
        assert set(values) <= set(defined)
        self.values = {name: _double(values.get(name, each.get("defaultValue"))) for name, each in defined.items()}
        assert None not in self.values.values(), "the API server refuses a run that lacks a value"
        self.run_id, self.outputs, self.tries = str(uuid.uuid4()), {}, {}
        self.root = f"{root or self.default_root}/{self.spec['pipelineInfo']['name']}/{self.run_id}"
        tasks = self.spec["root"]["dag"]["tasks"]
        order = graphlib.TopologicalSorter({name: task.get("dependentTasks", []) for name, task in tasks.items()})
        for name in order.static_order():
            assert re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*", name), "Argo refuses the name"
            self.outputs[name] = self.run_task(name, tasks[name], force_caching)
        return self.outputs

    def run_task(self, name, task, force_caching):
        component = self.spec["components"][task["componentRef"]["name"]]
        executor = self.spec["deploymentSpec"]["executors"][component["executorLabel"]]
        assert not re.search(r"\{\{(?!\$)", json.dumps([task, component, executor])), "Argo would expand that"
        inputs, wanted = self.resolve(task), component.get("outputDefinitions", {}).get("artifacts", {})
        if importer := executor.get("importer"):
            uri = importer["artifactUri"]
            uri = uri.get("constant") or inputs["parameterValues"][uri["runtimeParameter"]]
            assert not task.get("dependentTasks"), "argocompiler/dag.go gives an importer no dependencies"
            if not re.match("(minio|s3|gs)://", uri):
                raise StepFailed(f"{name}: {uri} has no known scheme")
            if "minio://" in uri + self.root and uri.split("/")[:3] != self.root.split("/")[:3] and uri[:2] != "gs":
                raise StepFailed(f"{name}: outside the root's bucket, {uri} is opened without the store's settings")
            key = json.dumps([uri, importer["metadata"]])
            if importer["reimport"] or key not in self.cache:
                self.cache[key] = self.record({"uri": uri, "metadata": importer["metadata"]})
            return dict.fromkeys(wanted, self.cache[key])
        container = executor["container"]  # Resolvers and `lifecycle` are not implemented.
        names = {key: [each["name"] for each in listed["artifacts"]] for key, listed in inputs["artifacts"].items()}
        key = hashlib.sha256(json.dumps([names, inputs["parameterValues"], wanted, container]).encode()).hexdigest()
        self.tries[name] = 0
        if (force_caching or task.get("cachingOptions", {}).get("enableCache")) and key in self.cache:
            return self.cache[key]
        folder = f"{self.root}/{name}/{uuid.uuid4()}"
        outputs = {
            key: {"uri": f"{folder}/{key}", "type": each["artifactType"], "metadata": dict(each.get("metadata", {}))}
            for key, each in {**wanted, LOGS: {"artifactType": {"schemaTitle": "system.Artifact"}}}.items()
        }
        given = {
            "inputs": {side: found for side, found in inputs.items() if found},
            "outputs": {
                "artifacts": {key: {"artifacts": [each]} for key, each in outputs.items()},
                "outputFile": "/tmp/kfp_outputs/output_metadata.json",
            },
        }
        platform = self.platform.get(component["executorLabel"], {})
        assert set(platform) <= _PLATFORM_FIELDS
        assert len(json.dumps([container, given, component])) < _ARGUMENT_LIMIT
        assert "/" in container.get("resources", {}).get("accelerator", {}).get("type", "/"), (
            "no node has that resource"
        )
        policy = task.get("retryPolicy", {})
        retries_failures = self.version < (2, 17) or policy.get("policy") == "POLICY_ALWAYS"
        for retry in range(1 + policy.get("maxRetryCount", 0) * retries_failures):
            self.tries[name] += 1
            if (result := self.run_pod(name, retry, container, platform, copy.deepcopy(given))) is not None:
                break
        else:
            log = self.store.get(*launcher.split(f"{outputs[LOGS]['uri']}-{retry}"))
            raise StepFailed(f"{name}: {log.decode(errors='replace')[-4000:]}")
        json_format.ParseDict(result, pipeline_spec_pb2.ExecutorOutput())
        for output, listed in result.get("artifacts", {}).items():
            outputs[output]["metadata"] |= listed["artifacts"][0].get("metadata", {})
        outputs[LOGS]["uri"] += f"-{retry}"
        self.cache[key] = {output: self.record(each) for output, each in outputs.items()}
        return self.cache[key]

    def resolve(self, task):
        def value(source):
            if name := source.get("componentInputParameter"):
                return self.values[name]
            constant = source["runtimeValue"]["constant"]
            return self.run_id if constant == "{{$.pipeline_job_uuid}}" else constant

        def artifacts(source):
            return {"artifacts": [self.outputs[source["producerTask"]][source["outputArtifactKey"]]]}

        given = task.get("inputs", {})
        return {
            "parameterValues": {name: value(source) for name, source in given.get("parameters", {}).items()},
            "artifacts": {
                name: artifacts(each["taskOutputArtifact"]) for name, each in given.get("artifacts", {}).items()
            },
        }

    def record(self, artifact):
        """As metadata/converter.go stores an artifact and reads it back: with no type, and doubles for numbers."""
        self.count += 1
        stored = {}
        for name, value in artifact["metadata"].items():
            assert value is not None, "unknown/unsupported value type"
            wrapper = {list: "list", dict: "struct"}.get(type(value))
            stored[name] = {wrapper: value} if wrapper else _double(value)
        return {"name": str(self.count), "uri": artifact["uri"], "metadata": {**stored, "display_name": "output"}}

    def run_pod(self, name, retry, container, platform, given):
        variables = resolve((each["name"], each["value"]) for each in container.get("env", []))
        variables = {key: self.hosts.get(value, value) for key, value in variables.items()}
        for secret in platform.get("secretAsEnv", []):
            for each in secret["keyToEnv"]:
                variables[each["envVar"]] = self.secrets[f"{secret['secretName']}/{each['secretKey']}"]
        # The kubelet expands `$(...)` in the launcher's arguments, and the executor's input is one of them.
        words = [*container["command"], *container.get("args", [])]
        text, *command = (expand(word, variables) for word in (json.dumps(given), *words))
        image = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
        with tempfile.TemporaryDirectory() as disk:
            own = {"KFP_RETRY_INDEX": str(retry), "TMPDIR": disk, "AWS_EC2_METADATA_DISABLED": "true"}
            own |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
            env = {**image, **self.cluster_env, **own, **variables}
            return launcher.launch(json.loads(text), command, self.store, env, disk)

    def read(self, artifact, name=""):
        return self.store.get(*launcher.split(f"{artifact['uri']}/{name}".rstrip("/")))


def _double(value):
    return float(value) if isinstance(value, int) else value
