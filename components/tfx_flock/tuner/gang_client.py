"""The connection to the coordinator of the workers that train one trial together. Only their leader uses it."""

from __future__ import annotations

from dataclasses import dataclass, field

from tfx_flock import frameworks
from tfx_flock.processes import activity
from tfx_flock.recovery.collective import Collective
from tfx_flock.search import messages
from tfx_flock.search.messages import Connection, Reply, Request


class Retire(BaseException):
    """The signal for this worker to exit and be replaced, although the search goes on."""


@dataclass(frozen=True)
class GangClient:
    """The coordinator as one gang sees it. By default the gang is a single worker."""

    connection: Connection
    """For what any worker may ask by itself."""
    workers: Collective = field(default_factory=Collective)

    @property
    def is_leader(self) -> bool:
        return self.workers.rank == 0

    def ask(self, request: Request[Reply]) -> Reply:
        """Every worker must call it at the same point, and all get the leader's reply."""
        with activity.resting():
            return self.workers.broadcast(request.reply_type(), lambda: self.connection.call(request))

    def tell(self, request: Request[Reply]) -> None:
        if self.is_leader:
            self.connection.call(request)

    def finish(self, request: messages.Finish) -> None:
        if self.workers.size > 1 and request.outcome.has_raised:
            # The workers may be out of step now, so the one that knows the cause reports it, and all restart.
            if not frameworks.is_lost_peer(request.message or ""):
                self.connection.call(request)
            raise Retire
        self.tell(request)
