"""Reads TFRecords so that each record reaches exactly one worker, whatever the files are like."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from tfx_flock import cluster
from tfx_flock.errors import ConfigError, DataError
from tfx_flock.inputs import checks, tfrecords
from tfx_flock.storage.location import Location

if TYPE_CHECKING:
    import tensorflow as tf

_EMPTY_BELOW_BYTES = 1024


def dataset(
    files: str | Sequence[str],
    batch_size: int,
    *,
    features: Mapping[str, object] | None = None,
    label: str | None = None,
    shuffle_buffer: int = 0,
    seed: int = 0,
) -> tf.data.Dataset:
    """One pass over TFRecord files, for `model.fit` or `strategy.experimental_distribute_dataset`.

    The compression is read from the files' contents. Workers divide the files between them, or the
    rows of each batch if there are fewer files than workers.

    Args:
        files: paths or patterns, such as `fn_args.train_files`.
        batch_size: the global batch, over all workers.
        features: a spec for `tf.io.parse_example`. Without it, batches hold serialised records.
        label: a key of `features`. With it, batches are `(features, label)` pairs.
        shuffle_buffer: how many records to shuffle among, or 0 to keep their order.
        seed: for the shuffle. It must be the same on every worker.
    """
    import tensorflow as tf

    if label is not None and label not in (features or {}):
        raise ConfigError(f"dataset(label={label!r}): it must be one of the features, {list(features or {})}.")
    patterns = [files] if isinstance(files, str) else list(files)
    found = [Location.of(path) for path in sorted({path for pattern in patterns for path in tf.io.gfile.glob(pattern)})]
    with ThreadPoolExecutor(16) as pool:
        full = [file for file, is_empty in zip(found, pool.map(_is_empty, found), strict=True) if not is_empty]
    if not full:
        raise DataError(f"{patterns} matches no file that holds records.")
    batches = tf.data.TFRecordDataset([file.uri for file in full], _compression(full))
    if shuffle_buffer:
        batches = batches.shuffle(shuffle_buffer, seed)
    batches = batches.batch(batch_size)

    def parse(batch: tf.Tensor) -> object:
        parsed = tf.io.parse_example(batch, features)
        return parsed if label is None else ({name: v for name, v in parsed.items() if name != label}, parsed[label])

    options, policies = tf.data.Options(), tf.data.experimental.AutoShardPolicy
    options.experimental_distribute.auto_shard_policy = (
        policies.FILE if len(full) >= cluster.current().size else policies.DATA
    )
    return (batches.map(parse) if features else batches).prefetch(tf.data.AUTOTUNE).with_options(options)


def _is_empty(file: Location) -> bool:
    return file.size() < _EMPTY_BELOW_BYTES and tfrecords.inspect(file, _EMPTY_BELOW_BYTES).is_empty


def _compression(files: list[Location]) -> str:
    examples = {tfrecords.compression_of(file): file for file in checks.spread(files)}
    if len(examples) > 1:
        mixed = " and ".join(f"{file} is {kind}" for kind, file in examples.items())
        raise DataError(f"{mixed}. Write all the shards the same way, or read them as separate datasets.")
    return next(iter(examples)).replace(tfrecords.UNCOMPRESSED, "")
