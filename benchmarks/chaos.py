"""Kills and freezes the processes of real searches at random, then audits every result.

The seed fixes which faults come and when. What they interrupt depends on the machine.
"""

import argparse
import collections
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import wait
from pathlib import Path

os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3", PYTHONPATH=str(Path(__file__).parent.parent))

import psutil

from tests.support import warm
from tests.support.family import ancestor
from tests.support.steps import Steps
from tests.support.waiting import is_alive
from tfx_flock import JobError, Search, Vertex
from tfx_flock.search import journal
from tfx_flock.search.events import Settled
from tfx_flock.storage.run import State
from tfx_flock.testing import VertexEmulator

TRIALS, WORKERS, LEASE, HANG_SECONDS = 150, 4, 2, 300
FAULTS = {
    "freeze replica": 2,
    "kill worker": 4,
    "freeze worker": 4,
    "kill coordinator": 2,
    "freeze coordinator": 2,
    "kill job": 1,
    "freeze job": 1,
}


class Chaos:
    def __init__(self, folder, seed, emulator):
        self.step, self.random, self.emulator = Steps(folder), random.Random(seed), emulator
        self.oracle = self.random.choice(["grid", "random"])
        self.faults, self.sleepers, self.killed_host = collections.Counter(), [], False
        if emulator:
            self.step.backend = Vertex(project="p", region="us-central1", image="i", trials_per_replica=2)

    def search(self):
        """Retries the step, as an orchestrator would, only after its local job was killed whole."""
        settings = Search(lease_timeout=LEASE, max_crashes_per_trial=100)
        module = {"module_file": str(Path(__file__).with_name("chaos_search.py"))}
        while True:
            try:
                return self.step.tune(
                    parallel=WORKERS, search=settings, properties=module, oracle=self.oracle, trials=TRIALS
                )
            except JobError:
                if not self.killed_host:
                    raise
                self.killed_host = False

    def run(self):
        search, deadline = self.step.in_background(self.search), time.monotonic() + HANG_SECONDS
        while not wait([search], self.random.uniform(0.3, 1.2)).done:
            if time.monotonic() > deadline:
                return collections.Counter(hangs=1)
            with contextlib.suppress(psutil.Error, IndexError):  # The victim may have gone by itself.
                self.strike(self.random.choices(list(FAULTS), list(FAULTS.values()))[0])
            self.wake()
        return self.audit(search.result())

    def strike(self, fault):
        action, role = fault.split()
        living = [noted for noted in self.step.noted("process") if is_alive(noted["pid"])]
        victims = [
            psutil.Process(self.random.choice([n for n in living if role in ("job", "replica", n["role"])])["pid"])
        ]
        if fault == "kill job":
            if self.faults[fault] == 5:  # Vertex gives up on a job after six pre-emptions.
                return
            if self.emulator:
                self.emulator.preempt(self.emulator.jobs[-1].name)
            else:
                host, self.killed_host = ancestor(victims[0].pid, 2), True
                host.kill()
        elif action == "kill":
            victims[0].kill()
        else:
            if role in ("job", "replica"):
                supervisors = {ancestor(noted["pid"]) for noted in living}
                if role == "replica":
                    # With no supervisor awake to kill them, its workers wake holding void results.
                    supervisors -= {ancestor(n["pid"]) for n in living if n["role"] == "coordinator"}
                    if not supervisors:
                        return
                victims = [process for top in supervisors for process in (top, *top.children())]
            # Some wake inside their lease, and some long after it.
            self.sleepers.append((time.monotonic() + self.random.uniform(0.2, 2.5 * LEASE), victims))
            for victim in victims:
                victim.suspend()
        self.faults[fault] += 1

    def wake(self):
        for sleeper in [sleeper for sleeper in self.sleepers if sleeper[0] <= time.monotonic()]:
            self.sleepers.remove(sleeper)
            for victim in sleeper[1]:
                with contextlib.suppress(psutil.Error):
                    victim.resume()

    def audit(self, rows):
        scores = {row["trial_id"]: row["score"] for row in rows}
        acknowledged = {(noted["trial"], noted["score"]) for noted in self.step.noted("acknowledged")}
        events = journal.Reader(State(self.step.state).journal).read().events
        settled = [event.trial for event in events if isinstance(event, Settled)]
        repeats = [settled, [row["x"] for row in rows], [trial for trial, _ in acknowledged]]
        return collections.Counter(
            trials=len(rows),
            refused=len(self.step.noted("refused")),
            lost=sum(scores.get(trial) != score for trial, score in acknowledged)
            + TRIALS
            - len({row["x"] for row in rows}),
            twice=sum(len(each) - len(set(each)) for each in repeats),
            left_running=sum(is_alive(noted["pid"]) for noted in self.step.noted("process")),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="run searches until there have been this many")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    subprocess.Popen = warm.Popen
    faults, totals, seed = collections.Counter(), collections.Counter(), arguments.seed
    while faults.total() < arguments.faults and not totals["hangs"]:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.nullcontext() if seed % 2 else VertexEmulator() as emulator,
        ):
            chaos = Chaos(folder, seed, emulator)
            outcome = chaos.run()
        print(
            f"seed {seed}, {'Vertex' if emulator else 'Local'}: {chaos.faults.total()} faults, {dict(outcome)}",
            flush=True,
        )
        faults.update(chaos.faults)
        totals.update(outcome)
        seed += 1
    print(f"{faults.total()} faults in {seed - arguments.seed} searches of {totals['trials']} trials: {dict(faults)}")
    print(
        "{lost} lost, {twice} counted twice, {hangs} hangs, {left_running} left running, {refused} refused".format_map(
            totals
        ),
        flush=True,
    )
    if totals["hangs"]:
        os._exit(1)  # The hung step's thread would keep this process, and so its job, alive.
    return int(any(totals[name] for name in ("lost", "twice", "left_running")))


if __name__ == "__main__":
    sys.exit(main())
