"""Measures searches on tables of learning curves: `python -m benchmarks.search_quality FOLDER`.

docs/search-quality.md has the method, the tables' format and sources, and the results.
"""

import argparse
import functools
import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import numpy as np

from benchmarks import table_peers
from benchmarks.replay import Replay
from benchmarks.tables import CUT_OFF, Simulation, Table, measure
from tfx_flock import Search
from tfx_flock.compat import hyperparameters
from tfx_flock.search.events import EndReason

OURS = {
    "auto": {"sampler": "auto", "pruner": "auto"},
    "auto_asha": {"sampler": "auto", "pruner": "asha"},
    "random_asha": {"pruner": "asha"},
}
SYNE_TUNE = Path(__file__).parent.parent / ".tools/syne-tune/bin/python"
RESAMPLES = 2000
CONFIRM = 4


def results(file, name, workers, seeds, start_epochs):
    if name in OURS:
        with hyperparameters.mended():
            return measure(Table(file), functools.partial(Replay, Search(**OURS[name])), workers, seeds, start_epochs)
    python = SYNE_TUNE if name.startswith("syne") else sys.executable
    command = [python, "-m", table_peers.__name__, name, file, str(seeds)]
    return json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=86400).stdout.splitlines()[-1]
    )


def figures(found):
    """`found` has tasks, seeds and the three measures as its last axes."""
    medians = np.median(found[..., 2], axis=-1)
    speed_ups = np.where(medians <= CUT_OFF, 1 / np.minimum(medians, 1), 1)
    return *(100 * found[..., each].mean(axis=(-1, -2)) for each in (0, 1)), np.exp(np.log(speed_ups).mean(axis=-1))


def with_interval(value, samples, form):
    low, high = np.percentile(samples, [5, 95])
    return f"{form.format(value)} ({form.format(low)} to {form.format(high)})"


def cells(found):
    picks = np.random.default_rng(0).integers(found.shape[1], size=(RESAMPLES, *found.shape[:2], 1))
    samples = figures(np.take_along_axis(found[None], picks, axis=2))
    return " | ".join(map(with_interval, figures(found), samples, ("{:.0f}%", "{:.1f}%", "{:.1f}x")))


def quality(files, pool, options):
    print(f"| Search | Tasks | Workers | Start | Seeds | Matched | Regret | Completed |\n{'|---' * 8}|")
    families = sorted({file.stem.partition("_")[0] for file in files})
    groups = {"all": slice(None)} | {name: [file.stem.startswith(f"{name}_") for file in files] for name in families}
    setting = {"workers": options.workers, "seeds": options.seeds, "start_epochs": options.start_epochs}
    for name in options.searches:
        found = np.array(list(pool.map(functools.partial(results, name=name, **setting), files)))
        for group, rows in groups.items():
            about = f"{name} | {group} | {options.workers} | {options.start_epochs:g} | {options.seeds}"
            print(f"| {about} | {cells(found[rows])} |", flush=True)


def regrets(file, seeds):
    """For each seed: without `confirm`, and with it. In units of the noise, which is the spread of the best tenth."""
    table = Table(file)
    noise = float(np.quantile(table.best, 0.1) - table.best.min())
    timeout = table.budget(0) / 4

    def regret(confirm, seed):
        search = Search(**OURS["auto"], timeout=timeout, confirm=confirm)
        replay = Simulation(table, functools.partial(Replay, search, noise=noise), 4, seed, 0).run(timeout).contestant
        replay.coordinator.end(EndReason.TIMEOUT)
        return (table.best[replay.rows[replay.ledger.best.id]] - table.best.min()) / noise

    with hyperparameters.mended():
        return [[regret(confirm, seed) for confirm in (None, CONFIRM)] for seed in range(seeds)]


def confirm(files, pool, options):
    found = np.array(list(pool.map(regrets, files, [options.seeds] * len(files)))).mean(axis=0)
    picks = np.random.default_rng(0).integers(len(found), size=(RESAMPLES, len(found)))
    for title, values in (("without", found[:, 0]), ("with", found[:, 1]), ("gain", found[:, 0] - found[:, 1])):
        print(f"Regret, {title}: {with_interval(values.mean(), values[picks].mean(axis=1), '{:.3f}')}", flush=True)


def suggestion_seconds(table, sampler):
    search, seconds = Search(sampler=sampler, pruner="auto"), []
    simulation = Simulation(table, functools.partial(Replay, search, draws_own_points=True), 4, 0, 0)
    suggest = simulation.contestant.scheduler.suggest

    def timed():
        began = time.process_time()
        proposed = suggest()
        seconds.append(time.process_time() - began)
        return proposed

    simulation.contestant.scheduler.suggest = timed
    simulation.run(math.inf, lambda: len(seconds) >= 1100)
    return np.array(seconds[900:])


def suggestion(files, _pool, _options):
    table = max(map(Table, files), key=lambda each: len(each.best))
    for sampler in ("auto", "tpe"):
        with hyperparameters.mended():
            taken = 1000 * suggestion_seconds(table, sampler)
        print(f"CPU for a suggestion, trials 900 to 1,100, {sampler}: {taken.mean():.1f} ms; most {taken.max():.0f} ms")


def main():
    measures = {each.__name__: each for each in (quality, confirm, suggestion)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--searches", nargs="+", choices=[*OURS, *table_peers.PEERS], default=list(OURS))
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--workers", type=int, default=table_peers.WORKERS)
    parser.add_argument("--start-epochs", type=float, default=table_peers.START_EPOCHS, help="the cost of a start")
    options = parser.parse_args()
    if not (files := sorted(options.folder.glob("*.npz"))):
        parser.error(f"{options.folder} has no .npz file")
    is_default = (options.workers, options.start_epochs) == (table_peers.WORKERS, table_peers.START_EPOCHS)
    if not is_default and set(options.searches) - set(OURS):
        parser.error("the peers run only with the default workers and start")
    with ProcessPoolExecutor() as pool:
        for name in options.only:
            measures[name](files, pool, options)


if __name__ == "__main__":
    main()
