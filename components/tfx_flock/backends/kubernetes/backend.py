"""The Kubernetes backend. Jobs are called `NAME.KEY`."""

from __future__ import annotations

import functools
import logging
import os
import socket
import time

from tfx_flock.backends.job import KEY_LABEL, Capacity, Job, JobState, Status
from tfx_flock.backends.kubernetes import manifests
from tfx_flock.backends.kubernetes.api import Api, Forbidden
from tfx_flock.backends.kubernetes.manifests import Manifest
from tfx_flock.backends.kubernetes.pods import (
    STARTING_SECONDS,
    is_beyond_doubt,
    is_chief,
    last_words,
    why_it_cannot_start,
    why_pending,
)
from tfx_flock.backends.kubernetes.settings import Kubernetes
from tfx_flock.backends.rendering import overlay
from tfx_flock.errors import ConfigError, JobError
from tfx_flock.storage.location import Location

POD_VARIABLE = "TFX_FLOCK_POD_NAME"
_PROBLEMS_SHOWN = 3


class KubernetesBackend:
    """The backend that runs a job as pods."""

    poll_seconds = 2.0

    def __init__(self, settings: Kubernetes) -> None:
        self._settings = settings
        self._stalled_since: dict[str, float] = {}
        self._running_since: dict[str, float] = {}
        self._have_started: set[str] = set()
        self._lacks_events = False

    def capacity(self) -> Capacity:
        return Capacity(True, self._settings.trials_per_replica, image=self._settings.image)

    def render(self, job: Job) -> dict[str, object]:
        return {"apiVersion": "v1", "kind": "List", "items": manifests.render(self._settings, job)}

    def machines(self, job: Job) -> dict[str, int]:
        return manifests.pod_sizes(self._settings, job)

    def check_reachable(self, uri: str) -> None:
        place, mounts = Location.of(uri), manifests.mount_paths(self._settings)
        if place.is_local and not any(f"{place}/".startswith(f"{mount.rstrip('/')}/") for mount in mounts):
            raise ConfigError(
                f"{uri} is a local path outside the pods' volumes {mounts}. Put the pipeline root in a bucket, "
                "or on a shared volume that pods mount at the same path: Kubernetes(claims={'CLAIM': '/path'})."
            )

    def link(self, name: str) -> str | None:
        return f"kubectl --namespace {self._api.namespace} get pods --selector {_selector(name)}"

    def submit(self, job: Job) -> str:
        primary, *others = manifests.render(self._settings, job)
        name = f"{primary['metadata']['name']}.{job.key}"
        self._api.create(_owned(primary, "v1", "Pod", self._own_pod()))
        owner = self._primary(name, self._jobs(name))
        if owner is None:
            raise JobError(f"The job {name} was deleted as soon as it was made. Is the step's own pod being deleted?")
        for manifest in others:
            self._api.create(_owned(manifest, primary["apiVersion"], primary["kind"], owner))
        return name

    def find(self, key: str) -> str | None:
        names = [job["metadata"]["name"] for job in self._jobs(f".{key}")]
        return f"{min(names, key=len)}.{key}" if names else None

    def status(self, name: str) -> Status:
        jobs = self._jobs(name)
        primary = self._primary(name, jobs)
        if primary is None:
            return Status(JobState.CANCELLED, "it was deleted")
        if _condition(primary, "Complete", "SuccessCriteriaMet", "Succeeded"):
            return Status(JobState.SUCCEEDED)
        pods = self._api.select("Pod", labels=_selector(name))
        if failure := next(filter(None, (_condition(job, "Failed", "FailureTarget") for job in jobs)), None):
            lines = [
                failure.get("message") or failure.get("reason", ""),
                *self._problems(jobs, pods),
                *last_words(pods),
            ]
            return Status(JobState.FAILED, "\n".join(lines))
        if primary["spec"].get("suspend") or _condition(primary, "Suspended"):
            self._stalled_since.pop(name, None)
            return Status(JobState.PENDING, "suspended until its queue admits it", is_queued=True)
        chiefs = list(filter(is_chief, pods))
        # If an earlier chief did start, this one's trouble is its node's, and another pod may do better.
        causes = [why_it_cannot_start(pod) or "" for pod in chiefs]
        is_hopeless = causes and all(causes) and (len(causes) > 1 or is_beyond_doubt(causes[0]))
        if is_hopeless and name not in self._have_started:
            return Status(JobState.FAILED, f"its chief cannot start: {causes[-1]}")
        problems = "; ".join(self._problems(jobs, pods))
        # A search does without workers that cannot start, and a training job names them itself.
        if running := [pod for pod in chiefs if pod["status"].get("phase") in ("Running", "Succeeded")]:
            self._running_since.setdefault(running[0]["metadata"]["uid"], time.monotonic())
            if time.monotonic() - self._running_since[running[0]["metadata"]["uid"]] > STARTING_SECONDS:
                self._have_started.add(name)
            self._stalled_since.pop(name, None)
            return Status(JobState.RUNNING, problems)
        limit = self._settings.start_timeout
        if time.monotonic() - self._stalled_since.setdefault(name, time.monotonic()) > limit:
            cause = problems or "".join(last_words(chiefs)) or "Kubernetes gave no reason"
            hint = ". Its events may say more, and this account may not list them" if self._lacks_events else ""
            return Status(JobState.FAILED, f"its chief did not start within start_timeout={limit:g} s: {cause}{hint}")
        return Status(JobState.PENDING, problems, is_queued=not any(pod["spec"].get("nodeName") for pod in pods))

    def cancel(self, name: str) -> None:
        self._api.delete(self._settings.kind, name.partition(".")[0])

    @functools.cached_property
    def _api(self) -> Api:
        return Api(self._settings)

    def _jobs(self, name: str) -> list[Manifest]:
        return self._api.select(self._settings.kind, labels=_selector(name))

    @staticmethod
    def _primary(name: str, jobs: list[Manifest]) -> Manifest | None:
        return next((job for job in jobs if job["metadata"]["name"] == name.partition(".")[0]), None)

    def _own_pod(self) -> Manifest | None:
        """The pod that runs this step. Kubernetes allows no owner in another namespace."""
        name = os.environ.get(POD_VARIABLE) or os.environ.get("KFP_POD_NAME")
        name = name or (socket.gethostname() if self._api.is_in_cluster else None)
        if not name:
            return None
        is_here = self._api.namespace == self._api.home
        pods = self._api.select("Pod", fields=f"metadata.name={name}") if is_here else []
        if not pods:
            logging.getLogger(__name__).warning(
                "The step's pod %s is not in the namespace %s, so deleting it will not remove the job. "
                "If it has another name, set %s.",
                name,
                self._api.namespace,
                POD_VARIABLE,
            )
        return pods[0] if pods else None

    def _problems(self, jobs: list[Manifest], pods: list[Manifest]) -> list[str]:
        """Why pods are missing or pending."""
        pending = [pod for pod in pods if pod["status"].get("phase", "Pending") == "Pending"]
        found = [problem for pod in pending for problem in why_pending(pod)]
        found += [
            f"{job['metadata']['name']} is suspended until its queue admits it"
            for job in jobs
            if job["spec"].get("suspend")
        ]
        short = [job for job in jobs if not pods or len(pods) < sum(map(_replica_count, jobs))]
        # A refused pod, and a volume that will not mount, show only in events.
        for subject in short + ([] if found else pending[:1]):
            found += self._warnings_about(subject)[:1]
        found += filter(None, map(why_it_cannot_start, pods))
        return list(dict.fromkeys(found))[:_PROBLEMS_SHOWN]

    def _warnings_about(self, subject: Manifest) -> list[str]:
        """Kubeflow's own Role may not list events, and a job can do without them."""
        try:
            events = self._api.select("Event", fields=f"involvedObject.uid={subject['metadata']['uid']},type=Warning")
        except Forbidden:
            self._lacks_events = True
            return []
        return [f"{event['reason']}: {event['message']}" for event in events]


def _selector(name: str) -> str:
    return f"{KEY_LABEL}={name.partition('.')[2]}"


def _owned(manifest: Manifest, version: str, kind: str, owner: Manifest | None) -> Manifest:
    if owner is None:
        return manifest
    reference = {
        "apiVersion": version,
        "kind": kind,
        "name": owner["metadata"]["name"],
        "uid": owner["metadata"]["uid"],
    }
    owned: Manifest = overlay(manifest, {"metadata": {"ownerReferences": [reference]}})
    return owned


def _condition(subject: Manifest, *types: str) -> Manifest | None:
    conditions = subject.get("status", {}).get("conditions") or []
    return next((each for each in conditions if each["type"] in types and each["status"] == "True"), None)


def _replica_count(job: Manifest) -> int:
    roles = job["spec"].get("tfReplicaSpecs", {}).values()
    return int(job["spec"].get("completions") or sum(role["replicas"] for role in roles))
