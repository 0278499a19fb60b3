"""Renders a job as Kubernetes objects. The first one owns the rest."""

from __future__ import annotations

import json
import math
import os
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tfx_flock.backends.job import FAILED_EXIT, GPUS_VARIABLE, KEY_LABEL, Job
from tfx_flock.backends.kubernetes.settings import Kubernetes, Resources
from tfx_flock.backends.rendering import env_list, literal, overlay, without_empty
from tfx_flock.cluster import ROLES, Role
from tfx_flock.errors import ConfigError
from tfx_flock.storage.location import is_local

Manifest = dict[str, Any]
"""A Kubernetes object, as its JSON."""

CONTAINER = "tensorflow"
"""The name that TFJob requires, used for both kinds so that one `pod_template` suits both."""
ROLE_LABEL = "tfx-flock-role"
"""Of a Job's first replica."""
INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"
_PORT = 2222
_SHARED_MEMORY = "tfx-flock-shm"
_TFJOB_ROLES = {"chief": "Chief", "worker": "Worker", "ps": "PS", "evaluator": "Evaluator"}
_RESTARTS_PER_REPLICA = 10
_SPARE_DISK_BYTES = 2**29
_LOST_NODE_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
_LOST_NODE_SECONDS = 10
"""In place of the usual 300. A node gets such a taint only after it has been silent for most of a minute."""
_RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
_KEEP_SECONDS = 3600
"""How long a finished job stays if its executor is not there to delete it."""


@dataclass(frozen=True)
class _Group:
    """Replicas with one pod template, and so one Job, which a queue admits as a whole."""

    name: str
    roles: list[Role]
    """Of each index."""


def render(settings: Kubernetes, job: Job) -> list[Manifest]:
    slug = re.sub(r"[^a-z0-9]+", "-", job.title.lower()).lstrip("-0123456789")[:34].strip("-")
    name = f"{slug or 'flock'}-{job.key[:12]}"
    return [_tfjob(settings, job, name)] if settings.kind == "TFJob" else _indexed_jobs(settings, job, name)


def mount_paths(settings: Kubernetes) -> list[str]:
    containers = _pod(settings, Job("", "", "", ""), "chief", [])["spec"]["containers"]
    return [mount.get("mountPath", "") for mount in containers[0].get("volumeMounts", [])]


def _indexed_jobs(settings: Kubernetes, job: Job, name: str) -> list[Manifest]:
    groups = _groups(settings, job, name)
    cluster: dict[Role, list[str]] = {}
    for group in groups:
        for index, role in enumerate(group.roles):
            cluster.setdefault(role, []).append(f"{group.name}-{index}.{name}:{_PORT}")
    jobs = []
    for group in groups:
        is_primary, count = group.name == name, len(group.roles)
        task = {"address": f"{group.name}-$(TFX_FLOCK_INDEX).{name}:{_PORT}"}
        variables: list[Manifest] = [
            {
                "name": "TFX_FLOCK_INDEX",
                "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX_ANNOTATION}']"}},
            },
            {"name": "TF_CONFIG", "value": json.dumps({"cluster": cluster, "task": task})},
        ]
        template = _pod(settings, job, group.roles[0], variables)
        template["spec"] |= {"subdomain": name, "restartPolicy": "Never"}
        # Python and the shell exit with the others when the command itself is wrong.
        errors = {"containerName": CONTAINER, "operator": "In", "values": [FAILED_EXIT, 2, 126, 127]}
        spec = {
            "completionMode": "Indexed",
            "completions": count,
            "parallelism": count,
            "successPolicy": {"rules": [{"succeededIndexes": "0"}]} if is_primary else None,
            "podFailurePolicy": {
                "rules": [
                    {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                    {"action": "FailJob", "onExitCodes": errors},
                ]
            },
            **_limits(settings, count),
            "template": template,
        }
        jobs.append(_object("batch/v1", "Job", group.name, settings, job, without_empty(spec)))
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {KEY_LABEL: job.key}}
    return [jobs[0], _object("v1", "Service", name, settings, job, service), *jobs[1:]]


