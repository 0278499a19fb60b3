"""A real control plane, scheduler, kubelet, containerd and CoreDNS. Only `sandbox` may start them."""

import contextlib
import hashlib
import io
import json
import os
import resource
import socket
import subprocess
import sys
import tarfile
from datetime import datetime, timezone
from pathlib import Path
from threading import Event, Thread

import psutil

from tests.kubernetes.control_plane import ControlPlane
from tests.support.waiting import until

REPOSITORY = Path(__file__).parents[2]
TOOLS = REPOSITORY / ".tools/node"
DEBIAN = TOOLS / "debian"
API, DNS, STORE, NODE = "10.96.0.1", "10.96.0.10", "10.96.0.20", "10.244.0.1"
IMAGE, ROOT_IMAGE, BARE_IMAGE = "localhost/python:1", "localhost/python:root", "localhost/busybox:1"
HOST_PATHS = ["/usr", sys.base_prefix, str(REPOSITORY)]
"""IMAGE is nearly empty, and gets Python and the project from these."""


class NodePlane(ControlPlane):
    host = API


def client():
    return NodePlane(Path(os.environ["NODE_FOLDER"]), 443, json.loads(os.environ["NODE_TOKENS"]))


def silence(address):
    """Unplugs a Pod from the bridge, so that no reset comes from it."""

    def ask(*words):
        return json.loads(subprocess.run(words, check=True, capture_output=True, timeout=30).stdout)

    with contextlib.suppress(OSError):
        socket.create_connection((address, 1), 1)  # The node learns its hardware address.
    (neighbour,) = ask("ip", "-json", "neighbour", "show", address)
    (port,) = {each["ifname"] for each in ask("bridge", "-json", "fdb") if each["mac"] == neighbour["lladdr"]}
    subprocess.run(["ip", "link", "set", port, "nomaster"], check=True, timeout=30)


@contextlib.contextmanager
def unreachable(plane):
    """Freezes the kubelet. A second node, which takes no Pods, reports on, or Kubernetes would blame itself."""
    name, leases, is_over = "bystander", "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases", Event()
    ready = {"conditions": [{"type": "Ready", "status": "True"}]}
    plane.call("POST", "/api/v1/nodes", {"metadata": {"name": name}, "spec": {"unschedulable": True}, "status": ready})
    plane.call("POST", leases, {"metadata": {"name": name}})

    def report():
        while not is_over.wait(2):
            now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            plane.call("PATCH", f"{leases}/{name}", {"spec": {"renewTime": now}})

    kubelet = psutil.Process(int(os.environ["NODE_KUBELET"]))
    Thread(target=report, daemon=True).start()
    kubelet.suspend()
    try:
        yield
    finally:
        kubelet.resume()
        is_over.set()
        plane.call("DELETE", f"/api/v1/nodes/{name}")


def start(folder):
    """Returns the variables that `client` needs."""
    os.environ["PATH"] += f":{TOOLS}/bin:{DEBIAN}/usr/bin:{DEBIAN}/usr/sbin"
    plane = NodePlane(folder, 443)
    plane.api_options = ["service-cluster-ip-range=10.96.0.0/24"]
    plane.controller_options = [
        f"root-ca-file={plane.certificate}",
        f"service-account-private-key-file={folder}/key.pem",
        f"flex-volume-plugin-dir={folder}/plugins",
    ]
    plane.launch("containerd", f"config={_write(folder / 'containerd.toml', _containerd(folder))}")
    plane.start()
    for name, archive in _images().items():
        (file := folder / f"{hashlib.sha256(name.encode()).hexdigest()}.tar").write_bytes(archive)
        subprocess.run(["ctr", "-n", "k8s.io", "images", "import", file], check=True, capture_output=True, timeout=120)
    admin = plane.kubeconfig("admin")
    plane.launch("kube-scheduler", f"kubeconfig={admin}", "leader-elect=false", "secure-port=0")
    plane.launch("coredns", f"conf={_write(folder / 'Corefile', _corefile(admin))}")
    settings = _write(folder / "kubelet.json", json.dumps(_kubelet(plane)))
    plane.launch("kubelet", f"config={settings}", f"kubeconfig={admin}", f"node-ip={NODE}", "oom-score-adj=0")
    until(lambda: any(not node["spec"].get("taints") for node in plane.items("/api/v1/nodes")), 180)
    (kubelet,) = (child.pid for child in psutil.Process().children(recursive=True) if child.name() == "kubelet")
    variables = {"NODE_FOLDER": str(folder), "NODE_TOKENS": json.dumps(plane.tokens), "NODE_KUBELET": str(kubelet)}
    return {**variables, "HOME": str(folder)}


