"""Settings for Kubernetes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from typing_extensions import Self

from tfx_flock.settings.backend import BackendSettings
from tfx_flock.settings.base import Seconds, Settings, Text, between, matching, rule

_QUANTITY = r"(\d+\.?\d*|\.\d+)(m|k|[KMGTPE]i|[MGTPE]|[eE]\d+)?"
_LABEL = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_Memory = Annotated[
    str,
    matching(_QUANTITY, "It must be a Kubernetes quantity, such as '8Gi'"),
    rule(lambda text: not text.endswith("m"), "That is thousandths of a byte. Use 'Mi'"),
]
_Namespace = Annotated[
    str, matching(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "It must be up to 63 lowercase letters, digits or -")
]


@dataclass(frozen=True, kw_only=True)
class Resources(Settings):
    """What one replica of a role asks for. It replaces the job's resources whole."""

    cpu: Annotated[float | str, matching(_QUANTITY, "It must be a Kubernetes quantity, such as 4 or '500m'")] | None = (
        None
    )
    memory: _Memory | None = None
    gpus: Annotated[int, between(0, 64)] = 0
    disk: _Memory | None = None


@dataclass(frozen=True, kw_only=True)
class Kubernetes(BackendSettings, Resources):
    """Runs the job as an Indexed Job, or as a TFJob. See docs/reference.md for each field."""

    ADDRESS = ("kind", "namespace", "context", "kubeconfig")

    image: Text
    kind: Literal["Job", "TFJob"] = "Job"
    namespace: _Namespace | None = None
    kubeconfig: Text | None = None
    context: Text | None = None
    chief: Resources | None = None
    worker: Resources | None = None
    parameter_server: Resources | None = None
    evaluator: Resources | None = None
    trials_per_replica: Annotated[int, between(1, 256)] = 1
    image_pull_secrets: list[str] = field(default_factory=list)
    service_account: Text | None = None
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[dict[str, object]] = field(default_factory=list)
    claims: dict[str, str] = field(default_factory=dict)
    volumes: list[dict[str, object]] = field(default_factory=list)
    volume_mounts: list[dict[str, object]] = field(default_factory=list)
    secret_env: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    sidecar_injection: bool = False
    pod_template: dict[str, object] = field(default_factory=dict)
    start_timeout: Seconds = 900.0
    restricted: bool | None = None

    def with_variables(self, env: Mapping[str, str], secret_env: Mapping[str, str]) -> Self:
        def lacking(given: Mapping[str, str]) -> dict[str, str]:
            return {name: value for name, value in given.items() if name not in {*self.env, *self.secret_env}}

        return replace(self, env={**lacking(env), **self.env}, secret_env={**lacking(secret_env), **self.secret_env})

    def _check(self) -> None:
        super()._check()
        for key, value in self.labels.items():
            if not re.fullmatch(rf"([a-z0-9.-]{{1,253}}/)?{_LABEL}", key, re.A) or not re.fullmatch(
                f"({_LABEL})?", value, re.A
            ):
                self._refuse("labels", f"{key!r}: {value!r} is not valid. Use up to 63 letters, digits, ., _ or -")
        for name, source in self.secret_env.items():
            if not re.fullmatch(r"[a-z0-9.-]+/[\w.-]+", source):
                self._refuse("secret_env", f"The value for {name} must be 'SECRET/KEY', and never the secret itself")
        for claim, path in self.claims.items():
            if not path.startswith("/"):
                self._refuse("claims", f"{claim!r} must map to the absolute path at which to mount it")
        if unknown := sorted(set(self.pod_template) - {"metadata", "spec"}):
            self._refuse("pod_template", f"It takes 'metadata' and 'spec'. Move {unknown} under one of them")
