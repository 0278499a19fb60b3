"""What a pod's status tells."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator
from datetime import datetime

from tfx_flock.backends.job import STARTED_LINE
from tfx_flock.backends.kubernetes import manifests
from tfx_flock.backends.kubernetes.manifests import Manifest

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_ENDLESS_WAITS = ("InvalidImageName", "ErrImageNeverPull")
_NEVER_RAN = ("StartError", "ContainerCannotRun")
_CRASHES = {128 + number for number in (signal.SIGILL, signal.SIGABRT, signal.SIGSEGV)}
_ECHO = re.compile(r"^\[(chief|worker-\d+)\] ", re.MULTILINE)
"""A line of one of the replica's processes. The message is only the end of its output."""
STARTING_SECONDS = 300


def is_chief(pod: Manifest) -> bool:
    index = pod["metadata"].get("annotations", {}).get(manifests.INDEX_ANNOTATION, "0")
    return (pod["metadata"]["labels"].get(manifests.ROLE_LABEL), index) == ("chief", "0")


def has_ended(pod: Manifest) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def needs_root(pod: Manifest) -> bool:
    """Whether the kubelet refuses its image, whose user is root or has no number."""
    return any("has runAsNonRoot and image" in waiting.get("message", "") for waiting in _states(pod, "waiting"))


def exit_code(pods: list[Manifest]) -> int | None:
    """The lowest that is a failure, as those of signals come from stopping the other pods."""
    return min(
        filter(None, (state.get("exitCode") for pod in pods for state in _states(pod, "terminated"))), default=None
    )


def why_pending(pod: Manifest) -> Iterator[str]:
    for condition in pod["status"].get("conditions", []):
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            yield f"{condition.get('reason')}: {condition.get('message')}"
    for waiting in _states(pod, "waiting"):
        if waiting.get("reason") not in _ORDINARY_WAITS:
            yield f"{waiting.get('reason')}: {waiting.get('message')}"


def why_it_cannot_start(pod: Manifest) -> str | None:
    """A cause that a new pod from the same template would meet again."""
    for waiting in _states(pod, "waiting"):
        if waiting.get("reason") in _ENDLESS_WAITS:
            return f"{waiting['reason']}: {waiting.get('message')}"
    for ended in _states(pod, "terminated"):
        message = ended.get("message", "")
        if ended.get("reason") in _NEVER_RAN:
            advice = " The image needs `python` on its PATH." if '"python"' in message else ""
            return f"{ended['reason']}: {message.rstrip('.')}.{advice}"
        if STARTED_LINE in message or _ECHO.search(message) or _seconds_run(ended) > STARTING_SECONDS:
            continue
        if ended.get("reason") == "OOMKilled" and ended["exitCode"] == 128 + signal.SIGKILL:
            limit = pod["spec"]["containers"][0].get("resources", {}).get("limits", {}).get("memory", "the node's")
            return f"OOMKilled: it ran out of memory ({limit}) while importing TFX. Give it memory='2Gi' or more."
        if ended["exitCode"] in _CRASHES:
            return f"it was killed by {signal.Signals(ended['exitCode'] - 128).name} while importing TFX: {message}"
    return None


def is_beyond_doubt(cause: str) -> bool:
    """Any other may be a fault of one node, until a second pod has met it."""
    return bool(re.search(rf"OOM|executable file not found|{'|'.join(_ENDLESS_WAITS)}", cause))


def last_words(pods: list[Manifest]) -> list[str]:
    """The output of a replica that could not even reach the state directory to report."""
    failed = [(pod, state) for pod in pods for state in _states(pod, "terminated") if state.get("exitCode")]
    failed.sort(key=lambda pair: pair[1]["exitCode"])
    told = [
        f"{pod['metadata']['name']} ended ({state.get('reason')}, {state['exitCode']}): {state.get('message', '')}"
        for pod, state in failed
    ]
    # A pod that its node has refused or evicted has its reason here, and may have no container.
    told += [
        f"{pod['metadata']['name']}: {pod['status'].get('reason')}: {pod['status']['message']}"
        for pod in pods
        if pod["status"].get("phase") == "Failed" and pod["status"].get("message")
    ]
    return told[:1]


def _states(pod: Manifest, kind: str) -> list[Manifest]:
    containers = pod["status"].get("initContainerStatuses", []) + pod["status"].get("containerStatuses", [])
    return [container["state"][kind] for container in containers if kind in container.get("state", {})]


def _seconds_run(ended: Manifest) -> float:
    if not (ended.get("startedAt") and ended.get("finishedAt")):
        return 0
    began, finished = (datetime.strptime(ended[key], "%Y-%m-%dT%H:%M:%SZ") for key in ("startedAt", "finishedAt"))
    return (finished - began).total_seconds()
