"""Calls to a Kubernetes API server, with timeouts and retries.

Objects are plain dicts: the client that TFX allows has no models for newer fields such as `successPolicy`.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import random
import time
from pathlib import Path
from typing import Any

import urllib3
from kubernetes import client, config

from tfx_flock.errors import ConfigError, JobError
from tfx_flock.settings.kubernetes import Kubernetes

_COLLECTIONS = {
    "Job": "/apis/batch/v1/namespaces/{}/jobs",
    "TFJob": "/apis/kubeflow.org/v1/namespaces/{}/tfjobs",
    "Service": "/api/v1/namespaces/{}/services",
    "Pod": "/api/v1/namespaces/{}/pods",
    "Event": "/api/v1/namespaces/{}/events",
}
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_CALL_SECONDS = 30
_ADVICE = {
    401: "Check the kubeconfig's credentials.",
    403: "If a permission is missing, bind the Role in deploy/kubernetes/role.yaml to this account.",
    404: "Check the namespace, and for kind='TFJob' that the Training Operator is installed.",
}


class Api:
    def __init__(self, settings: Kubernetes) -> None:
        configuration = client.Configuration()
        self.is_in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ and not (settings.kubeconfig or settings.context)
        try:
            if self.is_in_cluster:
                config.load_incluster_config(configuration)
                self.home = _OWN_NAMESPACE.read_text().strip()
            else:
                file = settings.kubeconfig or os.environ.get("KUBECONFIG")
                config.load_kube_config(file, settings.context, configuration, persist_config=False)
                contexts, current = config.list_kube_config_contexts(file)
                chosen = next((each for each in contexts if each["name"] == settings.context), current)
                self.home = chosen["context"].get("namespace", "default")
        except (config.ConfigException, OSError) as error:
            raise ConfigError(
                f"There is no usable Kubernetes configuration ({error}). "
                "Run the step in a pod, or give Kubernetes(kubeconfig=...)."
            ) from None
        configuration.retries = False
        self.namespace: str = settings.namespace or self.home
        self._client = client.ApiClient(configuration)
        self._has_answered = False

    def create(self, manifest: dict[str, Any]) -> None:
        """An object that exists already counts as created: names are unique to a job."""
        self._call("POST", manifest["kind"], query={"fieldValidation": "Strict"}, body=manifest, harmless=409)

    def select(self, kind: str, labels: str = "", fields: str = "") -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = self._call("GET", kind, query={"labelSelector": labels, "fieldSelector": fields})[
            "items"
        ]
        return found

    def delete(self, kind: str, name: str) -> None:
        # Without a policy, deleting a Job leaves its pods running.
        self._call("DELETE", kind, name, query={"propagationPolicy": "Background"}, harmless=404, patience=60)

    def _call(
        self,
        method: str,
        kind: str,
        name: str = "",
        *,
        query: dict[str, str],
        body: Any = None,
        harmless: int = 0,
        patience: float = 900,
    ) -> Any:
        path = f"{_COLLECTIONS[kind].format(self.namespace)}/{name}".rstrip("/")
        # A server that has never answered is more likely misconfigured than down.
        deadline, delay = time.monotonic() + (patience if self._has_answered else 30), 0.5
        while True:
            try:
                reply = self._client.call_api(
                    path,
                    method,
                    query_params=list(query.items()),
                    header_params={"Accept": "application/json", "Content-Type": "application/json"},
                    body=body,
                    auth_settings=["BearerToken"],
                    _request_timeout=_CALL_SECONDS,
                    _return_http_data_only=True,
                    _preload_content=False,
                )
                self._has_answered = True
                return json.loads(reply.data)
            except client.ApiException as error:
                if error.status == harmless:
                    return None
                problem, is_transient = _explain(error), error.status in (0, 408, 429) or error.status >= 500
            except (urllib3.exceptions.HTTPError, ConnectionError) as error:
                problem, is_transient = str(error), True
            if not is_transient or time.monotonic() >= deadline:
                raise JobError(f"Kubernetes refused {method} {path}: {problem}")
            logging.getLogger(__name__).warning("%s %s will be tried again: %s", method, path, problem)
            time.sleep(delay * random.SystemRandom().uniform(0.5, 1))
            delay = min(2 * delay, 30)


def _explain(error: Any) -> str:
    message = error.reason
    with contextlib.suppress(ValueError, TypeError, KeyError):
        message = json.loads(error.body)["message"]
    return f"{message} ({error.status}). {_ADVICE.get(error.status, '')}".rstrip()
