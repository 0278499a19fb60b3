"""Keras 3 models that test the arithmetic of a multi-worker step. Run under a strategy, or with none."""

import os

import keras
import numpy as np
import tensorflow as tf
from witness import note

import tfx_flock

# Batches of 8, 8 and 3, and of 8 and 1: the last leaves one worker with nothing.
ROWS, VALIDATION_ROWS = 19, 9
_RANDOM = np.random.RandomState(0)
X = _RANDOM.randn(ROWS, 3).astype("float32")
TOKENS = _RANDOM.randint(0, 4, (ROWS, 5)).astype("int32")
LABELS = _RANDOM.randint(0, 2, ROWS).astype("int32")
WEIGHTS = _RANDOM.rand(ROWS).astype("float32") * 3


def dense(units, **options):
    return keras.layers.Dense(units, kernel_initializer=keras.initializers.GlorotUniform(seed=units), **options)


def classifier(loss="sparse_categorical_crossentropy", optimizer=None, layers=(), **options):
    stack = [dense(4, activation="tanh", kernel_regularizer="l2"), *layers, dense(2, activation="softmax")]
    model = keras.Sequential(stack)
    model.compile(
        optimizer or keras.optimizers.Adam(0.05), loss, metrics=["accuracy"], weighted_metrics=["accuracy"], **options
    )
    return model


def two_outputs():
    given = keras.Input((3,))
    model = keras.Model(given, {"a": dense(1, name="a")(given), "b": dense(3, name="b")(given)})
    losses = {"a": keras.losses.MeanSquaredError(reduction="sum"), "b": "mae"}
    # At one step per execution, Keras 3.16 alone weights each output's loss by whether a batch's size was traced.
    model.compile(keras.optimizers.SGD(0.01), losses, steps_per_execution=2)
    return model


def masked():
    start = keras.initializers.RandomUniform(seed=1)
    embedding = keras.layers.Embedding(4, 3, mask_zero=True, embeddings_initializer=start)
    model = keras.Sequential([keras.Input((5,), dtype="int32"), embedding, dense(4, activation="softmax")])
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


CASES = {
    "sample weights": (classifier, (X, LABELS, WEIGHTS)),
    "weighted mean and clipping": (
        lambda: classifier(
            keras.losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight"),
            keras.optimizers.SGD(0.5, global_clipnorm=0.1),
            steps_per_execution=2,
        ),
        (X, LABELS, WEIGHTS),
    ),
    "unknown length": (classifier, (X, LABELS, WEIGHTS)),
    "two outputs": (two_outputs, (X, {"a": WEIGHTS[:, None], "b": X})),
    "mask": (masked, (TOKENS, TOKENS)),
}
REFUSED = {
    "gradient_accumulation_steps": lambda: classifier(optimizer=keras.optimizers.SGD(gradient_accumulation_steps=2)),
}


def run_case(name, strategy, callbacks=()):
    build, arrays = CASES[name]
    with strategy.scope():
        model = build()
    rows = tf.data.Dataset.from_tensor_slices(arrays)
    # As files have. One process keeps the length: without it, Keras counts the step that finds no batch.
    if name == "unknown length" and strategy.num_replicas_in_sync > 1:
        rows = rows.filter(lambda *_: True)
    validation = rows.take(VALIDATION_ROWS).batch(8)
    history = model.fit(
        rows.batch(8), validation_data=validation, epochs=2, callbacks=list(callbacks), verbose=0
    ).history
    result = {f"{key} {epoch}": value for key, values in history.items() for epoch, value in enumerate(values)}
    result |= {
        f"evaluate {key}": value for key, value in model.evaluate(validation, return_dict=True, verbose=0).items()
    }
    result |= {f"weight {n}": v for n, v in enumerate(np.concatenate([np.ravel(w) for w in model.get_weights()]))}
    result["iterations"] = model.optimizer.iterations.numpy()
    result["predicted"] = tf.nest.flatten(model.predict(arrays[0], verbose=0))[0].ravel()[-1]
    return model, {key: float(value) for key, value in result.items()}


def endless_then_uneven(strategy):
    """The loss of rows 0 to 5, of which one worker holds five, after a call on data that never ends."""

    def rows(numbers):
        column = tf.constant(numbers, tf.float32)[:, None]
        return tf.data.Dataset.from_tensor_slices((column, column)).batch(2)

    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile(loss="mae")
    shards = [[0, 1, 2, 3, 4], [5]]
    endless = strategy.distribute_datasets_from_function(lambda _: rows([0, 1, 2]).repeat())
    uneven = strategy.distribute_datasets_from_function(lambda context: rows(shards[context.input_pipeline_id]))
    model.evaluate(endless, steps=1, verbose=0)
    return model.evaluate(uneven, steps=9, verbose=0)


def run_fn(fn_args):
    config = fn_args.custom_config
    strategy, name = tf.distribute.MultiWorkerMirroredStrategy(), tfx_flock.cluster.current().name
    for case in CASES:
        model, result = run_case(case, strategy)
        note(config, "case", name=name, case=case, result=result)
    model.export(fn_args.serving_model_dir)
    note(config, "uneven", loss=endless_then_uneven(strategy))
    for word, build in REFUSED.items():
        with strategy.scope():
            refused = build()
        try:
            refused.fit(X, LABELS, verbose=0)
        except tfx_flock.ConfigError as error:
            note(config, "refused", word=word, message=str(error))
    for folder in ("one", "many"):
        rows = tfx_flock.training.dataset(os.path.join(config["records"], folder, "*"), 4, shuffle_buffer=5)
        seen = [
            int(record)
            for batch in strategy.experimental_distribute_dataset(rows)
            for record in strategy.experimental_local_results(batch)[0].numpy()
        ]
        note(config, "read", folder=folder, seen=seen)
