"""Kills, gives notice to and freezes real searches and training runs at random, and compares each with a calm run.

Every second step keeps its state and outputs in a bucket, which has outages too. Those that run on the Vertex emulator
also lose their whole job, with no notice. All settings are the defaults,
and no step is tried twice. The seed fixes the draws. What they interrupt depends on the machine.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3", PYTHONPATH=str(Path(__file__).parent.parent))

import psutil

from benchmarks.lost_jobs import latest_job
from tests.support import buckets, interruptions, warm
from tests.support.family import ancestor
from tests.support.steps import Steps
from tests.support.waiting import is_alive
from tfx_flock import FlockError, Replicas, Search, Vertex
from tfx_flock.search.events import Outcome
from tfx_flock.storage.stores.base import Unavailable
from tfx_flock.testing import VertexEmulator

TRIALS, WORKERS, HANG_SECONDS = 24, 4, 900
CALM_SECONDS = 20
KERASES = ("keras", "tf_keras")
SKIP_BY_OWN_FILES = ("phases_and_models", *(style for style in interruptions.STEPS if "skipped" in style))
"""Two workers could each find different files, and then make different calls."""
HARM = ("differ", "lost", "failed", "hangs", "left_running")


class Chaos:
    """Strikes one step until it ends."""

    REPLICA_SHARE = 0.3
    JOB_SHARE = 0.4

    def __init__(self, folder, seed, scheme, front, emulator):
        self.emulator, self.saved_at_loss = emulator, 0
        self.front, self.well_at = front if seed % 2 == 0 else None, 0
        self.step, self.random = Steps(folder, self.front and buckets.fresh(scheme)), random.Random(seed)
        self.faults, self.sleepers = collections.Counter(), []
        if emulator:
            self.step.backend = Vertex(project="p", region="us-central1", image="i", trials_per_replica=2)

    def run(self):
        work, deadline = self.step.in_background(self.work), time.monotonic() + HANG_SECONDS
        while not wait([work], self.random.uniform(0.2, 1.5)).done:
            if time.monotonic() > deadline:
                return collections.Counter(hangs=1)
            if self.front and time.monotonic() > self.well_at + CALM_SECONDS and self.step.noted("process"):
                self.cut_off()
            # The victim may have gone by itself, and in an outage it is not known whether a strike is fair.
            with contextlib.suppress(psutil.Error, IndexError, Unavailable):
                self.strike(self.random.choice(["SIGKILL", "SIGTERM", "SIGSTOP"]))
            self.wake()
        if self.front:
            self.front.calm()
        try:
            outcome = self.audit(work.result())
        except FlockError as error:
            print(error, flush=True)
            outcome = collections.Counter(failed=1)
        outcome["left_running"] = sum(is_alive(noted["pid"]) for noted in self.step.noted("process"))
        return outcome

    def cut_off(self):
        """The first outage outlasts a lease."""
        seconds = self.random.uniform(1, 10) if self.well_at else Search.lease_timeout + 5
        self.front.go_out(seconds, only=self.random.choice(["", "^write", "^list", "^read"]))
        self.well_at = time.monotonic() + seconds
        self.faults["outage", "store"] += 1

    def strike(self, name):
        noted = self.random.choice([noted for noted in self.step.noted("process") if is_alive(noted["pid"])])
        victim, is_replica = psutil.Process(noted["pid"]), self.random.random() < self.REPLICA_SHARE
        if victim.status() == psutil.STATUS_STOPPED or not self.may_strike(name):
            return
        if self.emulator and is_replica and name != "SIGSTOP":
            # Either may end the job, and four jobs in a row that save nothing are meant to fail the step.
            if (saved := self.saved()) <= self.saved_at_loss:
                return
            self.saved_at_loss = saved
            if self.random.random() < self.JOB_SHARE:
                self.emulator.preempt(latest_job(self.emulator, self.step))
                self.faults["pre-emption", "job"] += 1
                return
        victims = [victim]
        if is_replica:
            victims = [top := ancestor(victim.pid), *(top.children() if name == "SIGSTOP" else ())]
        for each in victims:
            each.send_signal(getattr(signal, name))
        if name == "SIGSTOP":
            self.sleepers.append((time.monotonic() + self.freeze_seconds(), victims))
        self.faults[name, "replica" if is_replica else noted["role"]] += 1

    def freeze_seconds(self):
        return self.random.uniform(0.2, 3)

    def wake(self):
        for sleeper in [sleeper for sleeper in self.sleepers if sleeper[0] <= time.monotonic()]:
            self.sleepers.remove(sleeper)
            for victim in sleeper[1]:
                with contextlib.suppress(psutil.Error):
                    victim.resume()


class SearchChaos(Chaos):
    REPLICA_SHARE = 0.08
    """A replica takes all its workers with it, and they need a few seconds to get going again."""

    def __init__(self, folder, seed, front, emulator):
        super().__init__(folder, seed, "gs", front, emulator)
        self.keras, self.has_slept_long = KERASES[seed // 2 % 2], False
        self.title = f"search, {self.keras}"

    def work(self):
        return search(self.step, self.keras, seconds=0.05)

    def saved(self):
        return sum(trial.is_settled for trial in self.step.ledger(patience=0).trials.values())

    def may_strike(self, name):
        """A trial that crashes three times running is meant to fail."""
        ledger = self.step.ledger(patience=0)
        crashes = (trial.count_since_save(Outcome.CRASHED) for trial in ledger.trials.values() if not trial.is_settled)
        is_early = not ledger.leases
        return not is_early and (name != "SIGKILL" or max(crashes, default=0) < Search.max_crashes_per_trial - 1)

    def freeze_seconds(self):
        """One in each search outlasts a lease."""
        is_first, self.has_slept_long = not self.has_slept_long, True
        return Search.lease_timeout + 5 if is_first else super().freeze_seconds()

    def audit(self, scores):
        wanted = calm_scores(self.keras)
        differ = sum(score != wanted[x] for x, score in scores)
        return collections.Counter(trials=len(scores), differ=differ, lost=abs(TRIALS - len(scores)))


class TrainingChaos(Chaos):
    def __init__(self, folder, seed, front, emulator):
        super().__init__(folder, seed, "s3", front, emulator)
        style = list(interruptions.STEPS)[seed % len(interruptions.STEPS)]
        self.workers = 1 if style in SKIP_BY_OWN_FILES else self.random.choice([1, 2])
        self.config, self.struck_at = {"style": style, "keras": self.random.choice(KERASES)}, 0
        self.title = f"training, {self.config['keras']}, {style}, {self.workers} workers"

    def work(self):
        return interruptions.run(self.step, "trainer", self.workers, seconds=0.1, **self.config)

    def saved(self):
        return sum(name.endswith(".saved") for name in self.step.run(patience=0).gang().names())

    def may_strike(self, name):
        """A job that is lost four times with no checkpoint in between is meant to fail."""
        notes = [name.split(".") for name in self.step.run(patience=0).gang().names()]
        saved = max((int(generation) for generation, member in notes if member == "saved"), default=0)
        steps = interruptions.steps_taken(self.step) if (self.step.notes / "steps-of-chief").exists() else 0
        if steps == self.struck_at and self.random.random() < 0.9:  # Mostly in training, and now and then at start-up.
            return False
        self.struck_at = steps
        return name == "SIGSTOP" or max(int(generation) for generation, _ in notes) - saved < Replicas.max_restarts - 1

    def audit(self, found):
        wanted, _ = interruptions.calm(self.step, "trainer", self.workers, **self.config)
        if differences := interruptions.differences(found, wanted):
            print(differences, flush=True)
        return collections.Counter(models=1, differ=int(bool(differences) or not found.get("is_true", True)))


def search(step, keras, seconds, parallel=WORKERS):
    module = {"module_file": str(Path(__file__).with_name("chaos_search.py"))}
    rows = step.tune(parallel=parallel, properties=module, keras=keras, trials=TRIALS, seconds=seconds)
    return [(row["x"], row["score"]) for row in rows]


@functools.cache
def calm_scores(keras):
    with tempfile.TemporaryDirectory() as folder:
        return dict(search(Steps(folder), keras, seconds=0, parallel=1))


def lane(kind, wanted_faults, first_seed, front, vertex):
    faults, totals = collections.Counter(), collections.Counter()
    for seed in itertools.count(first_seed):
        if faults.total() >= wanted_faults or totals["hangs"]:
            break
        emulator = vertex if seed % 4 in (1, 2) else None
        with tempfile.TemporaryDirectory() as folder:
            chaos = kind(folder, seed, front, emulator)
            outcome = chaos.run()
        place = f"{'Vertex' if emulator else 'Local'}, in {chaos.step.home if chaos.front else 'a folder'}"
        print(f"seed {seed}, {chaos.title}, {place}: {chaos.faults.total()} faults, {dict(outcome)}", flush=True)
        faults.update(chaos.faults)
        totals.update(outcome, steps=1)
    return faults, totals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300, help="at least; two thirds of them in searches")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    subprocess.Popen = warm.Popen
    shares = [2 * arguments.faults / 3, arguments.faults / 3]
    with buckets.cloud_storage() as gs, buckets.seaweedfs() as s3, VertexEmulator() as vertex:
        lanes = zip((SearchChaos, TrainingChaos), shares, (gs, s3), strict=True)
        threads = ThreadPoolExecutor(2)
        running = [threads.submit(lane, kind, share, arguments.seed, front, vertex) for kind, share, front in lanes]
        results = [each.result() for each in running]
    for what, (faults, totals) in zip(("Searches", "Training"), results, strict=True):
        print(f"{what}: {faults.total()} faults, {dict(totals)}, {sorted(faults.items())}", flush=True)
    # A hung step's thread would keep this process, and so its job, alive.
    os._exit(int(any(totals[name] for _, totals in results for name in HARM)))


if __name__ == "__main__":
    sys.exit(main())
