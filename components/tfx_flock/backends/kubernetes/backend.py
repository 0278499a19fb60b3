"""The Kubernetes backend. Jobs are called `NAME.KEY`."""

from __future__ import annotations

import functools
import logging
import os
import socket
import time
from datetime import datetime

from tfx_flock.backends.job import KEY_LABEL, Capacity, Forbidden, Job, JobState, Status
from tfx_flock.backends.kubernetes import manifests
from tfx_flock.backends.kubernetes.api import Api
from tfx_flock.backends.kubernetes.manifests import Manifest
from tfx_flock.backends.kubernetes.pods import (
    STARTING_SECONDS,
    exit_code,
    has_ended,
    is_beyond_doubt,
    is_chief,
    last_words,
    needs_root,
    why_it_cannot_start,
    why_pending,
)
from tfx_flock.backends.kubernetes.settings import Kubernetes
from tfx_flock.backends.rendering import overlay
from tfx_flock.errors import ConfigError, JobError
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Cause

POD_VARIABLE = "TFX_FLOCK_POD_NAME"
_PROBLEMS_SHOWN = 3
_KUBELET_SECONDS = 10
"""For a kubelet to report a pod that it has killed."""
_QUOTA_SECONDS = 60
"""For a quota to notice that earlier pods have gone."""


class KubernetesBackend:
    """The backend that runs a job as pods."""

    poll_seconds = 2.0

    def __init__(self, settings: Kubernetes) -> None:
        self._settings = settings
        self._stalled_since: dict[str, float] = {}
        self._running_since: dict[str, float] = {}
        self._short_since: dict[str, float] = {}
        self._terminating_since: dict[str, float] = {}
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
        if primary and _condition(primary, "Complete", "SuccessCriteriaMet", "Succeeded"):
            return Status(JobState.SUCCEEDED)
        pods = self._api.select("Pod", labels=_selector(name))
        stranded = [pod for pod in pods if self._is_stranded(pod)]
        if primary is None:
            is_gone = all(has_ended(pod) or pod in stranded for pod in pods)
            return Status(JobState.CANCELLED, "it was deleted") if is_gone else Status(JobState.RUNNING, "cancelling")
        if failure := next(filter(None, (_condition(job, "Failed", "FailureTarget") for job in jobs)), None):
            return self._failed(failure, jobs, pods)
        if primary["spec"].get("suspend") or _condition(primary, "Suspended"):
            self._stalled_since.pop(name, None)
            self._short_since.pop(name, None)
            return Status(JobState.PENDING, "suspended until its queue admits it", is_queued=True)
        return self._lost(name, pods, stranded) or self._live(name, jobs, pods)

    def _is_stranded(self, pod: Manifest) -> bool:
        """Whether it should have ended by now. Only its node can say that it has, and that may never answer."""
        if has_ended(pod) or "deletionTimestamp" not in pod["metadata"]:
            return False
        since = self._terminating_since.setdefault(pod["metadata"]["uid"], time.monotonic())
        grace: int = pod["spec"].get("terminationGracePeriodSeconds", 30)
        return time.monotonic() - since > grace + _KUBELET_SECONDS

    def _failed(self, failure: Manifest, jobs: list[Manifest], pods: list[Manifest]) -> Status:
        lines = [failure.get("message") or failure.get("reason", ""), *self._problems(jobs, pods), *last_words(pods)]
        is_worn_out = failure.get("reason") == "BackoffLimitExceeded" or "backoff limit" in lines[0]
        cause = Cause.INTERRUPTED if is_worn_out and not any(map(why_it_cannot_start, pods)) else Cause.PERMANENT
        ended = failure.get("lastTransitionTime")
        ended_at = datetime.strptime(ended, "%Y-%m-%dT%H:%M:%S%z").timestamp() if ended else None
        return Status(JobState.FAILED, "\n".join(lines), cause=cause, exit_code=exit_code(pods), ended_at=ended_at)

    def _lost(self, name: str, pods: list[Manifest], stranded: list[Manifest]) -> Status | None:
        """The failures that Kubernetes would wait out for ever."""
        if stranded:
            # Its name stays in use, and in DNS, so a new pod needs a new job.
            what = f"{stranded[0]['metadata']['name']} is on the node {stranded[0]['spec'].get('nodeName')}"
            return Status(JobState.FAILED, f"{what}, which does not answer", cause=Cause.INTERRUPTED)
        if any(map(needs_root, pods)):
            reason = "its image runs as root, or as a user with no number, which PodSecurity's `restricted` forbids"
            if self._settings.restricted is None:
                return Status(JobState.FAILED, reason, cause=Cause.INTERRUPTED, amendments={"restricted": False})
            return Status(JobState.FAILED, f"{reason}. Give it `USER 1000`, or a runAsUser in pod_template")
        # If an earlier chief did start, this one's trouble is its node's, and another pod may do better.
        causes = [why_it_cannot_start(pod) or "" for pod in pods if is_chief(pod)]
        is_hopeless = causes and all(causes) and (len(causes) > 1 or is_beyond_doubt(causes[0]))
        if is_hopeless and name not in self._have_started:
            return Status(JobState.FAILED, f"its chief cannot start: {causes[-1]}")
        return None

    def _live(self, name: str, jobs: list[Manifest], pods: list[Manifest]) -> Status:
        now, limit, chiefs = time.monotonic(), self._settings.start_timeout, list(filter(is_chief, pods))
        problems = "; ".join(self._problems(jobs, pods))
        is_over_quota = "exceeded quota" in problems
        is_short = is_over_quota or "Unschedulable" in problems or "is suspended" in problems
        self._short_since[name] = self._short_since.get(name, now) if is_short else now
        patience = min(limit, _QUOTA_SECONDS) if is_over_quota else limit
        if self._settings.fallbacks and now - self._short_since[name] > patience:
            return Status(JobState.FAILED, f"it lacked machines for {patience:g} s: {problems}", cause=Cause.WAITED_OUT)
        # A search does without workers that cannot start, and a training job names them itself.
        if running := [pod for pod in chiefs if pod["status"].get("phase") in ("Running", "Succeeded")]:
            if now - self._running_since.setdefault(running[0]["metadata"]["uid"], now) > STARTING_SECONDS:
                self._have_started.add(name)
            self._stalled_since.pop(name, None)
            return Status(JobState.RUNNING, problems, is_short=is_short)
        if now - self._stalled_since.setdefault(name, now) > limit:
            reason = problems or "".join(last_words(chiefs)) or "Kubernetes gave no reason"
            hint = ". Its events may say more, and this account may not list them" if self._lacks_events else ""
            # Without events, a quota shows only as a job that has no pods.
            cause = Cause.WAITED_OUT if is_short or (self._lacks_events and not pods) else Cause.PERMANENT
            reason = f"its chief did not start within start_timeout={limit:g} s: {reason}{hint}"
            return Status(JobState.FAILED, reason, cause=cause)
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
        wanted = sum(map(_replica_count, jobs))
        short = jobs if sum(pod["status"].get("phase") != "Failed" for pod in pods) < wanted else []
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
