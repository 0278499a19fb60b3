"""The base of both executors."""

from __future__ import annotations

from collections.abc import Sequence

from tfx.dsl.components.base import base_executor

from tfx_flock.launch.component import LISTENERS
from tfx_flock.launch.step import Step
from tfx_flock.tracking import listener
from tfx_flock.tracking.listener import Listener


class Executor(base_executor.BaseExecutor):  # type: ignore[misc]
    """An executor that keeps the context that TFX gives, and may have listeners beside those in its properties."""

    def __init__(
        self, context: base_executor.BaseExecutor.Context | None = None, listeners: Sequence[Listener] = ()
    ) -> None:
        super().__init__(context)
        self.context, self._listeners = context, listener.checked(listeners)

    def listeners_of(self, step: Step) -> list[Listener]:
        return [*self._listeners, *listener.decode(step.text(LISTENERS), step.say)]
