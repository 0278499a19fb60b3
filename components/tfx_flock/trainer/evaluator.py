"""Calls the user's `eval_fn` on each checkpoint."""

from __future__ import annotations

from collections.abc import Mapping

from tfx_flock.errors import ConfigError
from tfx_flock.frameworks.tensorflow import runtime
from tfx_flock.processes import activity
from tfx_flock.runtime import user_code
from tfx_flock.runtime.program import Context, Ending
from tfx_flock.storage import notes
from tfx_flock.storage.invocation import TrainingPlan
from tfx_flock.storage.location import Location
from tfx_flock.storage.polling import Backoff
from tfx_flock.storage.signals import Signal
from tfx_flock.trainer import fn_args, snapshots

_LONGEST_WAIT = 40.0


def evaluate(context: Context[TrainingPlan]) -> Ending:
    run = context.run
    module, _ = user_code.load(context, "run_fn")
    if not callable(getattr(module, "eval_fn", None)):
        problem = f"{module.__name__} has no function eval_fn(fn_args, checkpoint)"
        if context.plan.needs_eval_fn:
            raise ConfigError(f"Replicas(evaluator=True): {problem}. Define it beside run_fn.")
        run.announce("no-eval-fn", f"WARNING: the evaluator pool has nothing to do, as {problem}.")
        run.signal(Signal.EVALUATED)
        return Ending.DONE
    arguments, _ = fn_args.prepare(context, is_chief=False)
    logs, local_logs = Location.of(context.outputs()["model_run"][0].uri) / "evaluator", context.scratch / "events"
    write_scalars = runtime.scalar_writer(local_logs)
    looks = Backoff(run.place, _LONGEST_WAIT)
    while True:
        is_trained = Signal.TRAINED in run.signals()
        pending = snapshots.unevaluated(run)
        for name in pending:
            step, weights = snapshots.fetch(run, name, context.scratch / "checkpoint")
            values = _scalars(module.eval_fn(arguments, str(weights)))
            write_scalars(step, values)
            for file in Location.of(local_logs).files():
                (logs / file.name).write(file.read())
            run.evaluation(name).write(notes.Evaluation(step, values))
            (run.checkpoints / name).delete()
            looks.hurry()
        if is_trained and not pending:
            if not run.evaluated_checkpoints():
                advice = "A custom loop must call training.save_checkpoint."
                run.announce("no-checkpoint", f"WARNING: the evaluator saw no checkpoint. {advice}")
            run.signal(Signal.EVALUATED)
            return Ending.DONE
        with activity.resting():
            looks.sleep()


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
