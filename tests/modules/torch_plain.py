"""A loop under DistributedDataParallel that reports nothing and saves no checkpoint."""

import os

import torch
from witness import note


def run_fn(fn_args):
    torch.distributed.init_process_group("gloo")
    rows = torch.utils.data.TensorDataset(torch.ones(64, 2), torch.ones(64, 1))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer, count = torch.optim.SGD(model.parameters(), fn_args.custom_config["rate"]), 0
    for x, y in torch.utils.data.DataLoader(rows, 4, shuffle=True):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        count += 1
    note(fn_args.custom_config, "steps", count=count)
    os.makedirs(fn_args.serving_model_dir, exist_ok=True)
    torch.save(model.module.state_dict(), os.path.join(fn_args.serving_model_dir, "model.pt"))
    torch.distributed.destroy_process_group()
