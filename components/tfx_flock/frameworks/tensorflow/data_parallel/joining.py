"""TensorFlow refuses a multi-worker strategy once any op has run, and TFX's examples make their datasets first."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from tfx_flock.compat.names import Runtime
from tfx_flock.compat.patching import wrapping
from tfx_flock.compat.table import Patches
from tfx_flock.frameworks.tensorflow import workers

_KEYS_PER_WORKER = 1000


@contextlib.contextmanager
def install(
    _patches: Patches, is_wanted: Callable[[], bool], on_joined: Callable[[], None], on_step: Callable[[], None]
) -> Iterator[None]:
    """Joins the cluster in `TF_CONFIG` just before this process's first op, if that `is_wanted` by then.

    Any sooner, and user code could no longer configure its devices and threads.
    `on_step` hears of each function that runs under a multi-worker strategy.
    """

    def start(original: Callable[..., None], runtime: object) -> None:
        until_first_op.close()
        if is_wanted() and not Runtime.has_started.of(runtime) and not Runtime.leader.of(runtime):
            with Runtime.eager_mode.get()():
                strategy = tf.distribute.MultiWorkerMirroredStrategy()
            # Code that makes no such strategy should see this machine alone, as it would have.
            own = _task_of(strategy.extended.worker_devices[0])
            Runtime.devices.set_on(
                runtime, [each for each in Runtime.devices.of(runtime) if _task_of(each.name) == own]
            )
            rank = joined.rank if (joined := workers.spanned_by(strategy)) else 0
            undo.enter_context(Runtime.first_key.patched(_KEYS_PER_WORKER * (1 + rank)))
        original(runtime)
        on_joined()

    def run(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        on_step()
        return original(*args, **kwargs)

    with contextlib.ExitStack() as undo, contextlib.ExitStack() as until_first_op:
        until_first_op.enter_context(Runtime.start.wrapping(start))
        undo.enter_context(Runtime.start_server.wrapping(_only_once))
        undo.enter_context(wrapping(tf.distribute.MultiWorkerMirroredStrategy, "run", run))
        yield


def join() -> None:
    """Blocks until all have joined. A process that ran no op must call it, as its peers may be waiting."""
    tf.config.list_logical_devices()


def _task_of(device: str) -> tuple[str, int]:
    spec = tf.DeviceSpec.from_string(device)
    return spec.job, spec.task


def _only_once(original: Callable[..., None], runtime: object, server: object) -> None:
    """Starting the server again would invalidate the tensors and datasets made so far."""
    if Runtime.server.of(runtime) is None:
        original(runtime, server)
