"""Counts how often one epoch uses each row, for each way of feeding `fit`.

Row n is one-hot and the loss is linear, so weight n ends as the number of times that row n was used.
The datasets are made before the strategy, as in TFX's examples.
"""

import importlib
import random

import numpy as np
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.public import tfxio
from witness import save_result

ROWS, BATCH = 96, 48
X, Y = np.eye(ROWS, dtype="float32"), np.ones((ROWS, 1), "float32")


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def in_random_order():
    order = random.sample(range(ROWS), ROWS)
    for start in range(0, ROWS, BATCH):
        yield X[order[start : start + BATCH]], Y[:BATCH]


def from_accessor(fn_args, files):
    schema = schema_pb2.Schema()
    schema.feature.add(name="x", type=schema_pb2.INT, presence={"min_fraction": 1}).shape.dim.add(size=1)
    options = tfxio.TensorFlowDatasetOptions(batch_size=BATCH)
    batches = fn_args.data_accessor.tf_dataset_factory(files, options, schema).repeat()
    batches = batches.map(lambda batch: (tf.one_hot(batch["x"][:, 0], ROWS), tf.ones_like(batch["x"], tf.float32)))
    return {"x": batches, "steps_per_epoch": ROWS // BATCH}


def inputs(K, fn_args):
    class Reshuffled(K.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.batches = list(in_random_order())

        def __len__(self):
            return len(self.batches)

        def __getitem__(self, index):
            return self.batches[index]

    return {
        "arrays": {"x": X, "y": Y, "batch_size": BATCH},
        "arrays shuffled by NumPy": {"x": np.random.permutation(X), "y": Y, "batch_size": BATCH, "shuffle": False},
        "unseeded shuffle": {"x": rows().shuffle(ROWS).batch(BATCH)},
        "unknown length": {"x": rows().shuffle(ROWS).filter(lambda *_: True).batch(BATCH)},
        "no sample weight": {"x": rows().batch(BATCH).map(lambda x, y: (x, y, None))},
        "generator": {"x": in_random_order()},
        "sequence": {"x": Reshuffled()},
        "accessor, one file": from_accessor(fn_args, fn_args.eval_files),
        "accessor, uneven files": from_accessor(fn_args, fn_args.train_files),
    }


def counting_model(K):
    model = K.Sequential([K.Input((ROWS,)), K.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(K.optimizers.SGD(float(BATCH)), lambda y, predicted: -(y * predicted)[:, 0])
    return model


def custom_loops(strategy):
    """Every replica's share of sparse, ragged and string features, through each way of iterating."""

    def features(n):
        words = tf.RaggedTensor.from_row_lengths(tf.strings.as_string(tf.repeat(n, n % 3)), n % 3)
        return {"n": n, "words": words, "sparse": tf.sparse.from_dense(tf.one_hot(n, ROWS))}

    def count(batch):
        numbers = tf.strings.to_number(batch["words"].flat_values, tf.int64)
        from_words = tf.reduce_sum(tf.one_hot(numbers, ROWS), 0)
        expected_words = tf.reduce_sum(tf.one_hot(tf.repeat(batch["n"], batch["n"] % 3), ROWS), 0)
        return tf.reduce_sum(tf.sparse.to_dense(batch["sparse"]), 0) + from_words - expected_words

    def uses(batch):
        return strategy.reduce("SUM", strategy.run(count, args=(batch,)), axis=None)

    @tf.function
    def in_graph(dataset):
        total = tf.zeros([ROWS])
        for batch in dataset:
            total += tf.ensure_shape(uses(batch), [ROWS])
        return total

    dataset = strategy.experimental_distribute_dataset(
        tf.data.Dataset.range(ROWS).shuffle(ROWS).batch(19).map(features)
    )
    iterator, step = iter(dataset), tf.function(lambda iterator: uses(next(iterator)))
    return {
        "Python loop": sum(uses(batch) for batch in dataset),
        "traced loop": in_graph(dataset),
        "traced steps": sum(step(iterator) for _ in range(6)),
    }


def run_fn(fn_args):
    K = importlib.import_module(fn_args.custom_config["keras"])
    fits = inputs(K, fn_args)
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    result = custom_loops(strategy) if K.__name__ == "keras" else {}
    for name, arguments in fits.items():
        with strategy.scope():
            model = counting_model(K)
        model.fit(**arguments, verbose=0)
        result[name] = model.get_weights()[0].ravel()
    with strategy.scope():
        model = counting_model(K)
    for x, y in in_random_order():
        model.train_on_batch(x, y)
    save_result(fn_args, {**result, "train_on_batch": model.get_weights()[0].ravel()})
