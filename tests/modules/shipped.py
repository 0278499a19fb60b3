"""Runs the module file at `custom_config["path"]` as it is, with its randomness pinned so that runs can be compared."""

import importlib.util
import sys

import tensorflow as tf


def load(fn_args):
    spec = importlib.util.spec_from_file_location("shipped_module", fn_args.custom_config["path"])
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def read_in_order(fn_args):
    """A seeded shuffle would still depend on how many passes came before: Keras 3 makes one under most strategies."""
    read = fn_args.data_accessor.tf_dataset_factory
    fn_args.data_accessor = fn_args.data_accessor._replace(
        tf_dataset_factory=lambda files, options, schema: read(files, options._replace(shuffle=False), schema)
    )


def run_fn(fn_args):
    read_in_order(fn_args)
    module = load(fn_args)
    tf.keras.utils.set_random_seed(1)
    module.run_fn(fn_args)


def tuner_fn(fn_args):
    read_in_order(fn_args)
    result = load(fn_args).tuner_fn(fn_args)
    build = result.tuner.hypermodel.build

    def seeded_build(hp):
        tf.keras.utils.set_random_seed(1)
        return build(hp)

    result.tuner.hypermodel.build = seeded_build
    return result
