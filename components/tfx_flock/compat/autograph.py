"""Stops AutoGraph converting tf_keras's own source.

TensorFlow exempts `keras` and forgot `tf_keras`. The conversion changes no result, and costs each
process's first `fit` about ten CPU-seconds on TensorFlow 2.16.
"""

from tensorflow.python.autograph.core import config


def skip_tf_keras() -> None:
    rule = config.DoNotConvert("tf_keras")
    config.CONVERSION_RULES = (rule, *config.CONVERSION_RULES)
