"""Renders a job as a CreateCustomJobRequest, and refuses one that the service would."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import Any

from google.cloud import aiplatform_v1
from google.protobuf import json_format

from tfx_flock.backends.job import GPUS_VARIABLE, KEY_LABEL, Job
from tfx_flock.backends.rendering import env_list, literal, overlay, without_empty
from tfx_flock.backends.vertex.settings import Machine, Vertex
from tfx_flock.cluster import REDUCTION_VARIABLE, ROLES, Role
from tfx_flock.errors import ConfigError
from tfx_flock.settings.base import WEEK, suggest

Message = dict[str, Any]
"""A protobuf message, as its JSON."""

_MAX_VARIABLES = 100
_TPU = re.compile(r"cloud-tpu|ct\d|tpu")
_FLEX_START_GPUS = ("L4", "A100", "H100", "H200", "B200")
_PS_POOL = ROLES.index("ps")


def render(settings: Vertex, job: Job) -> Message:
    given = normalise(settings.job_spec)
    given.pop("worker_pool_specs", None)
    strategy = None if settings.strategy == "standard" else settings.strategy.upper()
    scheduling = {"timeout": _duration(settings.timeout), "strategy": strategy}
    spec = {
        "worker_pool_specs": _pools(settings, job),
        "scheduling": without_empty({**scheduling, "max_wait_duration": _duration(settings.max_wait)}),
        "service_account": settings.service_account,
        "network": settings.network,
        "persistent_resource_id": settings.persistent_resource,
        "tensorboard": settings.tensorboard,
    }
    spec = overlay(without_empty(spec), given)
    if "tensorboard" in spec:
        spec.setdefault("base_output_directory", {"output_uri_prefix": f"{job.argument.rpartition('/')[0]}/vertex"})
    _check(normalise(spec), settings.region)
    custom_job = {
        "display_name": settings.display_name or job.title[:128],
        "labels": {**settings.labels, KEY_LABEL: job.key},
        "encryption_spec": without_empty({"kms_key_name": settings.encryption_key}),
        "job_spec": spec,
    }
    return {"parent": parent(settings), "custom_job": without_empty(custom_job)}


def machines(settings: Vertex, job: Job) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for pool in filter(None, _pools(settings, job)):
        spec = pool.get("machine_spec", {})
        gpus = f"+{spec.get('accelerator_count')}x{spec['accelerator_type']}" if "accelerator_type" in spec else ""
        counts[f"{spec.get('machine_type')}{gpus}"] += int(pool.get("replica_count", 0))
    return dict(+counts)


def parent(settings: Vertex) -> str:
    return f"projects/{settings.project}/locations/{settings.region}"


def normalise(spec: Message) -> Message:
    """A CustomJobSpec in one spelling, whether it was written for the REST API or the Python client."""
    message = aiplatform_v1.CustomJobSpec.pb()()
    try:
        json_format.ParseDict(_known_fields(spec, message.DESCRIPTOR, "job_spec"), message)
    except (json_format.ParseError, TypeError) as error:
        raise ConfigError(f"The Vertex job is not a valid CustomJobSpec: {error}") from None
    return dict(json_format.MessageToDict(message, preserving_proto_field_name=True))


def given_counts(settings: Vertex) -> dict[Role, int]:
    """How many replicas of each role the user's own `worker_pool_specs` ask for. Empty if there are none."""
    pools = _given_pools(settings)
    counts = {role: int(pool.get("replica_count", 0)) for role, pool in zip(ROLES, pools, strict=False)}
    return {**counts, "chief": 1, **({"ps": 0} if _is_reduction_server(pools) else {})} if pools else {}


def has_reduction_server(settings: Vertex) -> bool:
    return bool(settings.reduction_server) or _is_reduction_server(_given_pools(settings))


def _given_pools(settings: Vertex) -> list[Message]:
    pools: list[Message] = normalise(settings.job_spec).get("worker_pool_specs", [])
    if len(pools) > len(ROLES):
        raise ConfigError(f"worker_pool_specs has {len(pools)} pools. Vertex takes four: {', '.join(ROLES)}.")
    for number, pool in enumerate(pools):
        count = int(pool.get("replica_count", 0))
        if count < 0 or (number == 0 and count > 1):
            raise ConfigError(
                f"worker_pool_specs[{number}] has replica_count={count}. The first pool is exactly one replica; "
                "put the other workers in the second."
            )
        if "python_package_spec" in pool:
            raise ConfigError(f"worker_pool_specs[{number}] has a python_package_spec. Use a container_spec.")
    return pools


def _is_reduction_server(pools: list[Message]) -> bool:
    pool = pools[_PS_POOL] if len(pools) > _PS_POOL else {}
    return "reductionserver" in pool.get("container_spec", {}).get("image_uri", "").replace("-", "")


