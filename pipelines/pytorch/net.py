"""A small convolutional net under DistributedDataParallel, written as for torchrun."""

from __future__ import annotations

import os

import numpy as np
import tensorflow as tf
import torch
import torch.distributed as dist
from tfx import v1 as tfx
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tfx_flock import training

FEATURES = {"pixels": tf.io.FixedLenFeature([1, 8, 8], tf.float32), "digit": tf.io.FixedLenFeature([], tf.int64)}
EPOCHS = 10


def read(patterns: list[str]) -> TensorDataset:
    records = tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(patterns)), "GZIP")
    columns = tf.io.parse_example(list(records.as_numpy_iterator()), FEATURES)
    return TensorDataset(torch.tensor(np.array(columns["pixels"]) / 16), torch.tensor(np.array(columns["digit"])))


def run_fn(fn_args: tfx.components.FnArgs) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
    )
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    rows, (held_out, labels) = read(fn_args.train_files), read(fn_args.eval_files).tensors
    sampler = DistributedSampler(rows)

    _, start = training.restore_checkpoint({"model": model, "optimizer": optimizer})
    for epoch in range(start, EPOCHS):
        sampler.set_epoch(epoch)
        for pixels, digits in DataLoader(rows, 32, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels), digits).backward()
            optimizer.step()
        with torch.no_grad():
            training.report_metrics({"accuracy": (net(held_out).argmax(1) == labels).float().mean()}, epoch + 1)
        training.save_checkpoint({"model": model, "optimizer": optimizer}, epoch + 1)

    if dist.get_rank() == 0:
        os.makedirs(fn_args.serving_model_dir, exist_ok=True)
        torch.save(net.state_dict(), os.path.join(fn_args.serving_model_dir, "model.pt"))
    dist.barrier()
    dist.destroy_process_group()
