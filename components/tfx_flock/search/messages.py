"""What workers ask the coordinator, and what it answers. They travel as JSON over gRPC."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Generic, Literal, Protocol, TypeVar, cast, get_args

from pydantic import AfterValidator, Field

from tfx_flock.jsonable import JsonObject
from tfx_flock.search.events import Outcome, Report, TrialStatus
from tfx_flock.search.scheduler import Decision
from tfx_flock.search.space import Space, Values

SERVICE = "tfx_flock.Chief"
TOKEN_HEADER = "x-flock-token"
MAX_REQUEST_BYTES = 4 * 2**20
MAX_MESSAGE_CHARACTERS = 20_000
MAX_STEP = 2**53
MAX_METRICS = 500
LONG_POLL_SECONDS = 20.0

Reply = TypeVar("Reply")

WorkerId = Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{1,64}/[A-Za-z0-9-]{1,64}$")]
"""`SLOT/INCARNATION`: a replacement has the same slot as the worker that it replaces."""
CheckpointName = Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{1,200}\.(zip|weights\.h5)$")]
Count = Annotated[int, Field(ge=0, le=MAX_STEP)]


def slot_of(worker: str) -> str:
    return worker.partition("/")[0]


@dataclass(frozen=True)
class Nothing:
    """An empty reply."""


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """A trial for a worker to run."""

    answer: Literal["trial"]
    trial: str
    attempt: int
    values: Values
    space: Space
    """The part of it that the worker does not know yet."""
    space_size: int
    checkpoint: str | None
    declare: bool
    """Whether the other workers wait to hear which hyperparameters this trial declares."""


@dataclass(frozen=True)
class NoTrial:
    """What a worker is to do when there is no trial for it."""

    answer: Literal["wait", "stop", "retire"]


@dataclass(frozen=True)
class Verdict:
    """The reply to `Progress`."""

    decision: Decision
    wants_weights: bool = False
    """Whether the trial leads the search, and should store its weights in case that ends before it does."""


@dataclass(frozen=True)
class Ranking:
    """The reply to `Rank`."""

    is_among_best: bool


@dataclass(frozen=True)
class Receipt:
    """The reply to `Finish`."""

    accepted: bool


@dataclass(frozen=True)
class HeartbeatReply:
    """The reply to `Heartbeat`."""

    revoked: list[str]
    """Workers to kill, as the trial that they run is void."""
    interval: float


@dataclass(frozen=True, kw_only=True)
class TrialView:
    """A trial as the user's tuner may see it."""

    trial: str
    status: TrialStatus
    values: Values
    score: float | None
    best_step: int | float | None
    message: str | None
    reports: list[Report]
    checkpoint: str | None


@dataclass(frozen=True)
class Data:
    """What the coordinator's own call of `tuner_fn` has returned, for a worker to compare its data with."""

    fingerprint: JsonObject


@dataclass(frozen=True)
class TrialViews:
    """The reply to `GetTrials`."""

    space: Space
    trials: list[TrialView]
    raised_limits: list[int] = field(default_factory=list)
    """Each `max_trials` that has been asked for by hand."""


class Request(Generic[Reply]):
    """A message from a worker, with the type of its reply. Each is safe to repeat."""

    METHOD: ClassVar[str]

    @classmethod
    def reply_type(cls) -> type[Reply]:
        return cast(type[Reply], get_args(vars(cls)["__orig_bases__"][-1])[0])


class Connection(Protocol):
    """Whatever carries requests to the coordinator."""

    def call(self, request: Request[Reply]) -> Reply: ...


@dataclass(frozen=True)
class Lease:
    """A worker's right to one attempt at one trial."""

    worker: WorkerId
    trial: str
    attempt: int

    @property
    def fields(self) -> tuple[str, str, int]:
        """The first arguments of a request under this lease."""
        return self.worker, self.trial, self.attempt