def _groups(settings: Kubernetes, job: Job, name: str) -> list[_Group]:
    groups: dict[str, _Group] = {}
    for role, count in job.counts.items():
        new = _Group(f"{name}-{role}" if groups else name, [])
        groups.setdefault(json.dumps(_resources(settings, job, role)), new).roles.extend([role] * count)
    return list(groups.values())


def _tfjob(settings: Kubernetes, job: Job, name: str) -> Manifest:
    replicas = {
        _TFJOB_ROLES[role]: {"replicas": count, "restartPolicy": "ExitCode", "template": _pod(settings, job, role, [])}
        for role, count in job.counts.items()
    }
    # The operator's default leaves the other pods running, and billed, when the chief ends.
    policy = {"cleanPodPolicy": "Running", **_limits(settings, sum(job.counts.values()))}
    return _object("kubeflow.org/v1", "TFJob", name, settings, job, {"tfReplicaSpecs": replicas, "runPolicy": policy})


def _object(version: str, kind: str, name: str, settings: Kubernetes, job: Job, spec: Manifest) -> Manifest:
    metadata = {"name": name, "labels": {**settings.labels, KEY_LABEL: job.key}}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def _limits(settings: Kubernetes, replicas: int) -> Manifest:
    return {
        "backoffLimit": _RESTARTS_PER_REPLICA * replicas,
        "activeDeadlineSeconds": math.ceil(settings.timeout),
        "ttlSecondsAfterFinished": _KEEP_SECONDS,
    }


def _pod(settings: Kubernetes, job: Job, role: Role, variables: list[Manifest]) -> Manifest:
    secrets = [
        {"name": name, "valueFrom": {"secretKeyRef": dict(zip(("name", "key"), source.split("/"), strict=True))}}
        for name, source in settings.secret_env.items()
    ]
    claims = {f"claim-{number}": pair for number, pair in enumerate(settings.claims.items())}
    container = {
        "name": CONTAINER,
        "image": settings.image,
        "command": [literal(word) for word in job.command],
        "env": [*env_list({**settings.env, **job.env}), *secrets, *variables],
        "ports": [{"name": "tfjob-port", "containerPort": _PORT}],
        "resources": _resources(settings, job, role),
        "volumeMounts": [
            *({"name": name, "mountPath": path} for name, (_, path) in claims.items()),
            *settings.volume_mounts,
        ],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec = {
        "containers": [without_empty(container)],
        "serviceAccountName": settings.service_account,
        # On a shared volume, replicas must be able to read and write what this process has written.
        "securityContext": {"runAsUser": os.getuid(), "runAsGroup": os.getgid()} if is_local(job.argument) else None,
        "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
        "nodeSelector": settings.node_selector,
        "tolerations": settings.tolerations,
        "volumes": [
            *({"name": name, "persistentVolumeClaim": {"claimName": claim}} for name, (claim, _) in claims.items()),
            *settings.volumes,
        ],
    }
    # A sidecar never exits, so its pod never completes. Istio reads the label, and older ones the annotation.
    no_istio = {} if settings.sidecar_injection else {"sidecar.istio.io/inject": "false"}
    no_linkerd = {} if settings.sidecar_injection else {"linkerd.io/inject": "disabled"}
    # Kueue admits the job, and must not queue its pods a second time.
    labels = {key: value for key, value in settings.labels.items() if not key.startswith("kueue.x-k8s.io/")}
    metadata = {"labels": {**labels, **no_istio}, "annotations": {**no_istio, **no_linkerd}}
    pod = overlay({"metadata": without_empty(metadata), "spec": without_empty(spec)}, settings.pod_template)
    pod = _restricted(settings, _evicted_soon(_for_gpus(pod)))
    merged: Manifest = overlay(pod, {"metadata": {"labels": {KEY_LABEL: job.key, ROLE_LABEL: role}}})
    return merged


def _for_gpus(pod: Manifest) -> Manifest:
    """Looks at the finished pod, as `pod_template` may ask for GPUs too. What the user has set stays."""
    container = pod["spec"]["containers"][0]
    limits = container.get("resources", {}).get("limits", {})
    if "google.com/tpu" in limits:
        raise ConfigError("pod_template asks for google.com/tpu, which replicas would leave idle. Use GPUs or CPUs.")
    if str(gpus := limits.get("nvidia.com/gpu", 0)) == "0":
        return pod
    if not any(variable["name"] == GPUS_VARIABLE for variable in container.get("env", [])):
        container["env"] = [*container.get("env", []), *env_list({GPUS_VARIABLE: str(gpus)})]
    # NCCL needs more than a container's 64 MB.
    mounts = container.get("volumeMounts", [])
    if not any(mount.get("mountPath", "").rstrip("/") == "/dev/shm" for mount in mounts):
        container["volumeMounts"] = [*mounts, {"name": _SHARED_MEMORY, "mountPath": "/dev/shm"}]
        memory = {"name": _SHARED_MEMORY, "emptyDir": {"medium": "Memory"}}
        pod["spec"]["volumes"] = [*pod["spec"].get("volumes", []), memory]
    return pod


def _evicted_soon(pod: Manifest) -> Manifest:
    """From a node that is lost, unless the user's own tolerations say otherwise."""
    own = pod["spec"].get("tolerations", [])
    ours = [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _LOST_NODE_SECONDS}
        for key in _LOST_NODE_TAINTS
        if key not in (toleration.get("key") for toleration in own)
    ]
    return {**pod, "spec": {**pod["spec"], "tolerations": [*own, *ours]}}


