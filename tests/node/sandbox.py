"""`python -m tests.node.sandbox COMMAND...` runs the command as user 1000, beside a real one-node cluster.

It needs root and cgroup v1. The cluster lives in namespaces and cgroups of its own, with no route out, and ends
with the command.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.node import cluster

CGROUPS = Path("/sys/fs/cgroup")
# A kubelet sets these for the whole machine, unless they have these values already.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
_FOLDER_VARIABLE = "NODE_SANDBOX"


def run(line):
    subprocess.run(line.split(), check=True, timeout=60)


def hierarchies():
    """Each one's name, with this process's group in it."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {controllers: path.strip("/") for _, controllers, path in lines}


def folder_name(controllers):
    return controllers.removeprefix("name=") or "unified"


def from_outside(command):
    if os.geteuid() or "memory" not in hierarchies():
        sys.exit("The node needs root, on a machine with cgroup v1.")
    with tempfile.TemporaryDirectory(prefix="node-") as folder, own_cgroups() as groups:
        os.chmod(folder, 0o777)

        def enter():
            for group in groups:
                (group / "cgroup.procs").write_text("0")

        spaces = [f"--{kind}" for kind in ("net", "mount", "pid", "uts", "ipc", "cgroup", "mount-proc")]
        init = ["unshare", *spaces, "--fork", "--kill-child", cluster.DEBIAN / "usr/bin/tini-static", "--"]
        env = {**os.environ, _FOLDER_VARIABLE: folder}
        inner = subprocess.Popen([*init, sys.executable, "-m", __spec__.name, *command], env=env, preexec_fn=enter)
        try:
            return inner.wait(3600)
        finally:
            inner.kill()
            inner.wait(60)


@contextlib.contextmanager
def own_cgroups():
    """Below the ones that this process is in, so that the kubelet sees and changes no other."""
    groups = [CGROUPS / folder_name(kind) / path / f"flock-node-{os.getpid()}" for kind, path in hierarchies().items()]
    try:
        for group in groups:
            group.mkdir()
            for setting in group.glob("cpuset.[cm][pe][um]s"):
                setting.write_text((group.parent / setting.name).read_text())
        yield groups
    finally:
        deadline = time.monotonic() + 20
        while any(group.exists() for group in groups) and time.monotonic() < deadline:
            for folder, _, _ in (entry for group in groups for entry in os.walk(group, topdown=False)):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
            time.sleep(0.1)


def from_inside(command, folder):
    run("hostname node")
    run("mount -t sysfs sysfs /sys")
    run(f"mount -t tmpfs tmpfs {CGROUPS}")
    for kind in hierarchies():
        (target := CGROUPS / folder_name(kind)).mkdir()
        options = f"none,{kind}" if kind.startswith("name=") else kind
        run(f"mount -t cgroup -o {options} cgroup {target}" if kind else f"mount -t cgroup2 cgroup2 {target}")
    run("mount -t tmpfs tmpfs /run")
    for name in ("lib", "log"):
        (folder / name).mkdir()
        run(f"mount --bind {folder / name} /var/{name}")
    private = {f"/proc/sys/{name}": value for name, value in KERNEL_SETTINGS.items()}
    private |= {"/etc/hosts": "127.0.0.1 localhost node", "/etc/resolv.conf": f"nameserver {cluster.DNS}"}
    for target, text in private.items():
        (copy := folder / target.replace("/", "_")).write_text(f"{text}\n")
        run(f"mount --bind -o ro {copy} {target}")
    run("mount --make-rshared /")  # Among our own mounts alone, which `unshare` has cut off from the machine's.
    run("ip link set lo up")
    for address in (cluster.API, cluster.DNS, cluster.STORE):  # With no kube-proxy, Services are the node itself.
        run(f"ip address add {address}/32 dev lo")
    run("ip link add cni0 up type bridge")
    run(f"ip address add {cluster.NODE}/24 dev cni0")
    variables = cluster.start(folder)
    # These let it read a Python that lies in root's home, unplug a Pod and freeze the kubelet.
    rights = "+dac_override,+net_admin,+kill"
    user = ["--reuid=1000", "--regid=1000", "--clear-groups", f"--inh-caps={rights}", f"--ambient-caps={rights}"]
    return subprocess.run(["setpriv", *user, *command], env={**os.environ, **variables}, check=False).returncode


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    inside = os.environ.get(_FOLDER_VARIABLE)
    sys.exit(from_inside(sys.argv[1:], Path(inside)) if inside else from_outside(sys.argv[1:]))
