"""Settings for Vertex AI custom training."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from tfx_flock.settings.backend import BackendSettings
from tfx_flock.settings.base import MAX_REPLICAS, Settings

MAX_LABELS = 63
"""The service takes 64, and one identifies the job."""


@dataclass(frozen=True, kw_only=True)
class Machine(Settings):
    """The machine of one role. It replaces the job's machine whole, so a GPU is not inherited."""

    machine_type: str = "n1-standard-4"
    accelerator_type: str | None = None
    accelerator_count: int | None = None
    disk_type: str | None = None
    disk_size_gb: int | None = None

    def _check(self) -> None:
        self._not_blank("machine_type", "accelerator_type", "disk_type")
        self._between("accelerator_count", 1, 64)
        self._between("disk_size_gb", 1, 64_000)
        if self.accelerator_count and not self.accelerator_type:
            self._refuse("accelerator_count", "Give an accelerator_type with it, such as 'NVIDIA_TESLA_T4'")


@dataclass(frozen=True, kw_only=True)
class ReductionServer(Settings):
    """A pool that speeds up all-reduce between GPU workers. It runs its image's own command."""

    image: str
    count: int = 1
    machine_type: str = "n1-highcpu-16"

    def _check(self) -> None:
        self._not_blank("image", "machine_type")
        self._between("count", 1, MAX_REPLICAS)


@dataclass(frozen=True, kw_only=True)
class Vertex(BackendSettings, Machine):
    """Runs the job as a Vertex AI CustomJob. See docs/reference.md for each field."""

    project: str
    region: str
    image: str | None = None
    chief: Machine | None = None
    worker: Machine | None = None
    parameter_server: Machine | None = None
    evaluator: Machine | None = None
    reduction_server: ReductionServer | None = None
    trials_per_replica: int = 1
    display_name: str | None = None
    service_account: str | None = None
    network: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    encryption_key: str | None = None
    strategy: Literal["standard", "spot", "flex_start"] = "standard"
    max_wait: float | None = None
    persistent_resource: str | None = None
    tensorboard: str | None = None
    job_spec: dict[str, Any] = field(default_factory=dict)

    def _check(self) -> None:
        BackendSettings._check(self)  # noqa: SLF001
        Machine._check(self)  # noqa: SLF001
        self._not_blank("image", "display_name", "service_account", "network", "encryption_key", "tensorboard")
        self._between("trials_per_replica", 1, 256)
        self._seconds("max_wait")
        if not re.fullmatch(r"[a-z0-9][a-z0-9.:-]*", self.project):
            self._refuse("project", "It must be a project id or number, such as 'my-project'")
        if not re.fullmatch(r"[a-z]+(-[a-z]+)+[0-9]+", self.region):
            self._refuse("region", "It must be a region and not a zone, such as 'us-central1'")
        if len(self.display_name or "") > 128:
            self._refuse("display_name", "It must be at most 128 characters")
        if self.max_wait and self.strategy != "flex_start":
            self._refuse("max_wait", "It applies only with strategy='flex_start'")
        if len(self.labels) > MAX_LABELS:
            self._refuse("labels", f"There may be at most {MAX_LABELS}")
        for key, value in self.labels.items():
            if not (key[:1].isalpha() and _is_label(key) and _is_label(value)):
                rule = "up to 64 lowercase letters, digits, _ or -, and a key starts with a letter"
                self._refuse("labels", f"{key!r}: {value!r} is not valid. Keys and values take {rule}")


def _is_label(text: str) -> bool:
    return bool(re.fullmatch(r"[\w-]{0,64}", text)) and text == text.lower()
