"""Reads the `custom_config` keys with which the stock Vertex components are set up."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from tfx_flock.backends.vertex.settings import Vertex
from tfx_flock.errors import ConfigError

ARGS_KEYS = {"tuner": "ai_platform_tuning_args", "trainer": "ai_platform_training_args"}


def vertex_settings(config: Mapping[str, Any], kind: str) -> Vertex | None:
    """None if `config` does not ask for this kind of step to run in the cloud."""
    key = ARGS_KEYS[kind]
    if config.get(key) is None:
        return None
    if not (config.get("ai_platform_enable_vertex") or config.get("ai_platform_training_enable_ucaip")):
        raise ConfigError(
            f"custom_config has {key} without ai_platform_enable_vertex, which selects the legacy AI Platform. "
            f"That service shut down on 31 January 2025. The Vertex AI form is:\n{_example(key)}\n"
            "Or pass backend=Vertex(project=..., region=..., image=...)."
        )
    region = config.get("ai_platform_vertex_region") or config.get("ai_platform_training_ucaip_region")
    if not region or not isinstance(config[key], dict) or not config[key].get("project"):
        raise ConfigError(f"custom_config needs a region, and a project in {key}, like this:\n{_example(key)}")
    args = dict(config[key])
    fields = {
        "project": str(args.pop("project")),
        "region": region,
        "display_name": args.pop("display_name", None) or config.get("ai_platform_training_job_id"),
        "labels": {**(config.get("ai_platform_training_labels") or {}), **(args.pop("labels", None) or {})},
    }
    if encryption := args.pop("encryption_spec", None):
        if not isinstance(encryption, dict) or set(encryption) != {"kms_key_name"}:
            raise ConfigError(f"encryption_spec={encryption!r}: it must be {{'kms_key_name': ...}}.")
        fields["encryption_key"] = encryption["kms_key_name"]
    if args.pop("region", region) != region:
        raise ConfigError(f"{key} and ai_platform_vertex_region name different regions. Keep the latter.")
    spec = args.pop("job_spec", None) or {}
    if not isinstance(spec, dict):
        raise ConfigError(f"job_spec={spec!r}: it must be a dict, like this:\n{_example(key)}")
    if clashes := [name for name in args if spec.get(name, args[name]) != args[name]]:
        raise ConfigError(f"{key} gives {clashes} both in job_spec and beside it, with different values. Keep one.")
    return _with_the_service_s_timeout(Vertex(**fields, job_spec={**args, **spec}))


def _with_the_service_s_timeout(settings: Vertex) -> Vertex:
    """The service enforces the user's own timeout, so the executor must not give up before it."""
    from tfx_flock.backends.vertex import request

    scheduling = request.normalise(settings.job_spec).get("scheduling", {})
    allowed = sum(float(scheduling.get(name, "0s")[:-1]) for name in ("timeout", "max_wait_duration"))
    return dataclasses.replace(settings, timeout=max(settings.timeout, allowed))


def _example(key: str) -> str:
    pool = {
        "machine_spec": {"machine_type": "n1-standard-4"},
        "replica_count": 1,
        "container_spec": {"image_uri": "IMAGE"},
    }
    args = {"project": "PROJECT", "job_spec": {"worker_pool_specs": [pool]}}
    return "  " + json.dumps({"ai_platform_enable_vertex": True, "ai_platform_vertex_region": "REGION", key: args})
