"""What a worker keeps from one trial to the next."""

from __future__ import annotations

from dataclasses import dataclass, field

import keras_tuner

from tfx_flock.recovery.uploads import Uploads
from tfx_flock.runtime.program import Context
from tfx_flock.settings.work import Search
from tfx_flock.storage.invocation import SearchPlan
from tfx_flock.tuner.declarations import KnownSpace
from tfx_flock.tuner.gang_client import GangClient
from tfx_flock.tuner.stages import EarlierTrials
from tfx_flock.tuner.trial_files import TrialFiles
from tfx_flock.tuner.user_tuner import UserTuner


@dataclass
class WorkerState:
    """One worker's settings, its connection, and what it has learnt of the search."""

    context: Context[SearchPlan]
    search: Search
    user: UserTuner
    client: GangClient
    name: str
    earlier: EarlierTrials = field(default_factory=EarlierTrials)
    max_trials: int | None = None
    """If the user's tuner has lowered it."""

    def __post_init__(self) -> None:
        tuner, context = self.user.tuner, self.context
        self.objective: keras_tuner.Objective = tuner.oracle.objective
        self.keeps_files = self.user.needs_files
        self.space = KnownSpace(len(tuner.oracle.hyperparameters.space))
        self.files = TrialFiles(tuner.get_trial_dir, context.run.state.trial_files, context.scratch)
        output = context.outputs()["best_hyperparameters"][0].uri
        self.uploads = Uploads(context.is_beside_state, self.search.checkpoint_interval, output)
