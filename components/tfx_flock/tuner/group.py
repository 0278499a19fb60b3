"""The workers that train one trial together. Only their leader talks to the coordinator."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from tfx_flock import jsonable
from tfx_flock.compat.multiworker import wire
from tfx_flock.processes import activity
from tfx_flock.runtime.program import is_peer_error
from tfx_flock.search import messages
from tfx_flock.search.messages import Line

_T = TypeVar("_T")


class Retire(BaseException):
    """This worker should exit, and be replaced, although the search goes on."""


class Group:
    """With no strategy, a worker on its own. `line` is for what any member may ask, and for use inside `agree`."""

    def __init__(self, line: Line, strategy: tf.distribute.Strategy | None = None, is_leader: bool = True) -> None:
        self.line, self.strategy, self.is_leader = line, strategy, is_leader

    def agree(self, kind: type[_T], decide: Callable[[], _T]) -> _T:
        """What `decide` returns on the leader. Every member must call it at the same point."""
        if self.strategy is None:
            return decide()
        return jsonable.load(kind, wire.agree(self.strategy, lambda: jsonable.dump(decide())))

    def ask(self, request: messages.Ask) -> messages.Assignment | messages.NoTrial:
        with activity.resting():
            return self.agree(request.reply_type(), lambda: self.line.call(request))

    def tell(self, request: messages.Request[messages.Reply]) -> None:
        if self.is_leader:
            self.line.call(request)

    def finish(self, request: messages.Finish) -> None:
        if self.strategy is not None and request.outcome.has_raised:
            # The members may be out of step now, so the one that knows the cause reports it, and all restart.
            if not is_peer_error(request.message or ""):
                self.line.call(request)
            raise Retire
        self.tell(request)
