"""One function for each measure. It runs us and our peers in turn, and returns named samples."""

import contextlib
import subprocess
import sys
import time
from unittest import mock

import psutil

from benchmarks import contestants, crowd, digits_task
from benchmarks.contestants import keras_tuner, optuna, ours
from tests.support import warm
from tests.support.waiting import until
from tfx_flock import Search


def spans(step):
    return [span for worker in step.noted("worker") for span in worker["spans"]]


def elapsed(step):
    return max(end for _, end in spans(step)) - min(start for start, _ in spans(step))


def busy_percent(step, workers):
    return 100 * sum(end - start for start, end in spans(step)) / (workers * elapsed(step))


def cpu_ms(step):
    return 1000 * sum(noted["cpu"] for noted in step.noted("worker") + step.noted("chief")) / len(spans(step))


def cold():
    return mock.patch.object(subprocess, "Popen", warm.COLD_POPEN)


def overhead():
    """The whole machine's CPU time for each further trial, so that no process escapes and start-up drops out."""

    def busy_seconds(run, trials):
        before = psutil.cpu_times()
        run(4, oracle="random", trials=trials)
        return sum(getattr(psutil.cpu_times(), kind) - getattr(before, kind) for kind in ("user", "nice", "system"))

    busy_seconds(ours, 4)  # The process that the others fork from starts once.
    sizes = {ours: 3000, optuna: 3000, contestants.ray_tune: 300}
    return {
        run.__name__: 1000 * (busy_seconds(run, 20 + trials) - busy_seconds(run, 20)) / trials
        for run, trials in sizes.items()
    }


def growth():
    steps = {count: ours(4, oracle="random", trials=count) for count in (1000, 4000, 10_000)}
    kilobytes = {count: step.noted("chief")[0]["memory"] / 1024 for count, step in steps.items()}
    # Slopes, which leave out the memory that a chief needs with no trials at all.
    slopes = {
        "early_kb": (kilobytes[4000] - kilobytes[1000]) / 3000,
        "late_kb": (kilobytes[10_000] - kilobytes[4000]) / 6000,
    }
    return {"small": cpu_ms(steps[1000]), "large": cpu_ms(steps[10_000]), **slopes}


def grid():
    work = {"oracle": "grid", "trials": 48, "seconds": [0.5, 0.5]}
    return {run.__name__: elapsed(run(1, **work)) / elapsed(run(4, **work)) for run in (ours, keras_tuner)}


def busy():
    work = {"oracle": "random", "trials": 200, "seconds": [0.1, 0.9]}
    steps = {run.__name__: run(4, **work, fixed_space=True) for run in (ours, optuna, keras_tuner)}
    steps["growing"] = ours(4, **work)
    ending = steps["ours"].ended - max(end for _, end in spans(steps["ours"]))
    return {"ending": ending, **{name: busy_percent(step, 4) for name, step in steps.items()}}


def idle():
    """One long trial, and three workers with nothing to do."""
    step = contestants.fresh()
    work = {"oracle": "random", "trials": 1, "seconds": [9, 9], "announce": True}
    search = step.in_background(step.tune, parallel=4, properties=contestants.MODULE, **work)
    trial = until(lambda: step.noted("announced"))[0]
    time.sleep(2)
    siblings = [p for p in psutil.Process(trial["pid"]).parent().children() if p.pid != trial["pid"]]
    workers = [p for p in siblings if any("/worker-" in file.path for file in p.open_files())]
    before = sum(sum(p.cpu_times()[:2]) for p in workers)
    time.sleep(5)
    used = sum(sum(p.cpu_times()[:2]) for p in workers) - before
    search.result()
    return {"ours": 100 * used / 5 / len(workers)}


def many_clients():
    return {"ours": busy_percent(crowd.run(500, 5000, 10), 500)}


def bayesian():
    work = {"oracle": "bayesian", "trials": 40, "seconds": [10, 10]}
    return {run.__name__: busy_percent(run(4, **work), 4) for run in (ours, keras_tuner)}


def launch():
    found = {}
    for workers in (1, 8):
        step, began = contestants.fresh(), time.time()
        others = set(psutil.Process().children(recursive=True))
        work = {"oracle": "grid", "trials": 8, "seconds": [4 if workers > 1 else 0.5] * 2, "announce": True}
        with cold():
            search = step.in_background(step.tune, parallel=workers, properties=contestants.MODULE, **work)
            until(lambda step=step, workers=workers: len({n["pid"] for n in step.noted("announced")}) == workers)
        found[f"seconds_{workers}"] = time.time() - began
        found[f"memory_{workers}"] = _pss(set(psutil.Process().children(recursive=True)) - others)
        search.result()
    began, script = time.time(), "import sys, tfx.v1; print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with contextlib.ExitStack() as stack:
        stock = [stack.enter_context(subprocess.Popen([sys.executable, "-c", script], **pipes)) for _ in range(8)]
        for process in stock:
            process.stdout.readline()
        return {
            **found,
            "stock_seconds": time.time() - began,
            "stock_memory": _pss(psutil.Process(p.pid) for p in stock),
        }


def _pss(processes):
    return sum(process.memory_full_info().pss for process in processes) / 2**20


def short_trial():
    work = {"digits": True, "oracle": "random", "trials": 20, "epochs": 3, "seed": 1}
    step, stock = ours(1, **work), keras_tuner(1, **work)
    attempts = [trial.attempts[0] for trial in step.ledger().trials.values()]
    return {
        "ours": (attempts[-1].ended - attempts[0].started) / 20,
        "keras_tuner": stock.noted("searched")[0]["seconds"] / 20,
    }


def scoring():
    """A search's first trial is scored at every rung and never stopped."""
    found = {}
    for name, search in (("plain", None), ("ours", Search(pruner="asha"))):
        step = contestants.fresh()
        digits_task.write_records(step.root)
        module = {"module_file": digits_task.__file__}
        step.tune(parallel=1, search=search, properties=module, records=str(step.root), seed=1, trials=1)
        found[name] = step.ledger().best.seconds
    return found
