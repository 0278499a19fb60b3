"""Optuna and Syne Tune as contestants on a table: `python -m benchmarks.table_peers NAME FILE SEEDS` prints JSON.

Each runs its own code with its defaults, but for where its candidates come from. Syne Tune needs an environment apart.
"""

import json
import math
import sys
import types
from pathlib import Path

import numpy as np

from benchmarks.tables import Table, measure, options_of

WORKERS, START_EPOCHS = 4, 0.5
DIVERGED = 1e30


class OptunaHyperband:
    """TPE with HyperbandPruner. Each of TPE's candidates moves to its nearest untried row before they are compared."""

    def __init__(self, simulation):
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._simulation, self._trials, table = simulation, {}, simulation.table
        self._space = {axis["name"]: self._distribution(axis, optuna.distributions) for axis in table.space}
        self._states, sampler = optuna.trial.TrialState, optuna.samplers.TPESampler(seed=simulation.seed)
        compare = sampler._compute_acquisition_func

        def compare_rows(samples, *models):
            assert set(samples) == set(table.names)
            untried = simulation.untried()
            for index in range(len(samples[table.names[0]])):
                row = table.nearest(self._to_table({name: samples[name][index] for name in samples}), untried)
                for name, value in self._from_table(row).items():
                    samples[name][index] = value
            return compare(samples, *models)

        sampler._compute_acquisition_func = compare_rows
        pruner = optuna.pruners.HyperbandPruner(min_resource=1, max_resource=table.y.shape[1])
        self._study = optuna.create_study(study_name=f"seed {simulation.seed}", sampler=sampler, pruner=pruner)

    @staticmethod
    def _distribution(axis, kinds):
        """An ordinal is its place in the list, so that TPE knows the order."""
        if axis.get("values"):
            return kinds.IntDistribution(0, len(axis["values"]) - 1)
        kind = kinds.IntDistribution if axis["type"] == "int" else kinds.FloatDistribution
        return kind(axis["low"], axis["high"], log=axis["log"])

    def _to_table(self, params):
        ordinals = {axis["name"]: options_of(axis) for axis in self._simulation.table.space if axis.get("values")}
        return {name: ordinals[name][int(value)] if name in ordinals else value for name, value in params.items()}

    def _from_table(self, row):
        ordinals = {axis["name"]: options_of(axis) for axis in self._simulation.table.space if axis.get("values")}
        values = self._simulation.table.values(row)
        return {name: ordinals[name].index(value) if name in ordinals else value for name, value in values.items()}

    def start(self, worker):
        if not len(untried := self._simulation.untried()):
            return None
        trial = self._trials[worker] = self._study.ask(self._space)
        row = self._simulation.table.nearest(self._to_table(trial.params), untried)
        self._study._storage._get_trial(trial._trial_id).params.update(self._from_table(row))  # If it was random.
        return row

    def goes_on(self, run, value):
        self._trials[run.worker].report(run.best, run.epoch)
        return not self._trials[run.worker].should_prune()

    def end(self, run, is_completed):
        if is_completed:
            self._study.tell(self._trials[run.worker], run.best)
        else:
            self._study.tell(self._trials[run.worker], state=self._states.PRUNED)


class SyneAsha:
    """ASHA, whose random points are random rows."""

    SCHEDULER = "ASHA"

    def __init__(self, simulation):
        from syne_tune import config_space
        from syne_tune.optimizer import baselines

        self._simulation, self._trials, table = simulation, {}, simulation.table
        # Each axis is given on its own scale, so that a model sees the order of ordinals.
        space = {name: config_space.uniform(0, 1) for name in table.names}
        options = {"time_attr": "epoch", "max_t": table.y.shape[1], "random_seed": simulation.seed}
        self._scheduler = getattr(baselines, self.SCHEDULER)(space, "loss", **options)

    def _config(self, row):
        table = self._simulation.table
        return dict(zip(table.names, np.clip(table.places[row], 0, 1).tolist(), strict=True))

    def _choose(self, untried):
        return untried[0]

    def start(self, worker):
        if not len(untried := self._simulation.untried()):
            return None
        row = self._choose(untried)
        self._trials[worker] = types.SimpleNamespace(trial_id=len(self._simulation.runs), config=self._config(row))
        self._scheduler.on_trial_add(self._trials[worker])
        return row

    def goes_on(self, run, value):
        result = {"epoch": run.epoch, "loss": min(run.best, DIVERGED)}
        return self._scheduler.on_trial_result(self._trials[run.worker], result) == "CONTINUE"

    def end(self, run, is_completed):
        self._scheduler.on_trial_remove(self._trials[run.worker])


class SyneCqr(SyneAsha):
    """ASHA with conformalized quantile regression, whose 2,000 candidates are untried rows."""

    SCHEDULER = "ASHACQR"

    def _choose(self, untried):
        from syne_tune.optimizer.schedulers.searchers.conformal.surrogate.surrogate_model import SurrogateModel

        def offer_rows(model, n_candidates):
            model.config_candidates = [self._config(row) for row in untried[:n_candidates]]
            model.df_candidates = model._configs_to_df(model.config_candidates)

        SurrogateModel._update_candidates = offer_rows
        config, table = self._scheduler.suggest().config, self._simulation.table
        distances = np.square(table.places[untried] - [config[name] for name in table.names]).sum(axis=1)
        return untried[np.argmin(distances) if math.isclose(distances.min(), 0, abs_tol=1e-9) else 0]


PEERS = {"optuna": OptunaHyperband, "syne_asha": SyneAsha, "syne_cqr": SyneCqr}

if __name__ == "__main__":
    peer, file, seeds = sys.argv[1:]
    print(json.dumps(measure(Table(Path(file)), PEERS[peer], WORKERS, int(seeds), START_EPOCHS)))