def _write(file, text):
    file.write_text(text)
    return file


def _containerd(folder):
    addresses = {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "10.96.0.0/24"}]}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipMasq": False, "ipam": addresses}
    (folder / "cni").mkdir()
    _write(folder / "cni/pods.conflist", json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}))
    unwanted = [f"io.containerd.{name}" for name in ("internal.v1.opt", "snapshotter.v1.aufs", "snapshotter.v1.zfs")]
    return f"""
        version = 2
        disabled_plugins = {json.dumps(unwanted)}
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{BARE_IMAGE}"
        disable_apparmor = true
        restrict_oom_score_adj = true
        cni = {{bin_dir = "{DEBIAN}/usr/lib/cni", conf_dir = "{folder}/cni"}}
    """


def _corefile(kubeconfig):
    """With the usual 30 s of caching, also of names that do not exist yet."""
    cluster = ["kubernetes cluster.local {", f"kubeconfig {kubeconfig} test", "ttl 30", "}", "cache 30"]
    zones = {"cluster.local": cluster, ".": ["template ANY ANY {", "rcode NXDOMAIN", "}"]}
    return "".join("\n".join([f"{zone}:53 {{", f"bind {DNS}", *lines, "}\n"]) for zone, lines in zones.items())


def _kubelet(plane):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": NODE,
        "clusterDNS": [DNS],
        "clusterDomain": "cluster.local",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "authentication": {"anonymous": {"enabled": False}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "cgroupfs",
        "failCgroupV1": False,
        "failSwapOn": False,
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
        # These keep it from changing the machine.
        "protectKernelDefaults": True,
        "makeIPTablesUtilChains": False,
        "hairpinMode": "none",
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "volumePluginDir": f"{plane.folder}/plugins",
    }


def _images():
    users = {"etc/passwd": b"flock:x:1000:1000::/tmp:/bin/sh\n", "tmp": None}
    links = {name: f"usr/{name}" for name in ("bin", "lib", "lib64")}
    variables = [f"PATH={Path(sys.executable).parent}:/usr/bin", f"PYTHONPATH={REPOSITORY}", "PYTHONUNBUFFERED=1"]
    variables += ["NO_GCE_CHECK=true", "AWS_EC2_METADATA_DISABLED=true", "PIP_NO_INDEX=1", "TF_CPP_MIN_LOG_LEVEL=2"]
    busybox = {"busybox": (DEBIAN / "bin/busybox").read_bytes()}
    return {
        IMAGE: _image(IMAGE, {**users, **links}, {"User": "1000", "Env": variables, "WorkingDir": "/tmp"}),
        ROOT_IMAGE: _image(ROOT_IMAGE, {**users, **links}, {"Env": variables, "WorkingDir": "/tmp"}),
        BARE_IMAGE: _image(BARE_IMAGE, busybox, {"Entrypoint": ["/busybox", "sleep", "1000000"]}),
    }


def _image(name, files, settings):
    layer = _tar(files)
    root = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    config = {"architecture": "amd64", "os": "linux", "config": settings, "rootfs": root}
    manifest = [{"Config": "config", "RepoTags": [name], "Layers": ["layer"]}]
    return _tar({"manifest.json": json.dumps(manifest).encode(), "config": json.dumps(config).encode(), "layer": layer})


def _tar(files):
    """Bytes make a file, text a link, and None a folder that anyone may write to."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o755 if content else 0o1777
            if isinstance(content, bytes):
                entry.size = len(content)
            else:
                entry.type, entry.linkname = (tarfile.SYMTYPE, content) if content else (tarfile.DIRTYPE, "")
            archive.addfile(entry, io.BytesIO(content) if entry.size else None)
    return data.getvalue()
