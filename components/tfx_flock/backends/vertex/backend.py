"""The Vertex AI backend, on the service's own client."""

from __future__ import annotations

import functools
import logging
import os
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import grpc
import tenacity
from google.api_core import exceptions
from google.auth import exceptions as auth_exceptions
from google.cloud import aiplatform_v1
from google.cloud.aiplatform_v1.services.job_service import transports
from google.protobuf import json_format

from tfx_flock.backends.job import KEY_LABEL, Capacity, Forbidden, Job, NoQuota, Status
from tfx_flock.backends.vertex import request as vertex_request
from tfx_flock.backends.vertex.settings import Vertex
from tfx_flock.backends.vertex.states import status_of
from tfx_flock.errors import ConfigError, JobError
from tfx_flock.storage.location import is_local

_T = TypeVar("_T")

EMULATOR_VARIABLE = "TFX_FLOCK_VERTEX_EMULATOR_HOST"

_CALL_SECONDS = 60.0
_FIRST_MINUTE = 60.0
"""For a name that has never resolved, and for a quota, some of which are counted by the minute."""
_TRANSIENT = (
    exceptions.ServerError,
    exceptions.TooManyRequests,
    exceptions.Aborted,
    auth_exceptions.TransportError,
    ConnectionError,
)
_UNRESOLVED = re.compile("DNS resolution failed|errors? resolving")
"""gRPC has no code for it, and its words have changed."""
_DENIALS = (
    exceptions.Forbidden,
    exceptions.Unauthorized,
    auth_exceptions.DefaultCredentialsError,
    auth_exceptions.RefreshError,
)
_SERVICE_ERRORS = (exceptions.GoogleAPICallError, auth_exceptions.GoogleAuthError, ConnectionError)


