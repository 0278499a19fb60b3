"""Measures searches on tables of learning curves: `python -m benchmarks.search_quality FOLDER`.

docs/search-quality.md has the method, the tables' format and sources, and the results.
"""

import argparse
import math
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import numpy as np

from benchmarks.replay import Replay, Table, cost_to_reach
from tfx_flock import Search
from tfx_flock.compat import hyperparameters

SEARCHES = {
    "auto": Search(sampler="auto", pruner="asha"),
    "tpe": Search(sampler="tpe", pruner="asha"),
    "random": Search(pruner="asha"),
}
CUT_OFF = 0.25
"""Of the budget. A search that needs more counts as no faster than random search."""
RESAMPLES = 2000
CONFIRM = 4


def costs(file, method, workers, seeds, start_epochs):
    """As shares of the budget."""
    table = Table(file)
    target, budget = table.target(), table.budget(start_epochs)
    with hyperparameters.mended():
        return [
            cost_to_reach(table, target, SEARCHES[method], workers, seed, CUT_OFF * budget, start_epochs) / budget
            for seed in range(seeds)
        ]


def speed_up(shares):
    """`shares` has tasks and seeds as its last two axes."""
    medians = np.median(shares, axis=-1)
    return np.exp(np.log(np.where(medians <= CUT_OFF, 1 / np.minimum(medians, 1), 1)).mean(axis=-1))


def resampled(shares, seed):
    picks = np.random.default_rng(seed).integers(shares.shape[1], size=(RESAMPLES, *shares.shape))
    return speed_up(np.take_along_axis(shares[None], picks, axis=2))


def with_interval(value, samples, form="{:.1f}x"):
    low, high = np.percentile(samples, [5, 95])
    return f"{form.format(value)} ({form.format(low)} to {form.format(high)})"


def speed(files, pool, options):
    families = sorted({file.stem.partition("_")[0] for file in files})
    groups = {"all": slice(None), "tuning half": slice(0, None, 2), "other half": slice(1, None, 2)}
    by_family = {name: [file.stem.startswith(f"{name}_") for file in files] for name in families}
    print(f"| Workers | Tasks | auto / tpe | {' | '.join(SEARCHES)} |\n{'|---' * (len(SEARCHES) + 3)}|")
    for workers in options.workers:
        jobs = {
            method: [pool.submit(costs, file, method, workers, options.seeds, options.start_epochs) for file in files]
            for method in list(SEARCHES)[: None if workers == 4 else 2]
        }
        shares = {method: np.array([job.result() for job in each]) for method, each in jobs.items()}
        for name, rows in (groups | (by_family if workers == 4 else {})).items():
            if not len(shares["auto"][rows]):
                continue
            found = {m: (speed_up(each[rows]), resampled(each[rows], n)) for n, (m, each) in enumerate(shares.items())}
            ratio = with_interval(*(a / b for a, b in zip(found["auto"], found["tpe"], strict=True)), "{:.2f}x")
            cells = " | ".join(with_interval(*each) for each in found.values())
            print(f"| {workers} | {name} | {ratio} | {cells} |", flush=True)


def regrets(file, seeds):
    """For each seed: without `confirm`, and with it. In units of the noise, which is the spread of the best tenth."""
    table = Table(file)
    noise = float(np.quantile(table.best, 0.1) - table.best.min())
    timeout = table.budget() / 4

    def regret(confirm, seed):
        search = Search(sampler="auto", pruner="asha", timeout=timeout, confirm=confirm)
        replay = Replay(table, search, 4, seed, noise=noise).run(timeout)
        replay.time_out()
        return (table.best[replay.rows[replay.ledger.best.id]] - table.best.min()) / noise

    with hyperparameters.mended():
        return [[regret(confirm, seed) for confirm in (None, CONFIRM)] for seed in range(seeds)]


def confirm(files, pool, options):
    found = np.array(list(pool.map(regrets, files, [options.seeds] * len(files)))).mean(axis=0)
    picks = np.random.default_rng(0).integers(len(found), size=(RESAMPLES, len(found)))
    for title, values in (("without", found[:, 0]), ("with", found[:, 1]), ("gain", found[:, 0] - found[:, 1])):
        print(f"Regret, {title}: {with_interval(values.mean(), values[picks].mean(axis=1), '{:.3f}')}", flush=True)


def suggestion(files, _pool, _options):
    table = max(map(Table, files), key=lambda each: len(each.best))
    for method in ("auto", "tpe"):
        with hyperparameters.mended():
            replay, seconds = Replay(table, SEARCHES[method], 4, 0), []

            def timed(suggest=replay.scheduler.suggest, seconds=seconds):
                began = time.process_time()
                proposed = suggest()
                seconds.append(time.process_time() - began)
                return proposed

            replay.scheduler.suggest = timed
            replay.run(math.inf, lambda seconds=seconds: len(seconds) >= 1100)
        last = 1000 * np.array(seconds[-200:])
        print(
            f"CPU for a suggestion up to trial {len(seconds)}, {method}: {last.mean():.1f} ms; most {last.max():.0f} ms"
        )


def main():
    measures = {measure.__name__: measure for measure in (speed, confirm, suggestion)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--workers", type=int, nargs="+", default=[4, 1, 16])
    parser.add_argument("--start-epochs", type=float, default=0, help="what each trial's start costs")
    options = parser.parse_args()
    if not (files := sorted(options.folder.glob("*.npz"))):
        parser.error(f"{options.folder} has no .npz file")
    with ProcessPoolExecutor() as pool:
        for name in options.only:
            measures[name](files, pool, options)


if __name__ == "__main__":
    main()
