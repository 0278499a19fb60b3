"""A real etcd, API server and controller manager on loopback."""

import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import requests
import yaml

from tests.support.waiting import until
from tfx_flock.processes.resources import Ports
from tfx_flock.testing.containers import Runtime

ROLE = Path(__file__).parent.parent.parent / "deploy/kubernetes/role.yaml"
CONTROLLERS = "job,serviceaccount,garbagecollector,ttl-after-finished,resourcequota"
ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def typed(**properties):
    return {
        "type": "object",
        "properties": {name: {"type": kind} if isinstance(kind, str) else kind for name, kind in properties.items()},
    }


# The documented fields only, so that strict validation catches a misspelt one.
REPLICA_SPEC = typed(replicas="integer", restartPolicy="string", template=ANYTHING)
RUN_POLICY = typed(
    cleanPodPolicy="string", ttlSecondsAfterFinished="integer", activeDeadlineSeconds="integer", backoffLimit="integer"
)
TFJOB_SPEC = typed(
    tfReplicaSpecs=typed(**dict.fromkeys(["Chief", "Master", "Worker", "PS", "Evaluator"], REPLICA_SPEC)),
    runPolicy=RUN_POLICY,
)
TFJOB_DEFINITION = {
    "metadata": {"name": "tfjobs.kubeflow.org"},
    "spec": {
        "group": "kubeflow.org",
        "scope": "Namespaced",
        "names": {"kind": "TFJob", "plural": "tfjobs"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": typed(spec=TFJOB_SPEC, status=ANYTHING)},
            }
        ],
    },
}


class ControlPlane:
    """`admin` may do anything. `flock` has exactly the shipped Role, and `nobody` has none."""

    host, api_options, controller_options = "127.0.0.1", (), (f"controllers={CONTROLLERS}",)

    def __init__(self, folder, port=None, tokens=None):
        """With `tokens`, it is a client of one that runs already."""
        self.folder, self.ports, self.runtime, self.running = folder, Ports(), Runtime(), []
        self.tokens = tokens or {user: secrets.token_hex(16) for user in ("admin", "flock", "nobody")}
        self.port = port or self.ports.take()
        self.certificate = folder / "apiserver.crt"

    def start(self):
        assert shutil.which("kube-apiserver"), (
            "Run these tests with `make test-kubernetes`, which installs the servers."
        )
        folder = self.folder
        store, peer = (f"http://127.0.0.1:{self.ports.take()}" for _ in range(2))
        lines = [
            f"{token},{user},{user}" + (",system:masters" if user == "admin" else "")
            for user, token in self.tokens.items()
        ]
        (folder / "tokens.csv").write_text("\n".join(lines))
        subprocess.run(
            ["openssl", "genrsa", "-out", folder / "key.pem", "2048"], check=True, capture_output=True, timeout=60
        )
        self.launch(
            "etcd",
            f"data-dir={folder}/etcd",
            "unsafe-no-fsync",
            f"listen-client-urls={store}",
            f"advertise-client-urls={store}",
            f"listen-peer-urls={peer}",
        )
        self.launch(
            "kube-apiserver",
            *(f"etcd-servers={store}", f"cert-dir={folder}", f"secure-port={self.port}"),
            *(f"bind-address={self.host}", f"advertise-address={self.host}", "endpoint-reconciler-type=none"),
            *self.api_options,
            *(f"token-auth-file={folder}/tokens.csv", "authorization-mode=RBAC", "service-account-issuer=test"),
            *(f"service-account-key-file={folder}/key.pem", f"service-account-signing-key-file={folder}/key.pem"),
        )
        until(self.is_ready, 120)
        self.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", TFJOB_DEFINITION)
        options = (
            f"kubeconfig={self.kubeconfig('admin')}",
            *self.controller_options,
            "leader-elect=false",
            "secure-port=0",
        )
        self.launch("kube-controller-manager", *options)

    def stop(self):
        for container in reversed(self.running):
            container.remove()
        self.runtime.close()
        self.ports.close()

    def launch(self, program, *options):
        command = [program, *(f"--{option}" for option in options)]
        self.running.append(self.runtime.start(command, {}, self.folder / f"{program}.log"))

    def is_ready(self):
        try:
            return self.call("GET", "/api/v1/namespaces/default")
        except (OSError, AssertionError):
            return False

    def call(self, method, path, body=None, allow=()):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        session = requests.Session()
        session.trust_env = False
        with session:
            reply = session.request(
                method,
                f"https://{self.host}:{self.port}{path}",
                params={"fieldValidation": "Strict"} if body else {},
                data=body and json.dumps(body),
                headers={"Authorization": f"Bearer {self.tokens['admin']}", "Content-Type": kind},
                verify=os.fspath(self.certificate),
                timeout=30,
            )
        assert reply.ok or reply.status_code in allow, reply.text
        return reply.json()

    def items(self, path):
        return self.call("GET", path)["items"]

    def new_namespace(self):
        name = f"test-{secrets.token_hex(4)}"
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{name}"
        self.call("POST", f"{rbac}/roles", yaml.safe_load(ROLE.read_text()))
        binding = {"roleRef": {"kind": "Role", "name": "tfx-flock"}, "subjects": [{"kind": "User", "name": "flock"}]}
        self.call("POST", f"{rbac}/rolebindings", {"metadata": {"name": "tfx-flock"}, **binding})
        until(lambda: self.items(f"/api/v1/namespaces/{name}/serviceaccounts"))
        return name

    def restrict(self, namespace):
        """Has PodSecurity refuse any pod there that does not meet its strictest level."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.call("PATCH", f"/api/v1/namespaces/{namespace}", {"metadata": {"labels": labels}})

    def forbid_events(self, namespace):
        """As Kubeflow's `pipeline-runner` Role does."""
        rules = yaml.safe_load(ROLE.read_text())["rules"]
        rules = [{**rule, "resources": [each for each in rule["resources"] if each != "events"]} for rule in rules]
        self.call(
            "PATCH", f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/roles/tfx-flock", {"rules": rules}
        )

    def kubeconfig(self, user, namespace="default", port=None):
        server = {"server": f"https://{self.host}:{port or self.port}", "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": user, "user": {"token": self.tokens[user]}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user, "namespace": namespace}}],
            "current-context": "test",
        }
        file = self.folder / f"{user}-{namespace}-{port}.json"
        file.write_text(json.dumps(config))
        return str(file)
