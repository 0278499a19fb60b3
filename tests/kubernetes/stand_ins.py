"""Stand-ins for the kubelet (with the scheduler and DNS) and for the Training Operator."""

import base64
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

from tfx_flock.processes.resources import Ports
from tfx_flock.testing import containers

# As containerd reports them. `make test-node` meets the real ones.
CANNOT_START = {
    "no-python": {
        "exitCode": 128,
        "reason": "StartError",
        "message": 'exec: "python": executable file not found in $PATH',
    },
    "on-a-bad-node": {"exitCode": 128, "reason": "StartError", "message": "context deadline exceeded"},
    "too-large": {"exitCode": 137, "reason": "OOMKilled"},
}


def needs_another_user(spec, container):
    context = {**spec.get("securityContext", {}), **container.get("securityContext", {})}
    return context.get("runAsNonRoot") and not context.get("runAsUser")


class Loop:
    def __init__(self, plane, namespace):
        self.plane, self.namespace, self.core = plane, namespace, f"/api/v1/namespaces/{namespace}"
        self.stopping = threading.Event()

    def __enter__(self):
        self.running = ThreadPoolExecutor(1).submit(self.run)
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.running.result(60)

    def run(self):
        while not self.stopping.wait(0.2):
            self.reconcile()


class Kubelet(Loop):
    """Runs each pod's command as a local process. Volumes are this machine's own folders."""

    def __init__(self, plane, namespace, logs):
        super().__init__(plane, namespace)
        self.logs, self.containers, self.ports, self.addresses = logs, {}, Ports(), {}
        self.hosts = {}

    def __exit__(self, *_):
        try:
            super().__exit__()
        finally:
            for container in self.containers.values():
                container.remove()
            self.ports.close()

    def reconcile(self):
        pods = {pod["metadata"]["uid"]: pod for pod in self.plane.items(f"{self.core}/pods")}
        for uid in set(self.containers) - set(pods):
            self.containers.pop(uid).remove()
        for uid, pod in pods.items():
            if uid in self.containers:
                if "deletionTimestamp" in pod["metadata"]:
                    self.containers[uid].terminate()
                if (code := self.containers[uid].exit_code()) is not None:
                    self.containers.pop(uid).remove()
                    ended = {
                        "exitCode": code,
                        "reason": "Error" if code else "Completed",
                        "message": self.log(pod).read_text()[-2048:],
                    }
                    self.report(pod, "Failed" if code else "Succeeded", {"terminated": ended})
            elif pod["status"]["phase"] == "Pending":
                self.admit(pod)

    def admit(self, pod):
        spec, (container,) = pod["spec"], pod["spec"]["containers"]
        if "deletionTimestamp" in pod["metadata"]:
            self.report(pod, "Failed", {"terminated": {"exitCode": 137}})
        elif spec.get("nodeSelector") or "nvidia.com/gpu" in container["resources"].get("limits", {}):
            refusal = {
                "type": "PodScheduled",
                "status": "False",
                "reason": "Unschedulable",
                "message": "0/1 nodes are available",
            }
            self.patch(pod, {"conditions": [refusal]})
        elif container["image"] == "missing":
            self.report(
                pod,
                "Pending",
                {"waiting": {"reason": "ImagePullBackOff", "message": 'Back-off pulling image "missing"'}},
            )
        elif container["image"] == "as-root" and needs_another_user(spec, container):
            message = f"container has runAsNonRoot and image will run as root (pod: {pod['metadata']['name']})"
            self.report(pod, "Pending", {"waiting": {"reason": "CreateContainerConfigError", "message": message}})
        elif container["image"] in CANNOT_START:
            self.report(pod, "Failed", {"terminated": CANNOT_START[container["image"]]})
        elif "command" in container and self.has_a_name_in_dns(pod):
            variables = containers.resolve(
                (entry["name"], self.value(entry, pod)) for entry in container.get("env", [])
            )
            if "TF_CONFIG" in variables:
                self.check_own_address(pod, json.loads(variables["TF_CONFIG"]))
                variables["TF_CONFIG"] = re.sub(r"[\w.-]+:2222", self.resolve, variables["TF_CONFIG"])
            self.containers[pod["metadata"]["uid"]] = self.plane.runtime.start(
                container["command"], variables, self.log(pod)
            )
            self.report(pod, "Running", {"running": {}})

    def has_a_name_in_dns(self, pod):
        """Only under a headless Service that is called as the pod's subdomain, and selects it."""
        return "subdomain" not in pod["spec"] or any(
            (service["metadata"]["name"], service["spec"]["clusterIP"]) == (pod["spec"]["subdomain"], "None")
            and service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
            for service in self.plane.items(f"{self.core}/services")
        )

    def check_own_address(self, pod, config):
        if "subdomain" in pod["spec"]:
            assert config["task"]["address"] == f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}:2222"

    def resolve(self, address):
        if address[0] not in self.addresses:
            self.addresses[address[0]] = f"127.0.0.1:{self.ports.take()}"
        return self.addresses[address[0]]

    def value(self, entry, pod):
        source = entry.get("valueFrom", {})
        if secret := source.get("secretKeyRef"):
            return base64.b64decode(
                self.plane.call("GET", f"{self.core}/secrets/{secret['name']}")["data"][secret["key"]]
            ).decode()
        if field := source.get("fieldRef"):
            _, section, key = re.fullmatch(r"(metadata)\.(\w+)\['(.*)'\]", field["fieldPath"]).groups()
            return pod["metadata"][section][key]
        return self.hosts.get(entry.get("value"), entry.get("value", ""))

    def log(self, pod):
        return self.logs / f"{pod['metadata']['name']}.log"

    def report(self, pod, phase, state):
        (container,) = pod["spec"]["containers"]
        status = {
            "name": container["name"],
            "image": container["image"],
            "imageID": "",
            "ready": False,
            "restartCount": 0,
        }
        self.patch(pod, {"phase": phase, "containerStatuses": [{**status, "state": state}]})

    def patch(self, pod, status):
        self.plane.call("PATCH", f"{self.core}/pods/{pod['metadata']['name']}/status", {"status": status}, allow=[404])


