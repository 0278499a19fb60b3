"""`tune`, `train` and `rehearse`: each makes its component's properties, and calls its executor."""

from __future__ import annotations

import contextlib
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tfx import types
from tfx.proto import trainer_pb2, tuner_pb2
from tfx.proto.orchestration import pipeline_pb2
from tfx.types import standard_artifacts
from tfx.utils import json_utils

from tfx_flock.backends import table as backends
from tfx_flock.backends.local.settings import Local
from tfx_flock.direct import artifacts, callers, functions
from tfx_flock.direct.artifacts import Examples, HyperParameters, Input, PathLike
from tfx_flock.direct.functions import Function
from tfx_flock.direct.result import Result
from tfx_flock.errors import ConfigError
from tfx_flock.launch import component, rehearsal
from tfx_flock.launch.step import Step, recorded
from tfx_flock.settings.backend import BackendSettings
from tfx_flock.settings.work import Replicas, Search
from tfx_flock.storage.invocation import Kind
from tfx_flock.storage.location import BRIEF_SECONDS, Location
from tfx_flock.tracking.executor import Executor
from tfx_flock.tracking.listener import Listener
from tfx_flock.trainer.component import Trainer
from tfx_flock.trainer.executor import TrainerExecutor
from tfx_flock.trainer.final_metrics import FinalMetrics
from tfx_flock.tuner.component import Tuner
from tfx_flock.tuner.executor import TunerExecutor

_Message = TypeVar("_Message")

ROOT = "flock-runs"
_PLACEHOLDER = "module.function"


def tune(
    tuner_fn: Function,
    examples: Examples = None,
    *,
    root: PathLike = ROOT,
    schema: Input = None,
    transform_graph: Input = None,
    base_model: Input = None,
    warm_start: Input = None,
    train_args: trainer_pb2.TrainArgs | Mapping[str, object] | None = None,
    eval_args: trainer_pb2.EvalArgs | Mapping[str, object] | None = None,
    tune_args: tuner_pb2.TuneArgs | Mapping[str, object] | None = None,
    custom_config: Mapping[str, object] | None = None,
    backend: BackendSettings | None = None,
    search: Search | None = None,
    listeners: Sequence[Listener] = (),
    rehearse: bool = False,
    check_data: bool = True,
) -> Result:
    """Runs a search as a `Tuner` would, with no pipeline.

    Args:
        tuner_fn: the function, or the path of a file that defines `tuner_fn`.
        examples: a folder of splits, one file, or a dict of splits. Without any, `tuner_fn` finds its own data.
        root: where the outputs and the state go, as under a pipeline's root.

    The other arguments are the Tuner's, with paths or results in place of channels, and dicts if you like for protos.
    """
    tune_args = _message("tune_args", tune_args, tuner_pb2.TuneArgs)
    trials = max(1, tune_args.num_parallel_trials if tune_args else 1)
    backend = _backend_for(tuner_fn, "tuner_fn", backend, trials * getattr(search, "workers_per_trial", 1))
    shared = _stock_arguments(examples, train_args, eval_args, custom_config)
    tuner = Tuner(
        **shared,
        tuner_fn=_PLACEHOLDER,
        tune_args=tune_args,
        backend=backend,
        search=search,
        rehearse=rehearse,
        check_data=check_data,
    )
    given = {"examples": examples, "schema": schema, "transform_graph": transform_graph, "base_model": base_model}
    call = _Call(tuner, "tuner_fn", tuner_fn, Location.of(root))
    step = call.execute(TunerExecutor, {**given, "warm_start": warm_start}, listeners)
    properties = recorded(step.outputs["tuner_results"][0])
    return Result(_uris(step), properties, float(properties["best_score"]))


