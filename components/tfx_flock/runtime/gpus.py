"""Sees to it that the GPUs that a job pays for are used."""

from __future__ import annotations

import ctypes
import os
import shutil
import socket
from collections.abc import Mapping, Sequence

from tfx_flock.backends.job import GPUS_VARIABLE
from tfx_flock.cluster import NCCL_VARIABLE, REDUCTION_VARIABLE
from tfx_flock.errors import JobError
from tfx_flock.frameworks.tensorflow import imports, runtime
from tfx_flock.processes import resources
from tfx_flock.runtime import logs
from tfx_flock.runtime.program import PlanT
from tfx_flock.runtime.supervision import Supervision
from tfx_flock.storage.location import Location

_PROBE = "gpu-check"
_PROBE_SECONDS = 600
_NCCL_PLUGIN = "libnccl-net.so"
_LEAST_SHARED_MEMORY = 2**28
_OFF = ("0", "false", "no", "off")


def are_expected() -> bool:
    return os.environ.get(GPUS_VARIABLE, "0").strip().lower() not in (*_OFF, "")


def check(here: Supervision[PlanT]) -> None:
    """In a process of its own: CUDA does not survive a fork, and user code may yet choose its devices."""
    if not are_expected():
        return
    log = here.scratch / f"{_PROBE}.log"
    here.children.start(_PROBE, probe, str(log), {})
    for _ in range(_PROBE_SECONDS * 10):
        if ended := here.children.reap(0.1):
            if ended[0].code == 0:
                return
            break
    raise JobError(
        f"{here.cluster.name} was given {os.environ[GPUS_VARIABLE]} GPU(s), and cannot use them.\n"
        f"{logs.tail(Location.of(log))}\n"
        f"If your code reaches them without TensorFlow, give env={{'{GPUS_VARIABLE}': '0'}}."
    )


def probe() -> int:
    """Prints why TensorFlow cannot use the GPUs, if so, and returns an exit status."""
    imports.preload()
    if not runtime.has_gpu():
        print(f"TensorFlow sees no GPU. {_why_not(runtime.is_built_for_gpus())}")
        return 1
    if os.environ.get(REDUCTION_VARIABLE) and not _can_load(_NCCL_PLUGIN):
        print(f"The Reduction Server needs {_NCCL_PLUGIN}. Install google-reduction-server in the image, or drop it.")
        return 1
    return 0


def _why_not(is_built_with_cuda: bool) -> str:
    if not is_built_with_cuda:
        return "It is a build for CPUs. Install tensorflow[and-cuda] in the image."
    if not _can_load("libcuda.so.1"):
        return "NVIDIA's driver is not on the library path. Add /usr/local/nvidia/lib64 to LD_LIBRARY_PATH."
    return (
        "The driver is there, so CUDA's libraries are missing, off the library path or too new for it, or "
        "CUDA_VISIBLE_DEVICES hides the GPUs. Use the GPU variant of container/Dockerfile."
    )


def _can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def identities(share: Mapping[str, str]) -> list[str]:
    """The GPUs of a worker with this environment, under names that are the same on every machine."""
    given = share.get("CUDA_VISIBLE_DEVICES")
    ids = given.split(",") if given else resources.gpu_ids()
    return [f"{socket.gethostname()}/{gpu}" if gpu.isdigit() else gpu for gpu in ids]


def collective_environment(members: Sequence[Sequence[str]]) -> dict[str, str]:
    """For a worker of a gang whose members have these GPUs. NCCL fails if two of them share one."""
    every = [gpu for own in members for gpu in own]
    is_allowed = os.environ.get(NCCL_VARIABLE, "").strip().lower() not in _OFF
    if not (is_allowed and every and all(members) and len(set(every)) == len(every)):
        if os.environ.get(REDUCTION_VARIABLE):
            raise JobError(
                f"The Reduction Server would stand idle: it needs NCCL, and the workers' GPUs are {list(members)}. "
                f"Put nvidia-smi on the image's PATH and leave {NCCL_VARIABLE} unset, or drop the server."
            )
        return {}
    # A container's default of 64 MB is too little, and NCCL then fails where it could have used sockets.
    is_cramped = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").total < _LEAST_SHARED_MEMORY
    return {NCCL_VARIABLE: "1", **({"NCCL_SHM_DISABLE": os.environ.get("NCCL_SHM_DISABLE", "1")} if is_cramped else {})}
