"""Searches real Keras tasks, and retrains what each contestant publishes. docs/search-quality.md has the method."""

import argparse
import functools
import json
import math
import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3", PYTHONPATH=str(Path(__file__).parent.parent))

import numpy as np

from benchmarks import contestants, digits_task, real_peers, taxi_task
from tests.support import warm
from tfx_flock import Local, Search

TASKS = {"digits": digits_task, "taxi": taxi_task}
TRIALS, RANDOM_SEARCHES, SHARE, RETRAININGS, RESAMPLES = 15, 4, 1 / 3, 2, 2000
ONE_THREAD = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1", "OMP_NUM_THREADS": "1"}


def noted(run, **config):
    step = contestants.fresh()
    contestants.run_all(run, [(config | {"notes": str(step.notes)},)], ONE_THREAD)
    return step.noted("result")


def ranked_points(results):
    """Each point once, as JSON, from the one with the best epoch."""
    ranked = sorted(results, key=lambda result: np.nan_to_num(result["score"], nan=math.inf))
    return list(dict.fromkeys(json.dumps(result["point"]) for result in ranked))


def peer(run, **config):
    return ranked_points(noted(run, **config))[0]


def ours(task, seconds, **config):
    step, search = contestants.fresh(), Search(sampler="auto", pruner="auto", timeout=seconds)
    step.backend = Local(env=ONE_THREAD)
    step.tune(parallel=1, search=search, properties={"module_file": task.__file__}, **config)
    return json.dumps(step.best())


def random_search(seed, work):
    began = time.monotonic()
    results = noted(real_peers.stock_search, **work, kind="random", seed=seed, options={"max_trials": TRIALS})
    return results, time.monotonic() - began


def winners_of_random_search(pool, work):
    """What searches drawn from the trials of several real ones would publish, and the mean time of one."""
    searches = pool.map(functools.partial(random_search, work=work), range(101, 101 + RANDOM_SEARCHES))
    found, seconds = zip(*searches, strict=True)
    points = ranked_points([result for results in found for result in results])
    # Ten evenly spaced quantiles of the place that the best of so many draws has.
    chances = (np.arange(10) + 0.5) / 10
    places = len(points) * (1 - (1 - chances) ** (1 / TRIALS))
    return [points[int(place)] for place in places], statistics.fmean(seconds)


def compare(task, seeds):
    """Each contestant's retrained losses. Two searches run at a time, on a core each."""
    with tempfile.TemporaryDirectory() as records, ThreadPoolExecutor(2) as pool:
        task.write_records(records)
        work = {"task": task.__name__, "records": records}
        winners, seconds = winners_of_random_search(pool, work)
        runs = {
            "ours": functools.partial(ours, task, records=records),
            "Hyperband": functools.partial(peer, real_peers.stock_search, **work, kind="hyperband"),
            "Optuna": functools.partial(peer, real_peers.optuna_search, **work),
        }
        jobs = [{name: pool.submit(run, seconds=SHARE * seconds, seed=n) for name, run in runs.items()} for n in seeds]
        published = {"RandomSearch": winners} | {name: [each[name].result() for each in jobs] for name in runs}

        def retrained(point):
            results = noted(real_peers.retrain, **work, point=json.loads(point), runs=RETRAININGS)
            return statistics.fmean(result["score"] for result in results)

        distinct = list({point for points in published.values() for point in points})
        losses = dict(zip(distinct, pool.map(retrained, distinct), strict=True))
    return {name: [losses[point] for point in points] for name, points in published.items()}, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    subprocess.Popen = warm.Popen
    for title in options.tasks:
        losses, seconds = compare(TASKS[title], range(1, options.seeds + 1))
        print(f"{title}: RandomSearch takes {seconds:.0f} s. {losses}", flush=True)
        for name, found in losses.items():
            medians = np.median(np.random.default_rng(0).choice(found, (RESAMPLES, len(found))), axis=1)
            low, high = np.percentile(medians, [5, 95])
            print(f"| {title} | {name} | {np.median(found):.4f} ({low:.4f} to {high:.4f}) |", flush=True)


if __name__ == "__main__":
    main()
