"""Training on several workers over slow links, beside plain MultiWorkerMirroredStrategy. It is a module file too."""

import importlib
import json
import os
import time

import numpy as np
import tensorflow as tf
from tensorflow.python.data.experimental.ops.testing import sleep
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.public import tfxio

from benchmarks import contestants, links, workloads
from tfx_flock import Replicas, cluster
from tfx_flock.processes import resources

KERASES = ("keras", "tf_keras")
COMPARED, BOUND = ("tabular", "images", "embedding"), ("input", "computing")
FILES, BATCH, IMAGES_IN_A_BATCH, WORDS = 8, 256, 32, 1_000_000
SECONDS_FOR_A_ROW = {"tabular": 0.0002, "embedding": 0.0002, "computing": 0.004, "input": 0}
"""Of computing."""
READING_SECONDS = 0.004
"""For an image, and for a row of the job that is bound by input."""


def write_files(folder):
    draw = np.random.default_rng(0)
    for number in range(FILES):
        with tf.io.TFRecordWriter(f"{folder}/rows-{number}.gz", "GZIP") as writer:
            for _ in range(2000):
                example = tf.train.Example()
                example.features.feature["x"].float_list.value.extend(draw.random(32))
                example.features.feature["words"].int64_list.value.extend(draw.integers(WORDS, size=8))
                writer.write(example.SerializeToString())
        with tf.io.TFRecordWriter(f"{folder}/images-{number}") as writer:
            for shade in range(20):
                writer.write(tf.io.encode_jpeg(np.full((160, 160, 3), shade, "uint8")).numpy())


def rows(folder, name):
    """What `data_accessor.tf_dataset_factory` gives."""
    features = [
        {"name": each, "type": kind, "presence": {"min_fraction": 1}, "shape": {"dim": [{"size": size}]}}
        for each, kind, size in (("x", "FLOAT", 32), ("words", "INT", 8))
    ]
    schema = schema_pb2.Schema(feature=features)
    source = tfxio.TFExampleRecord(f"{folder}/rows-*", schema=schema, telemetry_descriptors=["benchmark"])
    batches = source.TensorFlowDataset(tfxio.TensorFlowDatasetOptions(BATCH, shuffle_buffer_size=1000))
    return batches.map(lambda batch: (batch[name], batch["x"][:, :1]))


def images(folder):
    def decode(jpeg):
        return tf.cast(tf.ensure_shape(tf.io.decode_jpeg(jpeg, 3), (160, 160, 3)), tf.float32) / 255, 1.0

    files = tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(f"{folder}/images-*"))).repeat()
    return files.apply(sleep(int(READING_SECONDS * 1e6))).map(decode).batch(IMAGES_IN_A_BATCH).prefetch(2)


def task(K, kind, folder):
    """Its layers and its data."""

    def pause(count):
        time.sleep(count * SECONDS_FOR_A_ROW[kind])
        return np.float32(1)

    class Computing(K.layers.Layer):
        def call(self, x):
            return x * tf.ensure_shape(tf.numpy_function(pause, [tf.shape(x)[0]], tf.float32), [])

    layers = K.layers
    if kind == "images":
        return [K.Input((160, 160, 3)), layers.Cropping2D(76), layers.Flatten()], images(folder)
    if kind == "embedding":
        table = layers.Embedding(WORDS, 32)
        return [K.Input((8,), dtype="int64"), table, layers.Flatten(), Computing()], rows(folder, "words")
    data = rows(folder, "x")
    data = data.apply(sleep(int(BATCH * READING_SECONDS * 1e6))) if kind == "input" else data
    return [K.Input((32,)), layers.Dense(64, "relu"), layers.Dense(64, "relu"), Computing()], data


def train(config, rank):
    K, size, marks = importlib.import_module(config["keras"]), len(config["namespaces"]), []
    links.enter(config["namespaces"][rank])
    hosts = [f"{links.address(number)}:2222" for number in range(size)]
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": hosts}, "task": {"type": "worker", "index": rank}})
    strategy = tf.distribute.MultiWorkerMirroredStrategy() if size > 1 else tf.distribute.get_strategy()

    def mark(*_):
        marks.append((time.monotonic(), links.sent_bytes()))

    for kind in config["kinds"]:
        with strategy.scope():
            layers, data = task(K, kind, config["files"])
            model = K.Sequential([*layers, K.layers.Dense(1)])
            model.compile("sgd", "mse")
        steps, callbacks = 12 if kind in BOUND else 40, [K.callbacks.LambdaCallback(on_epoch_end=mark)]
        model.fit(data, steps_per_epoch=steps, epochs=4, callbacks=callbacks, verbose=0)
        seconds, sent = np.subtract(marks[-1], marks[-4]) / (3 * steps)  # The first epoch traces.
        workloads.dump(config, kind, seconds=seconds, sent=sent)


def run_fn(fn_args):
    own = cluster.current()
    train(fn_args.custom_config, own.index + (not own.is_chief))
    os.makedirs(fn_args.serving_model_dir, exist_ok=True)
    with open(os.path.join(fn_args.serving_model_dir, "model"), "w") as file:
        file.write("Only its times are wanted.")


def _measure(side, size, kinds):
    step, found = contestants.fresh(), {}
    write_files(step.root)
    with links.network(size) as namespaces:
        config = {"namespaces": namespaces, "kinds": kinds, "files": str(step.root)}
        if side in KERASES:
            replicas = Replicas(workers=size, checkpoint_every=1000)  # By time alone, as an epoch here is seconds long.
            step.train("unused", replicas, {"module_file": __file__}, keras=side, **config)
        else:
            config |= {"notes": str(step.notes), "keras": "tf_keras"}
            threads = resources.divide(size, len(os.sched_getaffinity(0)), [], os.environ)[0]  # As our workers get.
            contestants.run_all(train, [(config, rank) for rank in range(size)], threads)
    for kind in kinds:
        found[f"{side} {size} {kind} ms"] = 1000 * max(each["seconds"] for each in step.noted(kind))
        found[f"{side} {size} {kind} KB"] = sum(each["sent"] for each in step.noted(kind)) / 1000
    return found


def slow_links():
    runs = [_measure(side, size, COMPARED) for size in (2, 4) for side in ("plain", *KERASES)]
    return {name: value for run in runs for name, value in run.items()}


def speed_up():
    runs = [_measure(side, size, BOUND) for side in KERASES for size in (1, 4)]
    return {name: value for run in runs for name, value in run.items()}