def _pools(settings: Vertex, job: Job) -> list[Message]:
    given, is_reduced = _given_pools(settings), has_reduction_server(settings)
    templates = dict(zip(ROLES, given, strict=False))
    machines = dict(
        zip(ROLES, (settings.chief, settings.worker, settings.parameter_server, settings.evaluator), strict=True)
    )
    pools: list[Message] = [{} for _ in ROLES]
    for role, count in job.counts.items():
        template = templates.get(role) or templates.get("chief", {})
        container = {"image_uri": settings.image, "env": env_list({**settings.env, **job.env})}
        pool = overlay({**_machine(machines[role] or settings), "container_spec": without_empty(container)}, template)
        pool["container_spec"] = {**pool["container_spec"], "command": [literal(word) for word in job.command]}
        if gpus := pool.get("machine_spec", {}).get("accelerator_count"):
            ours = {
                GPUS_VARIABLE: str(gpus),
                **({REDUCTION_VARIABLE: "1"} if is_reduced and role != "evaluator" else {}),
            }
            pool["container_spec"] = overlay({"env": env_list(ours)}, pool["container_spec"])
        pools[ROLES.index(role)] = {**pool, "replica_count": count}
    server = settings.reduction_server
    if is_reduced:
        if job.parameter_servers:
            raise ConfigError("A Reduction Server and parameter servers both need the third pool. Drop one.")
        if not all(pool.get("machine_spec", {}).get("accelerator_count") for pool in pools[:_PS_POOL]):
            raise ConfigError(
                "The Reduction Server would stand idle: it serves two workers or more, each with GPUs. "
                "Give Replicas(workers=...) and an accelerator_type, or drop it."
            )
        pools[_PS_POOL] = (
            given[_PS_POOL]
            if not server
            else {
                "machine_spec": {"machine_type": server.machine_type},
                "replica_count": server.count,
                "container_spec": {"image_uri": server.image},
            }
        )
    while not pools[-1]:
        pools.pop()
    return pools


def _machine(machine: Machine) -> Message:
    accelerator = machine.accelerator_type
    if accelerator and accelerator not in aiplatform_v1.AcceleratorType.__members__:
        known = list(aiplatform_v1.AcceleratorType.__members__)[1:]
        raise ConfigError(f"accelerator_type={accelerator!r} is unknown. {suggest(accelerator.upper(), known)}")
    count = (machine.accelerator_count or 1) if accelerator else None
    spec = {"machine_type": machine.machine_type, "accelerator_type": accelerator, "accelerator_count": count}
    disk = {"boot_disk_type": machine.disk_type, "boot_disk_size_gb": machine.disk_size_gb}
    return without_empty({"machine_spec": without_empty(spec), "disk_spec": without_empty(disk)})


def _check(spec: Message, region: str) -> None:
    pools = [pool for pool in spec["worker_pool_specs"] if pool]
    for pool in pools:
        container, machine = pool["container_spec"], pool.get("machine_spec", {})
        if not container.get("image_uri"):
            raise ConfigError("The Vertex job has no image. Give one that has tfx-flock installed: Vertex(image=...).")
        if len(container.get("env", ())) > _MAX_VARIABLES:
            raise ConfigError(
                f"The Vertex job has {len(container['env'])} variables, and {_MAX_VARIABLES} are allowed."
            )
        if _TPU.match(machine.get("machine_type", "")) or "TPU" in str(machine.get("accelerator_type")):
            raise ConfigError(
                f"The machine_spec {machine} is a TPU, which replicas would leave idle. Use GPUs or CPUs."
            )
        if ("accelerator_type" in machine) != ("accelerator_count" in machine):
            raise ConfigError(f"The machine_spec {machine} needs both accelerator_type and accelerator_count.")
    if spec["scheduling"].get("strategy") == "FLEX_START":
        _check_flex_start([pool.get("machine_spec", {}) for pool in pools], spec["scheduling"]["timeout"])
    if board := spec.get("tensorboard"):
        if "service_account" not in spec:
            raise ConfigError("Vertex TensorBoard needs a service_account. Give one.")
        if f"/locations/{region}/tensorboards/" not in board:
            raise ConfigError(f"tensorboard={board!r} must be projects/PROJECT/locations/{region}/tensorboards/ID.")


def _check_flex_start(machines: list[Message], timeout: str) -> None:
    gpu = str(machines[0].get("accelerator_type", ""))
    if not gpu or any(machine != machines[0] for machine in machines):
        raise ConfigError(f"Flex-start needs the same GPU machine in every pool, and they have {machines}.")
    if not set(gpu.split("_")) & set(_FLEX_START_GPUS):
        raise ConfigError(f"Flex-start has no {gpu}. Use one of {', '.join(_FLEX_START_GPUS)}, or strategy='spot'.")
    if float(timeout.removesuffix("s")) > WEEK:
        raise ConfigError(f"Flex-start runs a job for 7 days at most, and its timeout is {timeout}. Give {WEEK:.0f}.")


def _known_fields(value: Any, descriptor: Any, path: str) -> Any:
    """Names a misspelt field with its likely meaning, and respells the client's form of a duration."""
    if isinstance(value, list):
        return [_known_fields(entry, descriptor, f"{path}[{index}]") for index, entry in enumerate(value)]
    if not isinstance(value, dict) or descriptor is None or descriptor.GetOptions().map_entry:
        return value
    if descriptor.full_name == "google.protobuf.Duration" and "seconds" in value:
        return f"{value['seconds']}s"
    fields = {**descriptor.fields_by_camelcase_name, **descriptor.fields_by_name}
    for name in value:
        if name not in fields:
            raise ConfigError(f"{path} has no field {name!r}. {suggest(name, descriptor.fields_by_name)}")
    return {name: _known_fields(entry, fields[name].message_type, f"{path}.{name}") for name, entry in value.items()}


def _duration(seconds: float | None) -> str | None:
    return None if seconds is None else f"{math.ceil(seconds)}s"
