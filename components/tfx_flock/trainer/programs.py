"""The processes of a training job, as their supervisor starts them."""

from __future__ import annotations

from dataclasses import dataclass

from tfx_flock.runtime.program import Context, Ending
from tfx_flock.storage.invocation import TrainingPlan


@dataclass(frozen=True)
class Train:
    generation: int

    def run(self, context: Context[TrainingPlan]) -> Ending:
        from tfx_flock.trainer import work

        return work.train(context, self.generation)


class Serve:
    """A parameter server, or a worker that a chief gives functions to."""

    def run(self, context: Context[TrainingPlan]) -> Ending:
        from tfx_flock.trainer import work

        return work.serve(context)


class Evaluate:
    def run(self, context: Context[TrainingPlan]) -> Ending:
        from tfx_flock.trainer import evaluator

        return evaluator.evaluate(context)
