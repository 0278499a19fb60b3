"""A two-worker PyTorch step, beside that of the same module under torchrun. The jobs run at once and take turns."""

from pathlib import Path

from benchmarks import contestants
from tests.support import torchrun
from tfx_flock import Local, Replicas


def torch_step():
    steps = {job: contestants.fresh() for job in ("ours", "saving")}
    (counter := steps["ours"].notes / "turns").touch()
    work = {"properties": {"module_file": str(Path(__file__).with_name("torch_turns.py"))}, "counter": str(counter)}
    running = []
    for job, step in steps.items():
        step.backend = Local(env={"OMP_NUM_THREADS": "1"})  # As torchrun gives its processes.
        running.append(step.in_background(step.train, "unused", Replicas(workers=2), **work, job=job))
    peer = torchrun.run("benchmarks.torch_turns", counter.parent / "torchrun", 2, counter=str(counter), job="torchrun")
    for each in running:
        each.result(contestants.DEADLINE)
    return {"torchrun": 1000 * peer["seconds"], **{job: 1000 * step.result()["seconds"] for job, step in steps.items()}}
