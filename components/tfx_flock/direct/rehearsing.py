"""A rehearsal: the two executors in process, on a scratch folder, with the user's training cut short."""

from __future__ import annotations

import faulthandler
import functools
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tfx_flock import frameworks, jsonable
from tfx_flock.backends.local.settings import Local
from tfx_flock.cluster import Cluster
from tfx_flock.compat import table
from tfx_flock.errors import ConfigError, FlockError, JobError, MissingFunction
from tfx_flock.frameworks import placement
from tfx_flock.frameworks.tensorflow import imports
from tfx_flock.launch import component, rehearsal
from tfx_flock.launch.rehearsal import Outcome, Part, Request
from tfx_flock.processes import children, resources
from tfx_flock.runtime import inherited, logs
from tfx_flock.settings.work import Search
from tfx_flock.storage.location import Location

VARIABLE = "TFX_FLOCK_REHEARSAL"
BATCHES = 3
_MISSING, _REFUSED, _FAILED = 70, 71, 72
_SECOND_TRY_SECONDS = 30
_CUT = f"Each fit was cut to {BATCHES} batches. Code that counts on more can skip that part where {VARIABLE} is set."
_WARNING = re.compile(r"^\[\w+\] (WARNING: .*)", re.MULTILINE)


@dataclass(frozen=True)
class _Try:
    """How one run of a function has ended. The code is None if it ran out of time."""

    code: int | None
    log: Path
    error: str


def preload() -> None:
    imports.preload()
    import tfx_flock.trainer.work
    import tfx_flock.tuner.in_process  # noqa: F401


def main(argv: list[str]) -> int:
    """Each function gets a process of its own, as it would in a real step."""
    request, outcome = jsonable.decode(Request, Path(argv[0]).read_bytes()), Outcome()
    with children.Children(request.timeout) as processes:
        try:
            _rehearse(request, outcome, functools.partial(_run_apart, processes, request, outcome))
        except FlockError as error:
            outcome.error = str(error)
    rehearsal.outcome_in(request.folder).write(outcome)
    return 0


def in_process(request: Request, env: Mapping[str, str]) -> Outcome:
    def run(part: Part) -> None:
        with children.environment(env), table.Patches(outcome.lines.append) as patches:
            _execute(request, part, patches, cuts_loops=True)

    _rehearse(request, outcome := Outcome(), run)
    return outcome


def _rehearse(request: Request, outcome: Outcome, run: Callable[[Part], None]) -> None:
    missing = []
    for part in request.parts:
        began = time.monotonic()
        try:
            run(part)
            outcome.lines.append(f"{part.name} passed in {time.monotonic() - began:.1f} s")
        except MissingFunction:
            missing.append(part)
            if not part.is_optional or missing == request.parts:
                raise
            outcome.lines.append(f"the module has no {part.name}, so that is not rehearsed")


def _run_apart(processes: children.Children, request: Request, outcome: Outcome, part: Part) -> None:
    began = time.monotonic()
    ended = _try(processes, request, part, True, request.timeout)
    if ended.code == _FAILED and (Path(request.folder) / f"{part.name}.cut").exists():
        # Code may rightly refuse so few steps. Without the cut it could run for long, so it gets little time.
        seconds = min(request.timeout, _SECOND_TRY_SECONDS + 2 * (time.monotonic() - began))
        second = _try(processes, request, part, False, seconds)
        ended = ended if second.code is None else second
    outcome.lines += _WARNING.findall(ended.log.read_text(errors="replace"))
    if ended.code == _MISSING:
        raise MissingFunction(ended.error)
    if ended.code != 0:
        hint = f"\n{_CUT}" if "Traceback" in ended.error else ""
        raise JobError(f"The rehearsal of {part.name} failed:\n{ended.error.rstrip()}{hint}")


