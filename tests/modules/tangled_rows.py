"""Datasets that go wrong when workers divide them carelessly. Each case gives a number that no order changes."""

import os
import random
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from witness import save_result

Dataset = tf.data.Dataset


def files(folder, *groups):
    """Each worker writes the same ones."""
    paths = [str(folder / f"{number}.txt") for number in range(len(groups))]
    folder.mkdir(parents=True, exist_ok=True)
    for path, lines in zip(paths, groups, strict=True):
        with tempfile.NamedTemporaryFile("w", dir=folder.parent, delete=False) as file:
            file.writelines(f"{line}\n" for line in lines)
        os.replace(file.name, path)
    return paths


def steps(strategy, dataset, most=None):
    distributed = strategy.experimental_distribute_dataset(dataset) if isinstance(dataset, Dataset) else dataset
    return [strategy.gather(batch, 0).numpy() for batch, _ in zip(distributed, range(most or 999), strict=False)]


def used(strategy, dataset, most=None):
    return np.concatenate(steps(strategy, dataset, most))


def first_digit(line):
    return tf.strings.to_number(tf.strings.substr(line, 0, 1))


def two_views_of_a_batch(strategy, _folder):
    views = Dataset.range(64).shuffle(64).batch(8).map(lambda rows: tf.concat([rows, rows], 0))
    return sum(np.abs(each[:8] - each[8:]).sum() for each in steps(strategy, views))


def labels_by_place(strategy, _folder):
    labels = Dataset.range(32).shuffle(32).batch(8).map(lambda rows: tf.range(tf.size(rows)))
    return used(strategy, labels)


def shuffled_inside_each_batch(strategy, _folder):
    return np.sort(used(strategy, Dataset.range(40).shuffle(40).batch(16).map(tf.random.shuffle)))


def shuffle_that_is_switched_off(strategy, _folder):
    return used(strategy, Dataset.range(16).shuffle(1).map(lambda row: row + 1).batch(4))


def pairs_with_one_seed(strategy, _folder):
    left = Dataset.range(32).map(tf.identity, num_parallel_calls=1, deterministic=False).shuffle(32, seed=3)
    pairs = Dataset.zip((left, Dataset.range(32).shuffle(32, seed=3)))
    return used(strategy, pairs.map(tf.subtract).batch(8))


def counting_in_a_map(strategy, _folder):
    count = tf.Variable(0, dtype=tf.int64)
    return np.sort(used(strategy, Dataset.range(32).shuffle(32).map(lambda _: count.assign_add(1)).batch(8)))


def iterator_in_a_map(strategy, _folder):
    others = iter(Dataset.range(999))
    return used(strategy, Dataset.range(32).map(lambda row: row - others.get_next()).batch(8))


def files_of_long_and_short_rows(strategy, folder):
    lines = tf.data.TextLineDataset(files(folder, ["1" + "x" * 38] * 100, ["0" + "x" * 8] * 400))
    return used(strategy, lines.shuffle(500).map(first_digit).repeat().batch(25), 20).mean()


def files_that_are_filtered(strategy, folder):
    def read(name):
        return tf.data.TextLineDataset(name).filter(lambda line: line != "9")

    lines = Dataset.from_tensor_slices(files(folder, [1] * 20 + [9] * 80, [0] * 100)).interleave(read)
    return used(strategy, lines.shuffle(200).repeat().map(first_digit).batch(20), 6).mean()


def folders_of_files(strategy, folder):
    days = [str(Path(files(folder / str(digit), [digit] * rows)[0]).parent) for digit, rows in ((1, 10), (0, 90))]
    lines = Dataset.from_tensor_slices(days).interleave(
        lambda day: tf.data.TextLineDataset(tf.io.matching_files(day + "/*.txt"))
    )
    return used(strategy, lines.shuffle(100).repeat().map(first_digit).batch(25), 4).mean()


def repeated_rows(strategy, dataset):
    """Whether most are: independent draws from so many repeat a row only by rare chance."""
    rows = used(strategy, dataset, 5)
    return len(set(rows)) < 0.75 * len(rows)


def own_datasets(strategy, _folder):
    datasets = strategy.distribute_datasets_from_function(lambda _: Dataset.range(9999).shuffle(9999).batch(4))
    return repeated_rows(strategy, datasets)


def own_generators(strategy, _folder):
    def draws():
        while True:
            yield [np.random.randint(10**9), np.random.randint(10**9), random.randrange(10**9), random.randrange(10**9)]

    datasets = strategy.distribute_datasets_from_function(lambda _: Dataset.from_generator(draws, tf.int64, [4]))
    return repeated_rows(strategy, datasets)


def sharding_switched_off(strategy, _folder):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return repeated_rows(strategy, Dataset.range(9999).shuffle(9999).batch(8).with_options(options))


def own_shards(strategy, _folder):
    def shard(context):
        return Dataset.range(32).shuffle(32).shard(context.num_input_pipelines, context.input_pipeline_id).batch(4)

    return np.sort(used(strategy, strategy.distribute_datasets_from_function(shard)))


def own_shards_of_a_seeded_order(strategy, _folder):
    def shard(context):
        order = np.random.permutation(32)[context.input_pipeline_id :: context.num_input_pipelines]
        return Dataset.from_tensor_slices(order).batch(4)

    np.random.seed(1)
    return np.sort(used(strategy, strategy.distribute_datasets_from_function(shard)))


CASES = [
    two_views_of_a_batch,
    labels_by_place,
    shuffled_inside_each_batch,
    shuffle_that_is_switched_off,
    pairs_with_one_seed,
    counting_in_a_map,
    iterator_in_a_map,
    files_of_long_and_short_rows,
    files_that_are_filtered,
    folders_of_files,
    own_datasets,
    own_generators,
    sharding_switched_off,
    own_shards,
    own_shards_of_a_seeded_order,
]


def run_fn(fn_args):
    is_alone = "TF_CONFIG" not in os.environ
    strategy = tf.distribute.get_strategy() if is_alone else tf.distribute.MultiWorkerMirroredStrategy()
    notes = Path(fn_args.custom_config["notes"])
    save_result(fn_args, {case.__name__: case(strategy, notes / case.__name__) for case in CASES})
