"""Stops AutoGraph converting tf_keras's own source, and ours.

TensorFlow exempts `keras` and forgot `tf_keras`. The conversion changes no result, and costs each
process's first `fit` about ten CPU-seconds on TensorFlow 2.16.
"""

import functools

from tensorflow.python.autograph.core import config


@functools.cache
def skip_libraries() -> None:
    config.CONVERSION_RULES = (*map(config.DoNotConvert, ("tf_keras", "tfx_flock")), *config.CONVERSION_RULES)
