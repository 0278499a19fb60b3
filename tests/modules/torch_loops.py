"""PyTorch training as it is written for torchrun, or for one process. `style` chooses what it does."""

import os
import types

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as distributed_checkpoint
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.modules import outside
from tfx_flock import training

X = torch.linspace(-1, 1, 128).reshape(64, 2)
ROWS = TensorDataset(X, X @ torch.tensor([[2.0], [-1.0]]) + X[:, :1] ** 2)


def make_model():
    return nn.Sequential(nn.Linear(2, 400), nn.BatchNorm1d(400), nn.ReLU(), nn.Dropout(0.2), nn.Linear(400, 1))


def run_fn(fn_args):
    config = fn_args.custom_config
    if "RANK" in os.environ and config.get("joins", True):
        dist.init_process_group("gloo")
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(rank)
    model = make_model()
    wrapped = DistributedDataParallel(model) if dist.is_initialized() and config.get("wraps", True) else model
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    sampler = DistributedSampler(ROWS) if dist.is_initialized() else None
    loader = DataLoader(ROWS, 8, shuffle=sampler is None, sampler=sampler)

    state, start = training.restore_checkpoint({"model": wrapped, "optimizer": optimizer, "losses": []})
    for epoch in range(start, 6):
        outside.note(config, "epoch", epoch=epoch, rank=rank)
        if sampler:
            sampler.set_epoch(epoch)
        for x, y in loader:
            outside.strike(config, f"{rank}:{epoch}")
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(wrapped(x), y)
            loss.backward()
            optimizer.step()
        schedule.step()
        state["losses"].append(loss.item())
        training.report_metrics({"loss": loss}, step=epoch + 1)
        if epoch == 1 and rank == 0:
            os.makedirs(fn_args.serving_model_dir, exist_ok=True)
            torch.save(model.state_dict(), os.path.join(fn_args.serving_model_dir, "early.pt"))
        training.save_checkpoint(state, epoch + 1)

    if config.get("saves_shards"):
        outside.note(config, "worker", environment=dict(os.environ), draw=np.random.rand())
        distributed_checkpoint.save({f"rank{rank}": model.state_dict()}, checkpoint_id=fn_args.serving_model_dir)
    if rank == 0:
        weights = [each.flatten()[:5].tolist() for each in model.state_dict().values()]
        early = torch.load(os.path.join(fn_args.serving_model_dir, "early.pt"))["4.bias"].item()
        outside.save_result(fn_args, losses=state["losses"], weights=weights, early=early)
    if dist.is_initialized():
        dist.destroy_process_group()


def tuner_fn(fn_args):
    import keras_tuner

    class Search(keras_tuner.GridSearch):
        def run_trial(self, trial):
            if not dist.is_initialized():
                dist.init_process_group("gloo")
            share = torch.tensor(trial.hyperparameters.Choice("scale", [2.0, 1.0]) * (dist.get_rank() + 1))
            torch.save(share, os.path.join(self.get_trial_dir(trial.trial_id), f"{dist.get_rank()}.pt"))
            dist.all_reduce(share)
            return share.item()

    return types.SimpleNamespace(tuner=Search(directory=fn_args.working_dir), fit_kwargs={})