@dataclass(frozen=True)
class Ask(Request[Assignment | NoTrial]):
    """A request for the next trial."""

    METHOD = "ask"
    worker: WorkerId
    known_space: Count
    max_trials: Count | None = None
    """If the user's tuner has lowered it. It is repeated here for a coordinator that has been restarted."""


@dataclass(frozen=True)
class LowerLimit(Request[Nothing]):
    """The news that the user's tuner has lowered `max_trials`."""

    METHOD = "limit"
    max_trials: Count


@dataclass(frozen=True)
class Declare(Lease, Request[Nothing]):
    """The hyperparameters that a trial has declared beyond those that it was given."""

    METHOD = "declare"
    declarations: Space
    is_complete: bool = True
    """If not, they are kept only in case the attempt ends without a report."""


@dataclass(frozen=True)
class Progress(Lease, Request[Verdict]):
    """A trial's value at one point of its training."""

    METHOD = "progress"
    step: Count
    value: float | None
    """The objective's."""
    fit: str = ""
    at: Annotated[float, Field(ge=0, le=MAX_STEP)] | None = None
    is_early: bool = False
    metrics: Annotated[dict[str, float], Field(max_length=MAX_METRICS)] = field(default_factory=dict)


@dataclass(frozen=True)
class Rank(Lease, Request[Ranking]):
    """The question whether a trial that ends with this score should upload its weights."""

    METHOD = "rank"
    score: float


@dataclass(frozen=True)
class Save(Lease, Request[Nothing]):
    """The news that a trial has stored a checkpoint."""

    METHOD = "saved"
    checkpoint: CheckpointName


@dataclass(frozen=True)
class Lead(Lease, Request[Nothing]):
    """The news that a trial has stored the weights that a `Verdict` has asked for."""

    METHOD = "lead"
    score: Annotated[float, Field(allow_inf_nan=False)]
    weights: CheckpointName


def _from_a_worker(outcome: Outcome) -> Outcome:
    if outcome.is_imposed:
        raise ValueError("only the coordinator ends an attempt in this way")
    return outcome


@dataclass(frozen=True)
class Finish(Lease, Request[Receipt]):
    """The result of an attempt."""

    METHOD = "finish"
    outcome: Annotated[Outcome, AfterValidator(_from_a_worker)]
    values: Values | None = None
    declarations: Space = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    message: Annotated[str, Field(max_length=MAX_MESSAGE_CHARACTERS)] | None = None
    checkpoint: CheckpointName | None = None
    weights: CheckpointName | None = None


@dataclass(frozen=True)
class Heartbeat(Request[HeartbeatReply]):
    """The news of which workers on a machine are alive."""

    METHOD = "heartbeat"
    alive: list[WorkerId]
    dead: dict[WorkerId, str]
    stalled: list[WorkerId] = field(default_factory=list)
    """Those of the dead that were killed for it."""
    held_up: list[WorkerId] = field(default_factory=list)
    """Those that wait for the store, which is not their trial's fault."""


@dataclass(frozen=True)
class GetTrials(Request[TrialViews]):
    """A request for one trial, the best few, or all."""

    METHOD = "trials"
    trial: str | None = None
    best: Count = 0
    all: bool = False


@dataclass(frozen=True)
class GetData(Request[Data]):
    """A worker's question before its first trial."""

    METHOD = "data"


@dataclass(frozen=True)
class Leave(Request[Nothing]):
    """The news that a worker is exiting."""

    METHOD = "leave"
    worker: WorkerId


@dataclass(frozen=True)
class Conclude(Request[Nothing]):
    """The user's work after the last trial is done."""

    METHOD = "conclude"
    best: JsonObject | None
    """The config of the best hyperparameters, if the user's tuner chooses them itself."""


Call = (
    Ask
    | LowerLimit
    | Declare
    | Progress
    | Rank
    | Save
    | Lead
    | Finish
    | Heartbeat
    | GetTrials
    | GetData
    | Leave
    | Conclude
)
REQUESTS: tuple[type[Call], ...] = get_args(Call)
