"""JAX's arrays as bytes, with no pickle. Nothing here imports JAX before other code has."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, cast

import numpy as np

from tfx_flock.jsonable import JsonObject

if TYPE_CHECKING:
    import jax


def is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def to_bytes(array: jax.Array) -> tuple[JsonObject, memoryview]:
    """Of an array that is sharded over several processes, it gives this one's shards."""
    import jax

    about: JsonObject = {}
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        about["key"], array = str(jax.random.key_impl(array)), jax.random.key_data(array)
    if array.is_fully_addressable or array.is_fully_replicated:
        numbers = np.asarray(array)
    else:
        shards = {str(shard.index): np.asarray(shard.data) for shard in array.addressable_shards}
        about["shards"], numbers = list(shards), np.stack(list(shards.values()))
    about |= {"dtype": numbers.dtype.name, "shape": list(numbers.shape), "is_weak": bool(array.weak_type)}
    return about, np.ascontiguousarray(numbers).reshape(-1).view(np.uint8).data


def from_bytes(about: JsonObject, data: bytes, like: jax.Array | None = None) -> jax.Array:
    """It is placed on the devices as `like` is. Raises LookupError if its shards cannot be."""
    import jax

    shape = cast(list[int], about["shape"])
    numbers = np.frombuffer(data, jax.numpy.dtype(about["dtype"]), math.prod(shape)).reshape(shape)
    if "key" in about:
        plain = {name: each for name, each in about.items() if name != "key"}
        words = from_bytes(plain, data, jax.random.key_data(like) if is_array(like) else None)
        key = jax.random.wrap_key_data(words, impl=jax.random.key_impl(like) if is_array(like) else None)
        if str(jax.random.key_impl(key)) != about["key"]:
            raise LookupError(f"a key of the kind {about['key']} has no such key in its place")
        return key
    is_spread = like is not None and is_array(like) and len(like.sharding.device_set) > 1
    if "shards" in about:
        shards = dict(zip(cast(list[str], about["shards"]), numbers, strict=True))
        if like is None or not is_spread:
            raise LookupError("an array that was saved in shards is not sharded at restore_checkpoint")
        return jax.make_array_from_callback(like.shape, like.sharding, lambda index: shards[str(index)])
    if like is not None and is_spread and like.shape == numbers.shape:
        return jax.make_array_from_callback(like.shape, like.sharding, lambda index: numbers[index])
    return jax.numpy.asarray(numbers.item() if about["is_weak"] and not shape else numbers)
