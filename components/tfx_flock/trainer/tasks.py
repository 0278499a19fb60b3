"""What a training replica's process does: train, serve, or evaluate."""

from __future__ import annotations

import gc
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tfx.dsl.io import fileio

from tfx_flock import cluster
from tfx_flock.compat import exit_handlers, filesystems, multiworker, trainer_args
from tfx_flock.compat.multiworker.joining import Membership
from tfx_flock.errors import ConfigError, JobError
from tfx_flock.processes.children import environment
from tfx_flock.settings.work import Replicas
from tfx_flock.steps import user_code
from tfx_flock.steps.task import Ending, Task
from tfx_flock.storage import Location
from tfx_flock.trainer.log_mirror import mirrored
from tfx_flock.training import checkpoints, fits

_TENSORBOARD_VARIABLE = "AIP_TENSORBOARD_LOG_DIR"


def train(task: Task) -> Ending:
    replicas = Replicas.from_json(task.invocation.plan["replicas"])
    if task.has_peers:
        multiworker.install()
    membership = Membership() if task.has_peers and not replicas.parameter_servers else None
    _call_run_fn(task, replicas, exit_handlers.run)
    if task.name == "chief" and membership and not membership.has_trained_together:
        task.run.notice(
            "separate-models",
            f"WARNING: run_fn ran no step under a multi-worker strategy, so it trained {replicas.workers} SEPARATE "
            "MODELS, and only the chief's is kept. Build it inside `with tfx_flock.training.strategy().scope():`.",
        )
    task.run.signal(f"done.{task.details['generation']}.{task.name}")
    if membership:
        membership.join()
    # TensorFlow takes a peer's exit for a failure, so all stay until the supervisors stop them.
    threading.Event().wait()
    return Ending.DONE


def train_in_process(task: Task) -> None:
    replicas = Replicas.from_json(task.invocation.plan["replicas"])
    _call_run_fn(task, replicas, lambda: None)
    if replicas.evaluator:
        task.run.signal("trained")
        evaluate(task)
    (task.run.place / "checkpoints").clear()


def _call_run_fn(task: Task, replicas: Replicas, afterwards: Callable[[], None]) -> None:
    is_chief = task.name == "chief"
    fn_args = _fn_args(task, is_chief)
    store = checkpoints.Store(
        task.run.place,
        Path(task.scratch),
        is_chief=is_chief,
        every=replicas.checkpoint_every,
        has_evaluator=replicas.evaluator,
        is_private=lambda folder: _is_private(task, folder, fn_args.model_run_dir),
    )
    progress = _Progress(task)
    if is_chief:
        store.on_epoch = progress.update
    # What user code writes to Vertex's directory then joins the one set of logs, which is copied there.
    vertex_logs = os.environ.get(_TENSORBOARD_VARIABLE)
    with (
        environment({_TENSORBOARD_VARIABLE: fn_args.model_run_dir} if vertex_logs else {}),
        mirrored(fn_args.model_run_dir, vertex_logs if is_chief else None),
        store.active(),
        fits.intercepted(store.fit),
    ):
        user_code.function(task, "run_fn")(fn_args)
        gc.collect()  # Summary writers flush when they are collected.
        afterwards()
    if is_chief:
        progress.flush()
        if not Location.of(fn_args.serving_model_dir).names() and not os.path.isfile(fn_args.serving_model_dir):
            raise JobError("run_fn returned without a model. It must save one to fn_args.serving_model_dir.")


def serve(task: Task) -> Ending:
    user_code.load(task, "run_fn")  # It may register ops.
    view = cluster.current()
    spec = tf.train.ClusterSpec({role: list(hosts) for role, hosts in view.addresses.items()})
    tf.distribute.Server(spec, job_name=view.role, task_index=view.index, protocol=view.rpc_layer or "grpc").join()
    return Ending.DONE


def evaluate(task: Task) -> Ending:
    run = task.run
    module, _ = user_code.load(task, "run_fn")
    if not callable(getattr(module, "eval_fn", None)):
        problem = f"{module.__name__} has no function eval_fn(fn_args, checkpoint)"
        if task.invocation.plan["needs_eval_fn"]:
            raise ConfigError(f"Replicas(evaluator=True): {problem}. Define it beside run_fn.")
        run.notice("no-eval-fn", f"WARNING: the evaluator pool has nothing to do, as {problem}.")
        run.signal("evaluated")
        return Ending.DONE
    fn_args = _fn_args(task, is_chief=False)
    logs = Location.of(task.artifacts()[1]["model_run"][0].uri) / "evaluator"
    local_logs = os.path.join(task.scratch, "events")
    writer = tf.summary.create_file_writer(local_logs)
    while True:
        is_trained = "trained" in run.signals()
        pending = checkpoints.unevaluated(run.place)
        for name in pending:
            step, weights = checkpoints.fetch(run.place, name, Path(task.scratch, "checkpoint"))
            values = _scalars(module.eval_fn(fn_args, str(weights)))
            with writer.as_default(step):
                for key, value in values.items():
                    tf.summary.scalar(key, value)
            writer.flush()
            for file in Location.of(local_logs).files():
                (logs / file.name).write(file.read())
            run.note(f"evaluations/{name}", {"step": step, "metrics": values})
        if is_trained and not pending:
            if not (run.place / "evaluations").names():
                run.notice(
                    "no-checkpoint",
                    "WARNING: the evaluator saw no checkpoint. A custom loop must call training.save_checkpoint.",
                )
            run.signal("evaluated")
            return Ending.DONE
        time.sleep(2 * run.place.poll_seconds)


def _scalars(result: object) -> dict[str, float]:
    try:
        if isinstance(result, Mapping):
            return {str(name): float(value) for name, value in result.items()}
    except (TypeError, ValueError):
        pass
    raise ConfigError(
        f"eval_fn returned {repr(result)[:200]}. It must return a dict of numbers, "
        "as model.evaluate(..., return_dict=True) does."
    )


def _fn_args(task: Task, is_chief: bool) -> Any:
    """Every worker must save, or the chief's save blocks. All but the chief save into scratch folders."""
    filesystems.load()
    inputs, outputs = task.artifacts()
    if is_chief:
        # An earlier generation may have died while saving.
        Location.of(outputs["model"][0].uri).clear(keep=task.invocation.plan.get("found_in_model", ()))
    else:
        for key in ("model", "model_run"):
            outputs[key][0].uri = os.path.join(task.scratch, key)
    for key in ("model", "model_run"):
        if Location.of(outputs[key][0].uri).is_local:
            fileio.makedirs(outputs[key][0].uri)
    return trainer_args.fn_args(inputs, outputs, task.invocation.properties)


def _is_private(task: Task, folder: str, model_run: str) -> bool:
    is_scratch = task.has_peers and folder.startswith(model_run)
    return is_scratch or (task.invocation.is_remote and Location.of(folder).is_local)


class _Progress:
    """Tells the executor of the latest epoch, seldom enough for a bucket's one write a second to an object."""

    def __init__(self, task: Task) -> None:
        self._run, self._written_at = task.run, 0.0
        self._unwritten: fits.Epoch | None = None

    def update(self, epoch: fits.Epoch) -> None:
        self._unwritten = epoch
        if time.monotonic() - self._written_at >= 2:
            self.flush()

    def flush(self) -> None:
        if self._unwritten:
            self._run.note("progress", vars(self._unwritten))
            self._unwritten, self._written_at = None, time.monotonic()
