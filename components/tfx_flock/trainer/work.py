"""What a training replica's process does: call `run_fn`, or serve a chief that does."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import threading

from tfx_flock import cluster
from tfx_flock.compat import exit_handlers, table
from tfx_flock.errors import JobError
from tfx_flock.frameworks.group import Group
from tfx_flock.frameworks.jax import folders as jax_folders
from tfx_flock.frameworks.keras import fits, grouping, random_state
from tfx_flock.frameworks.placement import Placement
from tfx_flock.frameworks.tensorflow import data_parallel, runtime
from tfx_flock.frameworks.tensorflow.data_parallel import joining, throughput
from tfx_flock.processes.children import environment
from tfx_flock.recovery import gathering
from tfx_flock.recovery.collective import Collective
from tfx_flock.recovery.fingerprint import Fingerprint
from tfx_flock.recovery.notice import NOTICE
from tfx_flock.recovery.results import Results
from tfx_flock.runtime import user_code
from tfx_flock.runtime.peers import Peers
from tfx_flock.runtime.program import Context, Ending, Milestone
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.storage.location import Location
from tfx_flock.storage.notes import Note
from tfx_flock.storage.signals import Done, Signal
from tfx_flock.trainer import checkpoints, evaluator, fn_args
from tfx_flock.trainer.mirror import Mirror
from tfx_flock.trainer.progress import Progress
from tfx_flock.trainer.session import TrainerSession
from tfx_flock.trainer.stopwatch import Stopwatch

_TENSORBOARD_VARIABLE = "AIP_TENSORBOARD_LOG_DIR"
_NOTE_SECONDS = 2.0


def train(context: Context[TrainingPlan], generation: int, placement: Placement | None) -> Ending:
    patches, ran_together = context.patches, threading.Event()
    has_cluster = context.has_peers and not (placement and placement.shares_workers)
    if has_cluster:
        data_parallel.install(patches)
    group = _join_group(context, placement) if placement else None

    def needs_tensorflows_cluster() -> bool:
        return not (group and group.has_joined)

    hooks = (needs_tensorflows_cluster, NOTICE.listen_again, ran_together.set)
    joins = has_cluster and group is not None and patches.install(table.LATE_STRATEGY, *hooks)
    patches.install(table.SIGTERM)
    patches.install(table.CHECKPOINTS)
    patches.install(table.SAME_DRAWS)
    # Every worker, and every restart, then draws the same weights and splits the data the same way.
    random_state.seed_unseeded(f"{context.plan.lineage} chief")
    _call_run_fn(context, generation, group)
    is_known = joins or not has_cluster
    if group and context.name == "chief" and is_known and not (ran_together.is_set() or group.has_joined):
        group.warn(_separate_models(group.placement.size))
    context.run.signal(Done(generation, context.name))
    context.reach(Milestone.CLOSING)
    if NOTICE.is_given:
        NOTICE.exit()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The user's handler has nothing left to do.
    if joins and needs_tensorflows_cluster():
        joining.join()
    # TensorFlow takes a peer's exit for a failure, so all stay until the supervisors stop them.
    threading.Event().wait()
    return Ending.DONE


def train_in_process(context: Context[TrainingPlan]) -> None:
    _call_run_fn(context, 0, None)
    if context.plan.settings.evaluator:
        context.run.signal(Signal.TRAINED)
        evaluator.evaluate(context)


def serve(context: Context[TrainingPlan]) -> Ending:
    user_code.load(context, "run_fn")  # It may register ops.
    runtime.serve(cluster.current())
    return Ending.DONE


def _join_group(context: Context[TrainingPlan], placement: Placement) -> Group:
    def exchange(own: Fingerprint) -> Fingerprint | None:
        """Between the first two ranks. Whichever comes later finds the other's."""
        if placement.rank > 1:
            return None
        run = context.run.within(_NOTE_SECONDS)
        with contextlib.suppress(OSError):
            Note(run.first_step(placement.restarts, placement.rank), Fingerprint).write(own)
            return Note(run.first_step(placement.restarts, 1 - placement.rank), Fingerprint).read()
        return None

    group = Group(placement, context.run.say, exchange)
    group.watch(context.patches)
    return group


def _separate_models(count: int) -> str:
    fix = "Only TensorFlow, PyTorch and JAX can join the workers. With another library, use one worker."
    if runtime.has_started():
        fix = "With TensorFlow, build it inside `with tfx_flock.training.strategy().scope():`."
    return f"run_fn never joined its peers, so it trained {count} SEPARATE MODELS, and only the chief's is kept. {fix}"


def _call_run_fn(context: Context[TrainingPlan], generation: int, group: Group | None) -> None:
    is_chief = context.name == "chief"
    arguments, staged = fn_args.prepare(context, is_chief, generation)
    model_folder = os.path.dirname(arguments.serving_model_dir)
    progress = Progress(context.run if is_chief else None, context.plan.keeps_curves)
    store = checkpoints.Checkpoints(context, generation, progress.on_epoch)
    workers = Peers(group.placement, context.invocation.token, context.run.say) if group else Collective()
    session = TrainerSession(context, workers, store, progress)
    stopwatch = Stopwatch(context.run.within(_NOTE_SECONDS).trained(generation) if is_chief else None)

    def fit(call: fits.Fit) -> fits.History:
        can_be_saved = grouping.check(call.model, group) if group and workers.size > 1 else True
        with stopwatch.in_fit():
            return store.fit(call, can_be_saved)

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
        session.running(),
    ):
        fits.intercept(context.patches, fit)
        context.patches.install(table.ENDLESS_DATA)
        context.patches.install(table.WEIGHTS, store.weights)
        run_fn = user_code.function(context, "run_fn")
        # In the step's own process, a mock or a debugger may change what the code does from one try to the next.
        if not context.is_in_process:
            results = Results(progress.reported, Location.of(model_folder) if is_chief else None)
            store.keep_for(run_fn.code, copy_own_files, results)
            NOTICE.exit_hooks += [store.uploads.finish, copy_own_files]
        stopwatch.begin()
        with session.checking_loops():
            run_fn.call(arguments)
        NOTICE.exit_if_unfinished()
        if group and group.has_joined and workers.size > 1:
            jax_folders.refuse_unshared(workers, model_folder)
            gathering.gather_files(workers, model_folder, "the end of run_fn")
        gc.collect()  # Summary writers flush when they are collected.
        store.close()
        stopwatch.write()
        throughput.METER.report()
        if not context.is_in_process:
            exit_handlers.run()
    NOTICE.exit_if_interrupted()
    if is_chief:
        progress.finish(store.weights)
        if not any(Location.of(arguments.serving_model_dir).files()) and not os.path.isfile(
            arguments.serving_model_dir
        ):
            raise JobError("run_fn returned without a model. It must save one to fn_args.serving_model_dir.")
        for mirror in staged.values():
            mirror.copy()