class TrainingOperator(Loop):
    """The documented rules of a TFJob with a Chief and restartPolicy ExitCode."""

    def reconcile(self):
        collection = f"/apis/kubeflow.org/v1/namespaces/{self.namespace}/tfjobs"
        for job in self.plane.items(collection):
            if not job.get("status") and (ending := self.advance(job)):
                status = {"conditions": [{"type": "Running", "status": "False"}, {**ending, "status": "True"}]}
                self.plane.call("PATCH", f"{collection}/{job['metadata']['name']}", {"status": status}, allow=[404])

    def advance(self, job):
        name, roles = (
            job["metadata"]["name"],
            {role.lower(): spec for role, spec in job["spec"]["tfReplicaSpecs"].items()},
        )
        pods = {pod["metadata"]["name"]: pod for pod in self.plane.items(f"{self.core}/pods")}
        cluster = {
            role: [f"{name}-{role}-{i}.{self.namespace}.svc:2222" for i in range(spec["replicas"])]
            for role, spec in roles.items()
        }
        for role, spec in roles.items():
            assert spec["restartPolicy"] == "ExitCode"
            for index in range(spec["replicas"]):
                pod = pods.get(f"{name}-{role}-{index}")
                if pod is None:
                    self.create_pod(job, spec["template"], cluster, role, index)
                elif pod["status"]["phase"] == "Succeeded" and role == "chief":
                    return {"type": "Succeeded"}
                elif pod["status"]["phase"] == "Failed":
                    if pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] < 128:
                        return {
                            "type": "Failed",
                            "message": f"TFJob {name} has failed because 1 {role} replica(s) failed.",
                        }
                    self.plane.call("DELETE", f"{self.core}/pods/{pod['metadata']['name']}", allow=[404])
        return None

    def create_pod(self, job, template, cluster, role, index):
        pod, name = json.loads(json.dumps(template)), job["metadata"]["name"]
        (container,) = [each for each in pod["spec"]["containers"] if each["name"] == "tensorflow"]
        if sum(map(len, cluster.values())) > 1:
            config = {"cluster": cluster, "task": {"type": role, "index": index}, "environment": "cloud"}
            container.setdefault("env", []).append({"name": "TF_CONFIG", "value": json.dumps(config)})
        owner = {"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "name": name, "uid": job["metadata"]["uid"]}
        pod["metadata"] |= {"name": f"{name}-{role}-{index}", "ownerReferences": [owner]}
        pod["spec"]["restartPolicy"] = "Never"
        self.plane.call("POST", f"{self.core}/pods", pod)
