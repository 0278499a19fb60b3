"""Measures tfx-flock beside its peers, and rewrites the rows of those measures in docs/performance.md."""

import argparse
import os
import re
import statistics
import subprocess
from pathlib import Path

os.environ.update(
    NO_GCE_CHECK="true",
    PYTHONWARNINGS="ignore::FutureWarning",
    TF_CPP_MIN_LOG_LEVEL="3",
    PYTHONPATH=str(Path(__file__).parent.parent),
)

from benchmarks import buckets, first_minute, lost_jobs, measures, preemption, resuming, scaling, step_time, torch_step
from tests.support import warm

PAGE = Path(__file__).parent.parent / "docs/performance.md"


def further(medians, kind):
    return (medians[f"{kind}_{buckets.MANY}"] - medians[f"{kind}_2"]) / (buckets.MANY - 2)


def beside_plain(medians, side, job):
    time, size = (medians[f"{side} {job} {unit}"] / medians[f"plain {job} {unit}"] for unit in ("ms", "KB"))
    return f"{side} {time:.2f}x and {size:.2f}x"


# For each measure, from the medians: (title, ours, peer).
ROWS = {
    "overhead": lambda m: [
        (
            "CPU for a no-op trial, in all processes, 4 workers",
            f"{m['ours']:.1f} ms ({m['ours'] / m['optuna']:.2f}x Optuna)",
            f"Optuna {m['optuna']:.1f} ms; Ray Tune {m['ray_tune']:.0f} ms",
        )
    ],
    "rehearsal": lambda m: [
        (
            "A rehearsal of the penguin module, beyond its imports",
            f"{m['ours']:.1f} s ({m['ours'] / m['whole']:.2f}x); the imports take {m['imports']:.0f} s",
            f"Its search and training {m['whole']:.0f} s",
        )
    ],
    "listener": lambda m: [
        (
            "A search of 80 trials of 1 s on 4 workers, with the MLflow listener",
            f"{m['mlflow'] / m['none']:.2f}x; {m['hung'] / m['none']:.2f}x if the server never answers",
            f"With no listener {m['none']:.1f} s",
        )
    ],
    "growth": lambda m: [
        (
            "Growth of the coordinator's and workers' part of it, 1,000 to 10,000 trials",
            f"{m['large'] / m['small']:.2f}x",
            "",
        ),
        (
            "Coordinator's memory per added trial, up to 4,000 and on to 10,000",
            f"{m['early_kb']:.1f} and {m['late_kb']:.1f} KB",
            "",
        ),
    ],
    "grid": lambda m: [
        (
            "GridSearch speed-up, 4 workers, 48 trials of 0.5 s",
            f"{m['ours']:.2f}x",
            f"keras-tuner {m['keras_tuner']:.2f}x",
        )
    ],
    "busy": lambda m: [
        (
            "Busy share, 4 workers, 200 trials of 0.1 to 0.9 s",
            f"{m['ours']:.1f}%",
            f"Optuna {m['optuna']:.1f}%; keras-tuner {m['keras_tuner']:.1f}%",
        ),
        ("The same, where trials may add to the space", f"{m['growing']:.1f}%", ""),
        ("From the last trial to the end of that step", f"{m['ending']:.2f} s", ""),
    ],
    "idle": lambda m: [("CPU of a waiting worker", f"{m['ours']:.1f}% of a core", "")],
    "many_clients": lambda m: [("Busy share, 500 light clients, 5,000 trials of 10 s", f"{m['ours']:.1f}%", "")],
    "bayesian": lambda m: [
        (
            "Busy share, BayesianOptimization, 4 workers, 40 trials of 10 s",
            f"{m['ours']:.1f}%",
            f"keras-tuner {m['keras_tuner']:.1f}%",
        )
    ],
    "launch": lambda m: [
        (
            f"{title}, 8 workers against 1",
            f"{m[f'{key}_8'] / m[f'{key}_1']:.2f}x ({m[f'{key}_8']:.{digits}f} {unit})",
            f"Importing TFX 8 times: {m[f'stock_{key}']:.{digits}f} {unit}",
        )
        for title, key, unit, digits in (
            ("Launch to a first trial on each worker", "seconds", "s", 1),
            ("Memory (PSS) by then", "memory", "MB", 0),
        )
    ],
    "scoring": lambda m: [
        (
            "Time of a trial that is scored inside its epoch",
            f"{m['ours']:.1f} s ({m['ours'] / m['plain']:.2f}x)",
            f"With no pruner {m['plain']:.1f} s",
        )
    ],
    "short_trial": lambda m: [
        (
            "Time of a 3-epoch Keras trial",
            f"{m['ours']:.2f} s ({m['ours'] / m['keras_tuner']:.2f}x)",
            f"keras-tuner {m['keras_tuner']:.2f} s",
        )
    ],
    "step_time": lambda m: [
        (title, f"{m[name]:.2f} ms ({m[name] / m['by_hand']:.2f}x)", f"By hand {m['by_hand']:.2f} ms")
        for name, title in (("ours", "Two-worker training step"), ("inexact", "The same, with `TFX_FLOCK_EXACT=0`"))
    ],
    "slow_links": lambda m: [
        (
            f"Time and bytes of a step on slow links: {kind}, {size} workers",
            "; ".join(beside_plain(m, side, f"{size} {kind}") for side in scaling.KERASES),
            f"Plain strategy {m[f'plain {size} {kind} ms']:.0f} ms, {m[f'plain {size} {kind} KB']:.0f} KB",
        )
        for kind in scaling.COMPARED
        for size in (2, 4)
    ],
    "speed_up": lambda m: [
        (
            f"Examples a second on slow links, 4 workers against 1, bound by {kind}",
            "; ".join(f"{side} {m[f'{side} 1 {kind} ms'] / m[f'{side} 4 {kind} ms']:.2f}x" for side in scaling.KERASES),
            "",
        )
        for kind in scaling.BOUND
    ],
    "repeated": lambda m: [
        (
            "Steps repeated, with a pre-emption and its notice every minute",
            f"{m['ours']:.1f}%; the longest pause is {m['pause']:.0f} s",
            f"BackupAndRestore {m['peer']:.1f}%",
        )
    ],
    "lost_jobs": lambda m: [
        (
            f"Machine time lost to 30 pre-emptions of a whole job, with no notice: {kind}, 2 workers",
            "; ".join(
                f"{title} {m[f'{kind} {key}']:.0f}% ({m[f'{kind} {key}_seconds']:.1f} s each)"
                for title, key in (("Start-up", "start"), ("repeated work", "repeated"))
            )
            + f"; {m[f'{kind} jobs']:.0f} jobs",
            f"The calm run's result is {'the same' if m[f'{kind} same'] else 'ANOTHER'}",
        )
        for kind in lost_jobs.EPOCHS
    ],
    "quiet": lambda m: [
        (
            "Requests to a bucket in an idle minute, two replicas",
            f"Tuner {m['tuner_2']:.1f}; Trainer {m['trainer_2']:.1f}",
            "",
        ),
        (
            "The same, for each further replica up to 100",
            f"Tuner {further(m, 'tuner'):.1f}; Trainer {further(m, 'trainer'):.1f}",
            "",
        ),
        (
            "From `cancel` to the end of the last process, the slowest of those four jobs",
            f"{max(value for key, value in m.items() if key.startswith('cancel')):.1f} s",
            "",
        ),
    ],
    "slow_bucket": lambda m: [
        ("Busy share, 4 workers, 60 trials of 2 s, 50 ms a request", f"{m['ours']:.1f}%", f"On a disk {m['disk']:.1f}%")
    ],
    "reading": lambda m: [
        (
            "Peak memory to read 10,000 trials from a bucket, with no TensorFlow loaded",
            f"`status` {m['status']:.0f} MB; `load_search` {m['load_search']:.0f} MB",
            "",
        )
    ],
    "checkpoint_memory": lambda m: [
        (
            "Peak memory with a 512 MB embedding and Adagrad",
            f"Saving {m['saving'] / m['none']:.2f}x; resuming {m['resuming'] / m['none']:.2f}x",
            f"With no checkpoints {m['none']:.0f} MB",
        )
    ],
    "first_new_step": lambda m: [
        (
            f"From a restart at step 100,000 to the first new step, {kind} `data_accessor` input",
            f"{m[f'{kind}_late']:.2f} s ({m[f'{kind}_late'] / m[f'{kind}_early']:.2f}x)",
            f"At step 1,000: {m[f'{kind}_early']:.2f} s",
        )
        for kind in ("seeded", "unseeded")
    ],
    "torch_step": lambda m: [
        (title, f"{m[job]:.2f} ms ({m[job] / m['torchrun']:.2f}x)", f"torchrun {m['torchrun']:.2f} ms")
        for job, title in (
            ("ours", "Two-worker PyTorch step"),
            ("saving", "The same, with `save_checkpoint` after every 20 steps"),
        )
    ],
    "under_notices": lambda m: [
        (
            "Time to finish, with a notice 15 s after each start",
            f"{m['ours']:.0f} s ({m['ours'] / m['peer']:.2f}x)",
            f"BackupAndRestore {m['peer']:.0f} s",
        )
    ],
}


def write_row(title, *cells):
    line, text = f"| {' | '.join((title, *cells))} |", PAGE.read_text()
    text, replaced = re.subn(rf"^\| {re.escape(title)} \|.*$", lambda _: line, text, flags=re.MULTILINE)
    PAGE.write_text(
        text if replaced else text.replace("\n\n<!-- end of table -->", f"\n{line}\n\n<!-- end of table -->")
    )
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(ROWS)} (default: all but torch_step)")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ROWS):
        parser.error(f"unknown measures: {sorted(unknown)}")
    subprocess.Popen = warm.Popen
    for name in arguments.names or (each for each in ROWS if each != "torch_step"):
        measure = next(
            getattr(module, name)
            for module in (
                measures,
                first_minute,
                preemption,
                lost_jobs,
                buckets,
                resuming,
                scaling,
                step_time,
                torch_step,
            )
            if hasattr(module, name)
        )
        samples = [measure() for _ in range(arguments.repeats)]
        print(name, samples, flush=True)
        for cells in ROWS[name]({key: statistics.median(s[key] for s in samples) for key in samples[0]}):
            write_row(*cells, str(len(samples)))


if __name__ == "__main__":
    main()
