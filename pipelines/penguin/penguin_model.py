"""An ordinary TFX module file. Nothing here knows about tfx-flock."""

from __future__ import annotations

from typing import Any

import keras_tuner
import tensorflow as tf
import tensorflow_transform as tft
import tf_keras
from penguin_features import LABEL, MEASUREMENTS, SPECIES
from tfx import v1 as tfx
from tfx_bsl.public import tfxio

BATCH_SIZE = 32


def preprocessing_fn(inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    outputs = {name: tft.scale_to_z_score(tf.cast(inputs[name], tf.float32)) for name in MEASUREMENTS}
    outputs[LABEL] = tf.argmax(tf.cast(tf.equal(inputs[LABEL], SPECIES), tf.int32), axis=1)[:, tf.newaxis]
    return outputs


def dataset(fn_args: tfx.components.FnArgs, files: list[str]) -> tf.data.Dataset:
    schema = tft.TFTransformOutput(fn_args.transform_graph_path).transformed_metadata.schema
    # One seed for all workers: each then takes its own part of the same batches.
    reading = tfxio.TensorFlowDatasetOptions(batch_size=BATCH_SIZE, label_key=LABEL, shuffle_seed=1)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return fn_args.data_accessor.tf_dataset_factory(files, reading, schema).with_options(options)


def fit_arguments(fn_args: tfx.components.FnArgs, epochs: int) -> dict[str, Any]:
    return {
        "x": dataset(fn_args, fn_args.train_files),
        "steps_per_epoch": fn_args.train_steps,
        "validation_data": dataset(fn_args, fn_args.eval_files),
        "validation_steps": fn_args.eval_steps,
        "epochs": epochs,
        "verbose": 2,
    }


def build_model(hp: keras_tuner.HyperParameters) -> tf_keras.Model:
    inputs = {name: tf_keras.Input((1,), name=name) for name in MEASUREMENTS}
    hidden = tf_keras.layers.concatenate(list(inputs.values()))
    hidden = tf_keras.layers.Dense(hp.Int("units", 8, 32, step=8), activation="relu")(hidden)
    model = tf_keras.Model(inputs, tf_keras.layers.Dense(len(SPECIES), activation="softmax")(hidden))
    model.compile(
        optimizer=tf_keras.optimizers.Adam(hp.Float("learning_rate", 1e-3, 1e-1, sampling="log")),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    return model


def tuner_fn(fn_args: tfx.components.FnArgs) -> tfx.components.TunerFnResult:
    tuner = keras_tuner.RandomSearch(build_model, "val_loss", max_trials=6, seed=1, directory=fn_args.working_dir)
    return tfx.components.TunerFnResult(tuner, fit_arguments(fn_args, epochs=2))


def run_fn(fn_args: tfx.components.FnArgs) -> None:
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        model = build_model(keras_tuner.HyperParameters.from_config(fn_args.hyperparameters))
    logs = tf_keras.callbacks.TensorBoard(fn_args.model_run_dir)
    model.fit(**fit_arguments(fn_args, epochs=5), callbacks=[logs])
    model.save(fn_args.serving_model_dir, signatures=signatures(model, fn_args), save_traces=False)


def signatures(model: tf_keras.Model, fn_args: tfx.components.FnArgs) -> dict[str, Any]:
    """The served model takes raw tf.Examples, and applies the same transform as training did."""
    transform = tft.TFTransformOutput(fn_args.transform_graph_path)
    model.transform_layer = transform.transform_features_layer()
    serialized = [tf.TensorSpec([None], tf.string, name="examples")]

    def transformed(examples: tf.Tensor, names: tuple[str, ...]) -> dict[str, tf.Tensor]:
        spec = {name: transform.raw_feature_spec()[name] for name in names}
        return model.transform_layer(tf.io.parse_example(examples, spec))

    @tf.function(input_signature=serialized)
    def serve(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"probabilities": model(transformed(examples, MEASUREMENTS))}

    @tf.function(input_signature=serialized)
    def label(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"label": transformed(examples, (*MEASUREMENTS, LABEL))[LABEL]}

    return {"serving_default": serve, "label": label}
