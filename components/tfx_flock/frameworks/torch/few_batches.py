"""Cuts each pass over a shuffled `DataLoader` down to a few batches, for a rehearsal."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from tfx_flock.compat.patching import Patch, wrapping


def install(batches: int, on_cut: Callable[[], None]) -> Patch:
    """One in order is left whole, as its predictions may be compared with all of the labels."""
    from torch.utils import data

    shufflers = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler, data.DistributedSampler)

    def iterate(original: Callable[..., Iterator[object]], loader: data.DataLoader[object]) -> Iterator[object]:
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if not (isinstance(sampler, shufflers) and getattr(sampler, "shuffle", True)):
            return original(loader)
        on_cut()
        return itertools.islice(original(loader), batches)

    return wrapping(data.DataLoader, "__iter__", iterate)