class VertexBackend:
    """The backend that runs a job as a Vertex AI CustomJob."""

    def __init__(self, settings: Vertex) -> None:
        self._settings = settings
        self._emulator = os.environ.get(EMULATOR_VARIABLE)
        # An emulator has no quota to respect, so every wait is a hundredth as long.
        self._pace = 0.01 if self._emulator else 1.0
        self.poll_seconds = 10 * self._pace
        self._maybe_twice: dict[str, str] = {}
        self._has_answered = False

    def capacity(self) -> Capacity:
        given = vertex_request.given_counts(self._settings)
        is_reduced = vertex_request.has_reduction_server(self._settings)
        return Capacity(
            True,
            self._settings.trials_per_replica,
            given_counts=given,
            image=self._settings.image,
            has_reduction_server=is_reduced,
        )

    def render(self, job: Job) -> dict[str, object]:
        return vertex_request.render(self._settings, job)

    def machines(self, job: Job) -> dict[str, int]:
        return vertex_request.machines(self._settings, job)

    def check_reachable(self, uri: str) -> None:
        mounts = ("/gcs/", "/mnt/nfs/") if "nfs" in str(self._settings.job_spec).lower() else ("/gcs/",)
        if is_local(uri) and not uri.startswith(mounts) and not self._emulator:
            raise ConfigError(
                f"{uri} is a local path, which Vertex's machines cannot reach. "
                "Put the pipeline root, and any Search(directory=...), in a gs:// bucket."
            )

    def link(self, name: str) -> str | None:
        region, project, number = self._settings.region, self._settings.project, name.rpartition("/")[2]
        return f"https://console.cloud.google.com/vertex-ai/locations/{region}/training/{number}?project={project}"

    def submit(self, job: Job) -> str:
        request = aiplatform_v1.CreateCustomJobRequest()
        json_format.ParseDict(self.render(job), type(request).pb(request))
        tries = 0

        def create() -> str:
            # The service takes no request id, so a create whose reply was lost shows only in a listing.
            nonlocal tries
            if name := self.find(job.key):
                return name
            tries += 1
            return str(self._client.create_custom_job(request=request, timeout=_CALL_SECONDS).name)

        name: str = self._call("create the job", create, patience=900, is_create=True)
        if tries > 1:
            self._maybe_twice[name] = job.key
        return name

    def find(self, key: str) -> str | None:
        jobs = self._labelled(key)
        if len(jobs) > 1:
            jobs = [job for job in jobs if not status_of(job).state.is_final] or jobs
            self._maybe_twice[jobs[0].name] = key
        return str(jobs[0].name) if jobs else None

    def status(self, name: str) -> Status:
        self._cancel_twins(name)
        return status_of(
            self._call("read the job", lambda: self._client.get_custom_job(name=name, timeout=_CALL_SECONDS))
        )

    def cancel(self, name: str) -> None:
        self._cancel(name)
        self._cancel_twins(name)

    def _cancel(self, name: str) -> None:
        def cancel() -> None:
            try:
                self._client.cancel_custom_job(name=name, timeout=_CALL_SECONDS / 4)
            except (exceptions.FailedPrecondition, exceptions.NotFound):
                return  # It has ended already.

        self._call("cancel the job", cancel, patience=120)

    def _cancel_twins(self, name: str) -> None:
        """A listing may lag, so a job that was created twice can come to light at any time."""
        for job in self._labelled(self._maybe_twice[name]) if name in self._maybe_twice else ():
            if job.name != name and not status_of(job).state.is_final:
                self._cancel(job.name)

    def _labelled(self, key: str) -> list[aiplatform_v1.CustomJob]:
        request = {"parent": vertex_request.parent(self._settings), "filter": f'labels.{KEY_LABEL}="{key}"'}

        def pages() -> Iterator[aiplatform_v1.CustomJob]:
            token = ""
            while True:  # Older clients' pagers drop the timeout.
                page = self._client.list_custom_jobs(request={**request, "page_token": token}, timeout=_CALL_SECONDS)
                yield from page.custom_jobs
                if not (token := page.next_page_token):
                    return

        return sorted(self._call("list jobs", lambda: list(pages())), key=lambda job: job.create_time)

    def _call(self, what: str, call: Callable[[], _T], patience: float = 1800, is_create: bool = False) -> _T:
        def warn(state: tenacity.RetryCallState) -> None:
            error = state.outcome and state.outcome.exception()
            logging.getLogger(__name__).warning("Vertex AI could not %s, and will be asked again: %s", what, error)

        def is_in_vain(state: tenacity.RetryCallState) -> bool:
            error = state.outcome and state.outcome.exception()
            is_misnamed = not self._has_answered and _UNRESOLVED.search(str(error))
            has_other_way = isinstance(error, exceptions.TooManyRequests) and is_create and self._settings.fallbacks
            limit = _FIRST_MINUTE if is_misnamed or has_other_way else patience
            return (state.seconds_since_start or 0) >= limit * self._pace

        first, most = (5 if is_create else 1) * self._pace, 60 * self._pace
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TRANSIENT),
            wait=tenacity.wait_fixed(first) + tenacity.wait_random_exponential(first, most),
            stop=is_in_vain,
            before_sleep=warn,
            reraise=True,
        )
        try:
            answer = retrying(call)
        except _SERVICE_ERRORS as error:
            kind = Forbidden if isinstance(error, _DENIALS) else JobError
            kind = NoQuota if is_create and isinstance(error, exceptions.TooManyRequests) else kind
            raise kind(f"Vertex AI could not {what} in {vertex_request.parent(self._settings)}: {error}") from error
        self._has_answered = True
        return answer

    @functools.cached_property
    def _client(self) -> aiplatform_v1.JobServiceClient:
        if not self._emulator:
            endpoint = f"{self._settings.region}-aiplatform.googleapis.com"
            return aiplatform_v1.JobServiceClient(client_options={"api_endpoint": endpoint})
        channel = grpc.insecure_channel(self._emulator, options=[("grpc.enable_http_proxy", 0)])
        return aiplatform_v1.JobServiceClient(
            transport=transports.JobServiceGrpcTransport(host=self._emulator, channel=channel)
        )
