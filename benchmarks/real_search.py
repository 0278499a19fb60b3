"""Worker-seconds to a good model on `digits_task`. docs/performance.md has the method."""

import contextlib
import math
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import contestants, digits_task
from tfx_flock import JobError, Local, Search

BUDGET_TRIALS, SEEDS = 24, range(1, 6)
ONE_THREAD = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1", "OMP_NUM_THREADS": "1"}


def peer(run, budget=math.inf, **config):
    """Each trial's score, with the seconds since the search's process was started."""
    step, began = contestants.fresh(), time.time()
    config |= {"notes": str(step.notes), "deadline": began + budget}
    contestants.run_all(run, [(config,)], ONE_THREAD)
    return [(noted["score"], noted["time"] - began) for noted in step.noted("result")]


def ours(target, budget, **config):
    step, began = contestants.fresh(), time.time()
    step.backend, search = (
        Local(env=ONE_THREAD),
        Search(sampler="auto", pruner="asha", target_score=target, timeout=budget),
    )
    with contextlib.suppress(JobError):  # No trial completed.
        step.tune(parallel=1, search=search, properties={"module_file": digits_task.__file__}, **config)
    return [(trial.score, trial.attempts[-1].ended - began) for trial in step.ledger().ranked()]


def real_search():
    """Two searches run at a time, on a core each."""
    with tempfile.TemporaryDirectory() as records, ThreadPoolExecutor(2) as pool:
        digits_task.write_records(records)
        work = {"records": records, "kind": "random", "trials": BUDGET_TRIALS, "target": -1}
        randoms = list(pool.map(lambda seed: peer(digits_task.stock_search, **work, seed=seed), (101, 102)))
        scores = np.nan_to_num([score for found in randoms for score, _ in found], nan=math.inf)
        target = float(np.median(np.random.default_rng(0).choice(scores, (2000, BUDGET_TRIALS)).min(axis=1)))
        budget = statistics.fmean(found[-1][1] for found in randoms)
        work = {"records": records, "target": target, "budget": budget}
        runs = {
            "ours": lambda seed: ours(**work, seed=seed),
            "hyperband": lambda seed: peer(digits_task.stock_search, **work, kind="hyperband", seed=seed),
            "optuna": lambda seed: peer(digits_task.optuna_search, **work, seed=seed),
        }
        jobs = [{name: pool.submit(run, seed) for name, run in runs.items()} for seed in SEEDS]

        def seconds(found):
            return min((at for score, at in found if score is not None and score <= target), default=math.inf)

        return [{"random": budget, **{name: seconds(job.result()) for name, job in each.items()}} for each in jobs]
