"""Notes the op that made each dataset, so that a dataset can be made again with one part changed.

The functions and tables of the copy are those of the original: no user code runs again.
"""

from __future__ import annotations

import dataclasses
import functools
import gc
import inspect
import random
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import tensorflow as tf

from tfx_flock.compat.names import DatasetOps
from tfx_flock.compat.patching import Patch, together, wrapping

Variant: TypeAlias = tf.Tensor
"""The tensor that holds a dataset."""

_MAKER = re.compile(r"(?!experimental_)(?:legacy_)?(?:parallel_)?(\w+)_dataset(?:_v\d)?")
_KEEP_ROWS = ("cache", "snapshot")
_NOTE = "tfx_flock_op"
_ops_without_seed = 0


@dataclasses.dataclass(frozen=True)
class Op:
    """One call of an op that makes a dataset."""

    kind: str
    """Such as "map" or "batch", whatever its version and whether or not it is parallel."""
    function: Callable[..., Variant]
    arguments: dict[str, tf.Tensor]
    has_no_seed: bool = False
    """Whether its seeds are ours, as the user gave none."""

    @property
    def input(self) -> Variant:
        return self.arguments.get("input_dataset")

    @property
    def is_reshuffled(self) -> bool:
        return bool(self.arguments.get("reshuffle_each_iteration"))

    def again(self, **changes: object) -> Variant:
        changed = dataclasses.replace(self, arguments=self.arguments | changes)
        variant = self.function(**changed.arguments)
        setattr(variant, _NOTE, changed)
        return variant


def install(seeds: random.Random) -> Patch:
    """Datasets that draw with no seed get one from `seeds`, which the rest of TensorFlow does not see."""
    patches = []
    for module in (DatasetOps.core.get(), DatasetOps.experimental.get()):
        for name, function in vars(module).items():
            if (match := _MAKER.fullmatch(name)) and "output_shapes" in (
                given := inspect.signature(function)
            ).parameters:
                patches.append(wrapping(module, name, functools.partial(_make, match[1], given, seeds)))
    return together(*patches)


def _make(
    kind: str,
    signature: inspect.Signature,
    seeds: random.Random,
    original: Callable[..., Variant],
    *args: object,
    **kwargs: object,
) -> Variant:
    global _ops_without_seed
    if not tf.executing_eagerly() or kind == "reduce":
        return original(*args, **kwargs)
    op = Op(kind, original, dict(signature.bind(*args, **kwargs).arguments))
    if "seed" not in op.arguments or op.arguments["seed"] or op.arguments["seed2"]:
        return op.again()
    if "buffer_size" in op.arguments and op.arguments["buffer_size"] == 1:
        return op.again()  # A common way to switch a shuffle off.
    if op.input is not None and tf.raw_ops.DatasetCardinality(input_dataset=op.input) == 1:
        return op.again()  # One element, such as the name of the only file, has one order.
    _ops_without_seed += 1
    return dataclasses.replace(op, has_no_seed=True).again(**_drawn(seeds))


def maker(made: tf.data.Dataset | Variant | None) -> Op | None:
    variant = tf.data.experimental.to_variant(made) if isinstance(made, tf.data.Dataset) else made
    return getattr(variant, _NOTE, None)


def chain(variant: Variant) -> Iterator[Op]:
    """From its last op back to the first, or to one with several inputs."""
    while op := maker(variant):
        yield op
        variant = op.input


def reshuffled(variant: Variant, seeds: random.Random, in_order: bool = False, until: str = "") -> Variant:
    """With new seeds where the order has none, back to an op of the kind `until`.

    With `in_order`, no op may give what happens to be ready first.
    """
    op = maker(variant)
    if op is None or op.kind in _KEEP_ROWS or op.kind == until:
        return variant
    is_users_order = op.is_reshuffled and not op.has_no_seed
    if is_users_order and in_order and not _new_inputs(op, lambda each: reshuffled(each, random.Random(0))):
        return variant  # Another shuffle with the same seed may have to keep in step with this one.
    changes = _new_inputs(op, lambda each: reshuffled(each, seeds, in_order, until))
    if in_order and op.arguments.get("deterministic") == "false":
        changes["deterministic"] = "true"
    if op.is_reshuffled and (changes or op.has_no_seed):
        changes |= _drawn(seeds)
    return op.again(**changes) if changes else variant


def reshuffle(datasets: Iterable[object] | None, seeds: random.Random, until: str = "") -> None:
    """In place, so that they do not repeat the orders of another process. None stands for all that there are."""
    if not _ops_without_seed:
        return
    for each in gc.get_objects() if datasets is None else datasets:
        if issubclass(type(each), tf.data.Dataset) and (variant := DatasetOps.variant.of(each, None)) is not None:
            DatasetOps.variant.set_on(each, reshuffled(variant, seeds, until=until))


def independent(variant: Variant) -> Variant:
    """The same rows. Reading them moves no shuffle of the original on, and fills none of its caches."""
    if (op := maker(variant)) is None:
        return variant
    return independent(op.input) if op.kind in _KEEP_ROWS else op.again(**_new_inputs(op, independent))


def _new_inputs(op: Op, change: Callable[[Variant], Variant]) -> dict[str, object]:
    changes = {}
    for name, old in op.arguments.items():
        if name.endswith(("dataset", "datasets")):
            new = tf.nest.map_structure(change, old)
            if any(a is not b for a, b in zip(tf.nest.flatten(old), tf.nest.flatten(new), strict=True)):
                changes[name] = new
    return changes


def _drawn(seeds: random.Random) -> dict[str, object]:
    return {name: tf.constant(seeds.randrange(1, 2**31), tf.int64) for name in ("seed", "seed2")}