def _restricted(settings: Kubernetes, pod: Manifest) -> Manifest:
    """As PodSecurity's `restricted` asks. It is set on our container, as one of the user's may need root."""
    container = pod["spec"]["containers"][0]
    given = {**pod["spec"].get("securityContext", {}), **container.get("securityContext", {})}
    is_root = given.get("runAsUser") == 0 or given.get("runAsNonRoot") is False
    wants_more = is_root or given.get("privileged") or given.get("capabilities", {}).get("add")
    if settings.restricted and is_root:
        raise ConfigError(
            "Kubernetes(restricted=True): its pods would run as root, either by pod_template or because the step "
            "does and shares a volume with them. Give another runAsUser in pod_template."
        )
    if settings.restricted or (settings.restricted is None and not wants_more):
        ours = {name: value for name, value in _RESTRICTED.items() if name not in given}
        container["securityContext"] = overlay(ours, container.get("securityContext", {}))
    return pod


def pod_sizes(settings: Kubernetes, job: Job) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for role, count in job.counts.items():
        limits = _resources(settings, job, role).get("limits", {})
        counts[",".join(f"{name.rpartition('/')[2]}={size}" for name, size in limits.items()) or "pod"] += count
    return dict(counts)


def _resources(settings: Kubernetes, job: Job, role: Role) -> Manifest:
    by_role = (settings.chief, settings.worker, settings.parameter_server, settings.evaluator)
    wanted: Resources = by_role[ROLES.index(role)] or settings
    requests = {"cpu": None if wanted.cpu is None else str(wanted.cpu), "memory": wanted.memory}
    # The CPU limit also tells a replica how many cores it has to divide among its workers.
    limits = {**requests, "nvidia.com/gpu": str(wanted.gpus) if wanted.gpus else None}
    # It has no limit, at which the pod would be evicted. Autopilot makes the request its limit, hence the room.
    is_staged = job.staged_bytes and "TMPDIR" not in settings.env
    staged = f"{math.ceil((job.staged_bytes + _SPARE_DISK_BYTES) / 2**30)}Gi" if is_staged else None
    requests["ephemeral-storage"] = wanted.disk or staged
    return without_empty({"requests": without_empty(requests), "limits": without_empty(limits)})
