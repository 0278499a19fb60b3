"""What a training replica's process does: call `run_fn`, or serve a chief that does."""

from __future__ import annotations

import gc
import os
import threading
import time
from collections.abc import Callable

import tensorflow as tf

from tfx_flock import cluster
from tfx_flock.compat import exit_handlers, multiworker
from tfx_flock.compat.multiworker.joining import Membership
from tfx_flock.errors import JobError
from tfx_flock.processes.children import environment
from tfx_flock.recovery import fits
from tfx_flock.runtime import user_code
from tfx_flock.runtime.program import Context, Ending
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Epoch
from tfx_flock.storage.run import Run
from tfx_flock.storage.signals import Done, Signal
from tfx_flock.trainer import checkpoints, evaluator, fn_args
from tfx_flock.trainer.log_mirror import mirrored
from tfx_flock.training import loops

_TENSORBOARD_VARIABLE = "AIP_TENSORBOARD_LOG_DIR"


def train(context: Context[TrainingPlan], generation: int) -> Ending:
    replicas = context.plan.settings
    if context.has_peers:
        multiworker.install()
    membership = Membership() if context.has_peers and not replicas.parameter_servers else None
    _call_run_fn(context, exit_handlers.run)
    if context.name == "chief" and membership and not membership.has_trained_together:
        context.run.announce(
            "separate-models",
            f"WARNING: run_fn ran no step under a multi-worker strategy, so it trained {replicas.workers} SEPARATE "
            "MODELS, and only the chief's is kept. Build it inside `with tfx_flock.training.strategy().scope():`.",
        )
    context.run.signal(Done(generation, context.name))
    if membership:
        membership.join()
    # TensorFlow takes a peer's exit for a failure, so all stay until the supervisors stop them.
    threading.Event().wait()
    return Ending.DONE


def train_in_process(context: Context[TrainingPlan]) -> None:
    _call_run_fn(context, lambda: None)
    if context.plan.settings.evaluator:
        context.run.signal(Signal.TRAINED)
        evaluator.evaluate(context)
    context.run.checkpoints.clear()


def serve(context: Context[TrainingPlan]) -> Ending:
    user_code.load(context, "run_fn")  # It may register ops.
    view = cluster.current()
    spec = tf.train.ClusterSpec({role: list(hosts) for role, hosts in view.addresses.items()})
    tf.distribute.Server(spec, job_name=view.role, task_index=view.index, protocol=view.rpc_layer or "grpc").join()
    return Ending.DONE


def _call_run_fn(context: Context[TrainingPlan], afterwards: Callable[[], None]) -> None:
    is_chief = context.name == "chief"
    arguments, progress = fn_args.prepare(context, is_chief), _Progress(context.run)
    store = checkpoints.Checkpoints(context, arguments.model_run_dir, progress.update if is_chief else lambda _: None)
    # What user code writes to Vertex's directory then joins the one set of logs, which is copied there.
    vertex_logs = os.environ.get(_TENSORBOARD_VARIABLE)
    with (
        environment({_TENSORBOARD_VARIABLE: arguments.model_run_dir} if vertex_logs else {}),
        mirrored(arguments.model_run_dir, vertex_logs if is_chief else None),
        loops.kept_by(store),
        fits.intercepted(store.fit),
    ):
        user_code.function(context, "run_fn")(arguments)
        gc.collect()  # Summary writers flush when they are collected.
        afterwards()
    if is_chief:
        progress.flush()
        if not Location.of(arguments.serving_model_dir).names() and not os.path.isfile(arguments.serving_model_dir):
            raise JobError("run_fn returned without a model. It must save one to fn_args.serving_model_dir.")


class _Progress:
    """Tells the executor of the latest epoch, seldom enough for a bucket's one write a second to an object."""

    def __init__(self, run: Run) -> None:
        self._run, self._written_at = run, 0.0
        self._unwritten: Epoch | None = None

    def update(self, epoch: Epoch) -> None:
        self._unwritten = epoch
        if time.monotonic() - self._written_at >= 2:
            self.flush()

    def flush(self) -> None:
        if self._unwritten:
            self._run.latest_epoch.write(self._unwritten)
            self._unwritten, self._written_at = None, time.monotonic()
