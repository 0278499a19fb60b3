"""A DistributedDataParallel loop that takes turns with other jobs. It is the module file of `torch_step`."""

import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from tests.modules import outside
from tests.support.waiting import until
from tfx_flock import training

JOBS = ("ours", "saving", "torchrun")
TURNS, FIRST_TURNS, STEPS_IN_A_TURN = 210, 10, 20


def run_fn(fn_args):
    config = fn_args.custom_config
    dist.init_process_group("gloo")
    layers = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
    model, rows = nn.parallel.DistributedDataParallel(layers), torch.rand(256, 256)
    optimizer, is_first, seconds = torch.optim.SGD(model.parameters(), 0.01), dist.get_rank() == 0, []
    counter, own = Path(config["counter"]), JOBS.index(config["job"])
    if config["job"] == "saving":
        training.restore_checkpoint({"model": model, "optimizer": optimizer})
    for turn in range(TURNS):
        if is_first:
            until(lambda: counter.stat().st_size % len(JOBS) == own, 300)
        dist.barrier()
        began = time.perf_counter()
        for _ in range(STEPS_IN_A_TURN):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(rows), rows[:, :1]).backward()
            optimizer.step()
        if config["job"] == "saving":
            training.save_checkpoint({"model": model, "optimizer": optimizer}, turn + 1)
        seconds.append(time.perf_counter() - began)
        if is_first:
            os.truncate(counter, counter.stat().st_size + 1)
    if is_first:  # During the last turn, other jobs end.
        outside.save_result(fn_args, seconds=statistics.mean(seconds[FIRST_TURNS:-1]) / STEPS_IN_A_TURN)
    dist.barrier()
    dist.destroy_process_group()
