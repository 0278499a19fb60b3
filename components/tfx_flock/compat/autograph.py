"""AutoGraph, for a step whose caller is ours and is not converted."""

from collections.abc import Callable
from typing import Any, cast

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx


def converted(function: Callable[..., Any]) -> Callable[..., Any]:
    """It is converted when it is called, although its caller is not."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return cast(Callable[..., Any], tf.__internal__.autograph.tf_convert(function, enabled))
