"""Calls to a Kubernetes API server, with timeouts and retries.

Objects are plain dicts: the client that TFX allows has no models for newer fields such as `successPolicy`.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import ssl
from pathlib import Path

import tenacity
import urllib3
from kubernetes import client, config

from tfx_flock.backends.job import Forbidden
from tfx_flock.backends.kubernetes.manifests import Manifest
from tfx_flock.backends.kubernetes.settings import Kubernetes
from tfx_flock.errors import ConfigError, JobError

_COLLECTIONS = {
    "Job": "/apis/batch/v1/namespaces/{}/jobs",
    "TFJob": "/apis/kubeflow.org/v1/namespaces/{}/tfjobs",
    "Service": "/api/v1/namespaces/{}/services",
    "Pod": "/api/v1/namespaces/{}/pods",
    "Event": "/api/v1/namespaces/{}/events",
}
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_CALL_SECONDS = 30
_NETWORK_ERRORS = (urllib3.exceptions.HTTPError, ConnectionError)
_ADVICE = {
    401: "Check the kubeconfig's credentials.",
    403: "If a permission is missing, bind the Role in deploy/kubernetes/role.yaml to this account.",
    404: "Check the namespace, and for kind='TFJob' that the Training Operator is installed.",
}


class Api:
    """A client for the few kinds of object that a job needs."""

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
        if configuration.verify_ssl:
            # Python 3.13 is strict by default, and then refuses the authorities of older EKS and GKE clusters.
            tls = urllib3.util.ssl_.create_urllib3_context()
            tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if not self._client.rest_client.pool_manager.connection_pool_kw.get("ca_certs"):
                tls.load_default_certs()
            self._client.rest_client.pool_manager.connection_pool_kw["ssl_context"] = tls
        self._has_answered = False

    def create(self, manifest: Manifest) -> None:
        """An object that exists already counts as created: names are unique to a job."""
        self._call("POST", manifest["kind"], query={"fieldValidation": "Strict"}, body=manifest, harmless=409)

    def select(self, kind: str, labels: str = "", fields: str = "") -> list[Manifest]:
        found: list[Manifest] = self._call("GET", kind, query={"labelSelector": labels, "fieldSelector": fields})[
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
        body: Manifest | None = None,
        harmless: int = -1,
        patience: float = 900,
    ) -> Manifest:
        path = f"{_COLLECTIONS[kind].format(self.namespace)}/{name}".rstrip("/")
        request = f"{method} {path}"

        def send() -> Manifest:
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
            answer: Manifest = json.loads(reply.data)
            return answer

        def warn(state: tenacity.RetryCallState) -> None:
            error = state.outcome and state.outcome.exception()
            logging.getLogger(__name__).warning("%s will be tried again: %s", request, _explain(error))

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=tenacity.wait_random_exponential(0.5, 30, min=0.25),
            # A server that has never answered is more likely misconfigured than down.
            stop=tenacity.stop_after_delay(patience if self._has_answered else 30),
            before_sleep=warn,
            reraise=True,
        )
        try:
            return retrying(send)
        except (client.ApiException, *_NETWORK_ERRORS) as error:
            if getattr(error, "status", None) == harmless:
                return {}
            kind_of_error = Forbidden if getattr(error, "status", None) in (401, 403) else JobError
            raise kind_of_error(f"Kubernetes refused {request}: {_explain(error)}") from None


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, client.ApiException):
        return bool(error.status in (0, 408, 429) or error.status >= 500)
    return isinstance(error, _NETWORK_ERRORS)


def _explain(error: object) -> str:
    if not isinstance(error, client.ApiException):
        return str(error)
    message = error.reason
    with contextlib.suppress(ValueError, TypeError, KeyError):
        message = json.loads(error.body)["message"]
    return f"{message} ({error.status}). {_ADVICE.get(error.status, '')}".rstrip()