def train(
    run_fn: Function,
    examples: Examples = None,
    *,
    root: PathLike = ROOT,
    hyperparameters: HyperParameters = None,
    tuner_results: Input = None,
    schema: Input = None,
    transform_graph: Input = None,
    base_model: Input = None,
    train_args: trainer_pb2.TrainArgs | Mapping[str, object] | None = None,
    eval_args: trainer_pb2.EvalArgs | Mapping[str, object] | None = None,
    custom_config: Mapping[str, object] | None = None,
    backend: BackendSettings | None = None,
    replicas: Replicas | None = None,
    listeners: Sequence[Listener] = (),
    fail_on_nan: bool = False,
    check_data: bool = True,
) -> Result:
    """Trains a model as a `Trainer` would, with no pipeline.

    Args:
        run_fn: the function, or the path of a file that defines `run_fn`.
        hyperparameters: what `tune` has returned, a `HyperParameters`, a dict of values, or a Tuner's output.

    The other arguments are as for `tune`, or are the Trainer's.
    """
    is_spread = isinstance(replicas, Replicas) and (replicas.workers > 1 or replicas.processes_per_worker)
    backend = _backend_for(run_fn, "run_fn", backend, 2 if is_spread else 1)
    shared = _stock_arguments(examples, train_args, eval_args, custom_config)
    trainer = Trainer(
        **shared,
        run_fn=_PLACEHOLDER,
        backend=backend,
        replicas=replicas,
        fail_on_nan=fail_on_nan,
        check_data=check_data,
    )
    tuned = hyperparameters if isinstance(hyperparameters, Result) else None
    given = {"examples": examples, "schema": schema, "transform_graph": transform_graph, "base_model": base_model}
    given |= {"hyperparameters": hyperparameters, "tuner_results": tuned if tuner_results is None else tuner_results}
    step = _Call(trainer, "run_fn", run_fn, Location.of(root)).execute(TrainerExecutor, given, listeners)
    metrics = FinalMetrics.of(step.default_state("model").runs()[-1], step.output("model_run")).values
    outputs = {**(tuned.outputs if tuned else {}), **_uris(step)}
    return Result(outputs, recorded(step.outputs["model"][0]), tuned.best_score if tuned else None, metrics)


def rehearse(
    tuner_fn: Function | None = None,
    run_fn: Function | None = None,
    *,
    examples: Examples = None,
    hyperparameters: HyperParameters = None,
    schema: Input = None,
    transform_graph: Input = None,
    base_model: Input = None,
    train_args: trainer_pb2.TrainArgs | Mapping[str, object] | None = None,
    eval_args: trainer_pb2.EvalArgs | Mapping[str, object] | None = None,
    custom_config: Mapping[str, object] | None = None,
    backend: BackendSettings | None = None,
    search: Search | None = None,
    check_data: bool = True,
    timeout: float = rehearsal.SECONDS,
) -> None:
    """Runs each function on this machine for a few batches, and keeps nothing. It raises the first error that it meets.

    Args:
        tuner_fn: the function. Or the path of a module file, whose `tuner_fn` and `run_fn` both run if it has them.
        run_fn: it gets the tuner's default hyperparameters, unless `hyperparameters` are given.
        backend: only its `env` and `in_process` count.
        search: only its `keep_best` counts, for a `run_fn` that loads the best model.
        timeout: the seconds that each function may take.
    """
    is_file = isinstance(tuner_fn, str | os.PathLike) and run_fn is None and os.fspath(tuner_fn).endswith(".py")
    wanted = {"tuner_fn": tuner_fn, "run_fn": tuner_fn if is_file else run_fn}
    if not (given := {name: function for name, function in wanted.items() if function is not None}):
        raise ConfigError("There is nothing to rehearse. Give a tuner_fn, a run_fn, or the path of a module file.")
    if not (isinstance(timeout, int | float) and 0 < timeout <= rehearsal.MAX_SECONDS):
        raise ConfigError(f"timeout={timeout!r}: it must be a number of seconds, up to {rehearsal.MAX_SECONDS}.")
    for name, function in given.items():
        backend = _backend_for(function, name, backend, 1)
    shared = _stock_arguments(examples, train_args, eval_args, custom_config)
    tuner = Tuner(**shared, tuner_fn=_PLACEHOLDER, backend=backend, search=search, check_data=check_data)
    chosen = component.backend_of(tuner.exec_properties, "tuner")
    is_in_process = backends.connect(chosen).capacity().is_in_process
    paths = {"examples": examples, "schema": schema, "transform_graph": transform_graph, "base_model": base_model}
    with contextlib.ExitStack() as stack:
        folder = Location.of(stack.enter_context(tempfile.TemporaryDirectory(prefix="tfx-flock-")))
        inputs = artifacts.inputs(folder, {**paths, "hyperparameters": hyperparameters})
        found = {
            name: stack.enter_context(functions.located(each, name, is_in_process)) for name, each in given.items()
        }
        parts = [rehearsal.Part(name, properties, is_optional=is_file) for name, properties in found.items()]
        rehearsal.run(parts, inputs, tuner.exec_properties, chosen, search or Search(), _say, timeout)


