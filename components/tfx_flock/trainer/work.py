"""What a training replica's process does: call `run_fn`, or serve a chief that does."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import threading
import time

from tfx_flock import cluster
from tfx_flock.compat import exit_handlers, table
from tfx_flock.errors import JobError
from tfx_flock.frameworks.keras import fits, random_state
from tfx_flock.frameworks.tensorflow import data_parallel, runtime
from tfx_flock.frameworks.tensorflow.data_parallel import joining, throughput
from tfx_flock.processes.children import environment
from tfx_flock.recovery.notice import NOTICE
from tfx_flock.runtime import user_code
from tfx_flock.runtime.program import Context, Ending, Milestone
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.storage.location import OUTAGE_SECONDS, Location
from tfx_flock.storage.notes import Epoch
from tfx_flock.storage.run import Run
from tfx_flock.storage.signals import Done, Signal
from tfx_flock.trainer import checkpoints, evaluator, fn_args
from tfx_flock.trainer.mirror import Mirror
from tfx_flock.trainer.stopwatch import Stopwatch
from tfx_flock.training import loops

_TENSORBOARD_VARIABLE = "AIP_TENSORBOARD_LOG_DIR"
_NOTE_SECONDS = 2.0


def train(context: Context[TrainingPlan], generation: int) -> Ending:
    replicas = context.plan.settings
    patches, ran_together = context.patches, threading.Event()
    if context.has_peers:
        data_parallel.install(patches)
    is_collective = context.has_peers and not replicas.parameter_servers
    joins = is_collective and patches.install(table.LATE_STRATEGY, NOTICE.listen_again, ran_together.set)
    patches.install(table.SIGTERM)
    patches.install(table.CHECKPOINTS)
    patches.install(table.SAME_DRAWS)
    # Every worker, and every restart, then draws the same weights and splits the data the same way.
    random_state.seed_unseeded(f"{context.plan.lineage} chief")
    _call_run_fn(context, generation)
    if context.name == "chief" and joins and not ran_together.is_set():
        context.run.announce(
            "separate-models",
            f"WARNING: run_fn ran no step under a multi-worker strategy, so it trained {replicas.workers} SEPARATE "
            "MODELS, and only the chief's is kept. Build it inside `with tfx_flock.training.strategy().scope():`.",
        )
    context.run.signal(Done(generation, context.name))
    context.reach(Milestone.CLOSING)
    if NOTICE.is_given:
        NOTICE.exit()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The user's handler has nothing left to do.
    if joins:
        joining.join()
    # TensorFlow takes a peer's exit for a failure, so all stay until the supervisors stop them.
    threading.Event().wait()
    return Ending.DONE


def train_in_process(context: Context[TrainingPlan]) -> None:
    _call_run_fn(context, 0)
    if context.plan.settings.evaluator:
        context.run.signal(Signal.TRAINED)
        evaluator.evaluate(context)


def serve(context: Context[TrainingPlan]) -> Ending:
    user_code.load(context, "run_fn")  # It may register ops.
    runtime.serve(cluster.current())
    return Ending.DONE


def _call_run_fn(context: Context[TrainingPlan], generation: int) -> None:
    is_chief = context.name == "chief"
    (arguments, staged), progress = fn_args.prepare(context, is_chief, generation), _Progress(context.run)
    store = checkpoints.Checkpoints(context, generation, progress.update if is_chief else lambda _: None)
    stopwatch = Stopwatch(context.run.within(_NOTE_SECONDS).trained(generation) if is_chief else None)

    def fit(call: fits.Fit) -> fits.History:
        with stopwatch.in_fit():
            return store.fit(call)

    def copy_own_files() -> None:
        if "model_run" in staged:
            staged["model_run"].copy()
        stopwatch.write_now_and_then()

    # What user code writes to Vertex's directory then joins the one set of logs, which is copied there.
    vertex_logs = os.environ.get(_TENSORBOARD_VARIABLE)
    with (
        environment({_TENSORBOARD_VARIABLE: arguments.model_run_dir} if vertex_logs else {}),
        Mirror(arguments.model_run_dir, vertex_logs).running()
        if vertex_logs and is_chief
        else contextlib.nullcontext(),
        staged["model_run"].running() if "model_run" in staged else contextlib.nullcontext(),
        loops.kept_by(store),
    ):
        fits.intercept(context.patches, fit)
        run_fn = user_code.function(context, "run_fn")
        # In the step's own process, a mock or a debugger may change what the code does from one try to the next.
        if not context.is_in_process:
            store.keep_for(run_fn.code, copy_own_files)
            NOTICE.exit_hooks += [store.uploads.finish, copy_own_files]
        stopwatch.begin()
        run_fn.call(arguments)
        NOTICE.exit_if_interrupted()
        gc.collect()  # Summary writers flush when they are collected.
        store.close()
        stopwatch.write()
        throughput.METER.report()
        if not context.is_in_process:
            exit_handlers.run()
    NOTICE.exit_if_interrupted()
    if is_chief:
        progress.flush(OUTAGE_SECONDS)
        if not any(Location.of(arguments.serving_model_dir).files()) and not os.path.isfile(
            arguments.serving_model_dir
        ):
            raise JobError("run_fn returned without a model. It must save one to fn_args.serving_model_dir.")
        for mirror in staged.values():
            mirror.copy()


class _Progress:
    """Tells the executor of the latest epoch, seldom enough for a bucket's one write a second to an object."""

    def __init__(self, run: Run) -> None:
        self._run, self._next_write = run, 0.0
        self._unwritten: Epoch | None = None

    def update(self, epoch: Epoch) -> None:
        self._unwritten = epoch
        if (began := time.monotonic()) >= self._next_write:
            with contextlib.suppress(OSError):
                self.flush(0)
            # A store that hangs gets little of training's time.
            self._next_write = began + max(2, 20 * (time.monotonic() - began))

    def flush(self, patience: float) -> None:
        """The last one becomes the model's metrics."""
        if self._unwritten:
            self._run.within(patience).latest_epoch.write(self._unwritten)
            self._unwritten = None
