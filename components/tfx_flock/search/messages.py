"""What workers and the chief say to each other: JSON over gRPC, checked before it is believed."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import NotRequired, TypedDict

SERVICE = "tfx_flock.Chief"
TOKEN_HEADER = "x-flock-token"
MAX_REQUEST_BYTES = 4 * 2**20
MAX_MESSAGE_CHARACTERS = 20_000
LONG_POLL_SECONDS = 20.0

WorkerId = Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{1,64}/[A-Za-z0-9-]{1,64}$")]
"""`SLOT/INCARNATION`: a replacement has the same slot as the worker that it replaces."""
CheckpointName = Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{1,200}\.zip$")]
Step = Annotated[int, Field(ge=0, le=2**53)]


class _ConditionConfig(TypedDict):
    name: str
    values: list[Any]


class _Condition(TypedDict):
    config: _ConditionConfig


class _Config(TypedDict):
    name: str
    conditions: list[_Condition]


class Declaration(TypedDict):
    class_name: str
    config: _Config


class Leave(TypedDict):
    worker: WorkerId


class Ask(Leave):
    known_space: Annotated[int, Field(ge=0)]


class _Leased(Leave):
    trial: str
    attempt: int


class Declare(_Leased):
    declarations: list[Declaration]


class Progress(_Leased):
    step: Step
    value: float
    last: bool


class Saved(_Leased):
    checkpoint: CheckpointName


class _Report(TypedDict):
    step: Step
    metrics: dict[str, float]


class Finish(_Leased):
    outcome: Literal["completed", "pruned", "error", "rejected"]
    values: NotRequired[dict[str, Any]]
    declarations: NotRequired[list[Declaration]]
    reports: NotRequired[list[_Report]]
    message: NotRequired[Annotated[str, Field(max_length=MAX_MESSAGE_CHARACTERS)]]
    checkpoint: NotRequired[CheckpointName]
    known_space: NotRequired[Annotated[int, Field(ge=0)]]
    """Asks for the next trial too, if one is ready at once. That saves a call and a write."""


class Heartbeat(TypedDict):
    alive: list[WorkerId]
    dead: dict[WorkerId, str]


class Trials(TypedDict):
    trial: NotRequired[str]
    best: NotRequired[Annotated[int, Field(ge=0)]]
    all: NotRequired[bool]


class Conclude(TypedDict):
    best: dict[str, Any] | None
    """The config of the best hyperparameters, if the user's tuner chooses them itself."""


REQUESTS: dict[str, Any] = {
    "ask": Ask,
    "declare": Declare,
    "progress": Progress,
    "saved": Saved,
    "finish": Finish,
    "heartbeat": Heartbeat,
    "trials": Trials,
    "leave": Leave,
    "conclude": Conclude,
}


def encode(request: object) -> bytes:
    return json.dumps(request, default=lambda number: number.tolist()).encode()  # NumPy's
