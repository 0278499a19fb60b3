"""Starts a rehearsal on this machine, and says how it went. `direct/rehearsing.py` is what runs."""

from __future__ import annotations

import pkgutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from tfx.types import artifact_utils

from tfx_flock import jsonable
from tfx_flock.backends import table as backends
from tfx_flock.backends.job import Job
from tfx_flock.backends.local.settings import Local
from tfx_flock.compat import filesystems
from tfx_flock.errors import JobError
from tfx_flock.frameworks.tensorflow import imports
from tfx_flock.launch.examples import CHECK_DATA
from tfx_flock.launch.step import Properties, Step, uris
from tfx_flock.processes.children import sigterm_raises
from tfx_flock.runtime import inherited, script
from tfx_flock.runtime.program import Artifacts
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.settings.work import Search
from tfx_flock.storage.invocation import InheritedSettings
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Note

SECONDS, MAX_SECONDS = 300, 86400
_IMPORT_SECONDS = 600
_MODULE = "tfx_flock.direct.rehearsing"
_SHARED = ("train_args", "eval_args", "custom_config", CHECK_DATA)


@dataclass(frozen=True)
class Part:
    """One function to rehearse."""

    name: str
    location: dict[str, str]
    """The execution properties that say where it is."""
    is_optional: bool = False


@dataclass(frozen=True)
class Request:
    """All that a rehearsal needs."""

    parts: list[Part]
    inputs: str
    properties: dict[str, str]
    keep_best: int | None
    timeout: float
    folder: str
    inherited: InheritedSettings | None = None


@dataclass
class Outcome:
    """What a rehearsal has to say, and its error if it has failed."""

    lines: list[str] = field(default_factory=list)
    error: str | None = None


def outcome_in(folder: str) -> Note[Outcome]:
    return Note(Location.of(folder) / "outcome.json", Outcome)


def before_search(step: Step, backend: BackendSettings, search: Search) -> None:
    """Of the Tuner's `tuner_fn`, and of the `run_fn` beside it if there is one."""
    location = {key: step.text(key) for key in ("module_file", "module_path", script.PROPERTY) if step.text(key)}
    beside = dict(location)
    if dotted := step.text("tuner_fn"):
        location["tuner_fn"], beside["run_fn"] = dotted, f"{dotted.rpartition('.')[0]}.run_fn"
    inputs = {key: group for key, group in step.inputs.items() if key != "warm_start"}
    parts = [Part("tuner_fn", location), Part("run_fn", beside, is_optional=True)]
    run(parts, inputs, {**step.properties, CHECK_DATA: "false"}, backend, search, step.say)


def run(
    parts: list[Part],
    inputs: Artifacts,
    properties: Properties,
    backend: BackendSettings,
    search: Search,
    say: Callable[[str], None],
    timeout: float = SECONDS,
) -> None:
    """Raises JobError with the cause, or in process whatever the user's code has raised."""
    shared = {key: str(properties[key]) for key in _SHARED if properties.get(key)}
    with tempfile.TemporaryDirectory(prefix="tfx-flock-", ignore_cleanup_errors=True) as folder:
        request = Request(
            parts, artifact_utils.jsonify_artifact_dict(inputs), shared, search.keep_best, timeout, folder
        )
        say(f"rehearsing {' and '.join(part.name for part in parts)} on this machine")
        if backends.connect(backend).capacity().is_in_process:
            say("it runs in this process, so a global model, or any other global, keeps what it does to it")
            outcome = pkgutil.resolve_name(f"{_MODULE}:in_process")(request, backend.env)
        else:
            env = {**imports.keras_environment(), **filesystems.plugin_environment(list(uris(inputs))), **backend.env}
            outcome = _apart(replace(request, inherited=inherited.capture()), env)
    for line in outcome.lines:
        say(f"rehearsal: {line}")
    if outcome.error:
        raise JobError(outcome.error)


def _apart(request: Request, env: dict[str, str]) -> Outcome:
    """In other processes, so that it can be ended, and leaves no seeds, threads or GPU memory behind."""
    (file := Path(request.folder, "request.json")).write_bytes(jsonable.encode(request))
    local = backends.connect(Local())
    deadline = time.monotonic() + _IMPORT_SECONDS + 2 * len(request.parts) * request.timeout
    with sigterm_raises():
        name = local.submit(Job("rehearsal", "rehearsal", _MODULE, str(file), 1, env=env))
        try:
            while not (status := local.status(name)).state.is_final and time.monotonic() < deadline:
                time.sleep(local.poll_seconds)
        finally:
            local.cancel(name)
    return outcome_in(request.folder).read() or Outcome(error=f"The rehearsal gave no result. Its process {status}")