@dataclass(frozen=True)
class _Call:
    """One execution of a component, in the folders that TFX's local runner would give it."""

    component: component.Component
    name: str
    function: Function
    root: Location

    def execute(self, kind: type[Executor], given: Mapping[str, object], listeners: Sequence[Listener]) -> Step:
        node, execution = type(self.component).__name__, f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        step_kind: Kind = "tuner" if self.name == "tuner_fn" else "trainer"
        backend = backends.connect(component.backend_of(self.component.exec_properties, step_kind))
        backend.check_reachable(self.root.uri)
        capacity, own = backend.capacity(), self.root / node / "inputs" / execution
        places = {key: self.root / node / key / execution for key in self.component.outputs}
        code = own / "code.zip" if capacity.is_remote else None
        with (
            functions.located(self.function, self.name, capacity.is_in_process, code) as located,
            _removed_on_failure([own, *places.values()]),
        ):
            inputs = artifacts.inputs(own, given)
            outputs = {key: [artifacts.at(key, place)] for key, place in places.items()}
            properties = {**self.component.exec_properties, self.name: None, **located}
            context = kind.Context(pipeline_info=pipeline_pb2.PipelineInfo(id=self._title))
            kind(context, listeners).Do(inputs, outputs, properties)
        return Step(step_kind, inputs, outputs, properties, context)

    @property
    def _title(self) -> str:
        """The name of the function's file."""
        code = getattr(self.function, "__code__", None)
        file = str(code.co_filename if code else self.function)
        return "script" if functions.obstacle(self.function) else Path(file).stem


@contextlib.contextmanager
def _removed_on_failure(places: list[Location]) -> Iterator[None]:
    """As TFX's runners do, so that no half-written output is left."""
    try:
        yield
    except BaseException:
        for place in places:
            with contextlib.suppress(OSError):
                place.within(BRIEF_SECONDS).erase()
        raise


def _backend_for(
    function: Function, name: str, backend: BackendSettings | None, workers: int
) -> BackendSettings | None:
    """A function that no other process can import runs in this one, unless more than that is asked for."""
    callers.refuse_recursion()
    functions.check_kind(function, name)
    if not (obstacle := functions.obstacle(function)) or getattr(backend, "in_process", False):
        return backend
    if backend is None and workers == 1:
        _say(f"{obstacle}, so it runs in this process, with no recovery from a crash")
        return Local(in_process=True)
    raise ConfigError(
        f"{obstacle}, so other processes cannot import it.\n"
        "Put it at the top level of a file, which `%%writefile model.py` does for a cell, and give that file's path. "
        "Or run it here with one worker and backend=Local(in_process=True)."
    )


def _stock_arguments(
    examples: Examples, train_args: object, eval_args: object, custom_config: Mapping[str, object] | None
) -> dict[str, Any]:
    train = _message("train_args", train_args, trainer_pb2.TrainArgs)
    evaluation = _message("eval_args", eval_args, trainer_pb2.EvalArgs)
    if examples is None and any(args and args.splits for args in (train, evaluation)):
        raise ConfigError("The splits of train_args and eval_args have no effect without examples. Give some.")
    try:
        json_utils.dumps(custom_config)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"custom_config must be JSON, as it travels to other processes: {error}") from None
    channel = types.Channel(type=standard_artifacts.Examples)
    return {"examples": channel, "train_args": train, "eval_args": evaluation, "custom_config": custom_config}


def _message(argument: str, given: object, kind: type[_Message]) -> _Message | None:
    """TFX would take a dict too, and ignore a misspelt key."""
    if given is None or isinstance(given, kind):
        return given
    try:
        return kind(**given)  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        fields = ", ".join(field.name for field in kind.DESCRIPTOR.fields)  # type: ignore[attr-defined]
        raise ConfigError(
            f"{argument}={given!r}: it must be a {kind.__name__}, or a dict with {fields}: {error}"
        ) from None


def _uris(step: Step) -> dict[str, str]:
    return {key: artifact.uri for key, (artifact,) in step.outputs.items()}


def _say(line: str) -> None:
    print(f"[tfx-flock] {line}", file=sys.stderr, flush=True)