def _try(processes: children.Children, request: Request, part: Part, cuts_loops: bool, seconds: float) -> _Try:
    log = Path(request.folder, f"{part.name}-{cuts_loops}.log")
    target = functools.partial(_in_child, request, part, cuts_loops, log.with_suffix(".error"))
    pid = processes.start(part.name, target, str(log), {"TF_CONFIG": None})
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for ended in processes.reap(0.2):
            error = log.with_suffix(".error")
            told = error.read_text() if error.exists() else f"It {ended}.\n{logs.tail(Location.of(log))}"
            return _Try(ended.code, log, told)
    os.kill(pid, signal.SIGUSR1)
    processes.reap(1)
    processes.stop([part.name], grace=0)
    stack = [line for line in logs.tail(Location.of(log), 30_000).splitlines() if line.startswith("  File ")]
    own = [
        line for line in stack if "site-packages" not in line and "tfx_flock" not in line and "/lib/python" not in line
    ]
    advice = f"A loop of your own should take fn_args.train_steps steps, or end early where {VARIABLE} is set."
    return _Try(None, log, "\n".join([f"It was still running after {seconds:g} s, at:", *own[:5], advice]))


def _in_child(request: Request, part: Part, cuts_loops: bool, error_file: Path) -> int:
    faulthandler.register(signal.SIGUSR1)
    try:
        imports.preload()
        patches = table.Patches(lambda line: print(f"[rehearsal] {line}", file=sys.stderr))
        if request.inherited:
            inherited.restore(request.inherited, patches)
        if part.name == "run_fn":
            _be_only_worker(patches)
        _execute(request, part, patches, cuts_loops)
    except (Exception, SystemExit) as error:
        is_told = isinstance(error, FlockError) and not error.__cause__
        error_file.write_text(str(error) if is_told else _users_traceback(error), errors="replace")
        if isinstance(error, MissingFunction):
            return _MISSING
        return _REFUSED if isinstance(error, ConfigError) else _FAILED
    return 0


def _be_only_worker(patches: table.Patches) -> None:
    """So that PyTorch or JAX can make a group of one, as it can in a real job."""
    from tfx_flock.frameworks.group import Group

    ports, cluster = resources.Ports(), Cluster("chief", 0, {})
    alone = placement.Placement(cluster, "127.0.0.1", {name: ports.take() for name in placement.PORTS}, [1])
    children.update_environment({**frameworks.environment(cluster, alone), "TF_CONFIG": None})
    patches.callback(ports.close)
    Group(alone, patches.say).watch(patches)


def _users_traceback(error: BaseException) -> str:
    """From the first frame that is not ours."""
    frames = error.__traceback__
    while frames and frames.tb_next and str(frames.tb_frame.f_globals.get("__name__")).startswith("tfx_flock."):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _execute(request: Request, part: Part, patches: table.Patches, cuts_loops: bool) -> None:
    from tfx.proto import trainer_pb2
    from tfx.types import artifact_utils
    from tfx.utils import proto_utils

    from tfx_flock.direct import artifacts
    from tfx_flock.trainer.executor import TrainerExecutor
    from tfx_flock.tuner import layout
    from tfx_flock.tuner.executor import TunerExecutor

    folder, inputs = Location.of(request.folder), dict(artifact_utils.parse_artifact_dict(request.inputs))
    on_cut = (Path(request.folder) / f"{part.name}.cut").touch
    if not patches.install(table.REHEARSAL, BATCHES, on_cut if cuts_loops else None):
        raise ConfigError(
            f"A rehearsal needs the patch set 'rehearsal', which is off, as {patches.problem(table.REHEARSAL)}."
        )
    backend = Local(in_process=True, env={VARIABLE: "1"})
    properties = {**request.properties, **part.location, component.BACKEND: backend.to_json()}
    for key in ("train_args", "eval_args") if cuts_loops else ():
        args = proto_utils.json_to_proto(properties[key], trainer_pb2.TrainArgs())  # EvalArgs has the same fields.
        if args.num_steps > BATCHES:
            args.num_steps = BATCHES
            properties[key] = proto_utils.proto_to_json(args)
            on_cut()
    tuned = {key: [artifacts.at(key, folder / "tuner_fn" / key)] for key in ("best_hyperparameters", "tuner_results")}
    (folder / part.name).erase()  # Of the first try.
    if part.name == "tuner_fn":
        inputs.pop("hyperparameters", None)
        TunerExecutor().Do(inputs, tuned, {**properties, layout.SEARCH: Search(keep_best=request.keep_best).to_json()})
        return
    if (folder / "tuner_fn" / "best_hyperparameters").names():
        inputs = {"hyperparameters": tuned["best_hyperparameters"], "tuner_results": tuned["tuner_results"], **inputs}
    trained = {key: [artifacts.at(key, folder / "run_fn" / key)] for key in ("model", "model_run")}
    TrainerExecutor().Do(inputs, trained, properties)
