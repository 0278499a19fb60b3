"""Gives a model of either Keras a step that spans workers, or says why it cannot have one.

Upstream, Keras 3 fails on `PerReplica` values, and both Kerases average each replica's own mean, which is wrong when
replicas hold different numbers of rows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from tfx_flock.compat import table
from tfx_flock.compat.names import DataParallel, DataParallelKeras3
from tfx_flock.compat.patching import patched
from tfx_flock.errors import ConfigError
from tfx_flock.frameworks.keras import variables
from tfx_flock.frameworks.tensorflow import workers
from tfx_flock.frameworks.tensorflow.data_parallel import NO_PARAMETER_SERVERS, rows
from tfx_flock.frameworks.tensorflow.data_parallel.distributed_step import DistributedStep, StepFunction

Method = Callable[..., object]


def refuse_or_call(
    patches: table.Patches, original: Method, model: keras.Model, *args: object, **kwargs: object
) -> object:
    if reason := _refusal(patches, model):
        raise ConfigError(f"Keras 3 cannot give the right result here: {reason}.")
    return original(model, *args, **kwargs)


def _refusal(patches: table.Patches, model: keras.Model) -> str | None:
    if isinstance(model.distribute_strategy, tf.distribute.ParameterServerStrategy):
        return NO_PARAMETER_SERVERS
    if not workers.spanned_by(model.distribute_strategy):
        return None
    if problem := patches.problem(table.DATA_PARALLEL_KERAS):
        return f"{problem}. Install a tested Keras, or use tf_keras or one worker"
    optimizer = getattr(model, "optimizer", None)
    for variable in (*model.weights, *getattr(optimizer, "variables", ())):
        if not model.distribute_strategy.extended.variable_created_in_scope(variable.value):
            return f"{variable.path} was made outside the strategy's scope. Build and compile the model inside it"
    if stateful := [layer.name for layer in variables.layers(model) if getattr(layer, "stateful", False)]:
        return f"the stateful layer {stateful[0]} needs every row of each batch. Use one worker"
    if getattr(getattr(optimizer, "inner_optimizer", optimizer), "gradient_accumulation_steps", None):
        return "gradient_accumulation_steps does not work across workers. Use a larger batch instead"
    return None


def most_batches(original: Callable[..., int | None], adapter: object) -> int | None:
    """Workers that make their own datasets must take the same number of steps, or they wait for each other."""
    own, dataset = original(adapter), DataParallelKeras3.adapted_dataset.of(adapter)
    if not isinstance(dataset, DataParallelKeras3.own_datasets.get()):
        return own
    peers = workers.spanned_by(DataParallelKeras3.dataset_strategy.of(dataset))
    counts = peers.all_gather(int, -1 if own is None else own) if peers else [-1 if own is None else own]
    return None if min(counts) < 0 else max(counts)


def build_from_spec(original: Method, model: keras.Model, iterator: object = None, data_batch: object = None) -> None:
    """Upstream takes a batch for this, which a generator then lacks, and which moves a shuffle on."""
    if iterator is None or not workers.spanned_by(model.distribute_strategy):
        original(model, iterator=iterator, data_batch=data_batch)
    elif not model.run_eagerly:  # Or else its losses and metrics may not be traceable.
        spec = rows.of_one_replica(DataParallelKeras3.epoch_dataset.of(iterator).element_spec)
        batch = tf.nest.map_structure(lambda leaf: leaf if hasattr(leaf, "shape") else None, spec)
        with contextlib.suppress(RuntimeError):  # A model with a step of its own need have no `call`.
            original(model, data_batch=batch)


def predict_locally(original: Method, model: keras.Model, *args: object, **kwargs: object) -> object:
    """Each worker holds the whole model, so each can predict every row without its peers."""
    if not workers.spanned_by(model.distribute_strategy):
        return original(model, *args, **kwargs)
    if tf.distribute.has_strategy():
        raise ConfigError("Keras 3 cannot `predict` inside a multi-worker scope. Call it after the `with` block.")
    with patched(model, DataParallelKeras3.strategy.name, None):
        return original(model, *args, **kwargs)


def make_keras_function(original: Method, model: keras.Model, function: StepFunction) -> object:
    if not (peers := workers.spanned_by(model.distribute_strategy)):
        return original(model, function)
    step = DistributedStep(model, peers, function, autograph=False)

    def run(iterator: Iterator[rows.Batch]) -> object:
        if not isinstance(iterator, tf.distribute.DistributedIterator):  # From `train_on_batch`.
            batch = tf.data.Dataset.from_tensors(tf.nest.map_structure(_as_tensor, next(iterator)))
            return step(iter(model.distribute_strategy.experimental_distribute_dataset(batch)), 1)
        return step(iterator, model.steps_per_execution)

    return run


def _as_tensor(leaf: object) -> object:
    is_double = getattr(leaf, "dtype", None) == "float64"
    return tf.cast(leaf, keras.config.floatx()) if is_double else leaf


def make_tf_keras_function(name: str, original: Method, model: keras.Model, force: bool = False) -> object:
    if not (peers := workers.spanned_by(model.distribute_strategy)):
        return original(model, force)
    if force or getattr(model, f"{name}_function") is None:
        counter = (DataParallel.train_counter if name == "train" else DataParallel.test_counter).of(model)
        step = DistributedStep(model, peers, getattr(model, f"{name}_step"), autograph=True, counter=counter)
        # As upstream, which reads the count only once in this case.
        is_one = variables.steps_per_execution(model) == 1 and not model.autotune_steps_per_execution
        setattr(
            model,
            f"{name}_function",
            lambda iterator: step(iterator, 1 if is_one else variables.steps_per_execution(model)),
        )
    return getattr(model, f"{name}_function")
