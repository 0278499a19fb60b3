"""Hyperparameters in keras-tuner's config form, which needs no keras-tuner to read."""

from __future__ import annotations

from dataclasses import dataclass

from tfx_flock import jsonable
from tfx_flock.jsonable import Json, JsonObject

Values = JsonObject


@dataclass(frozen=True)
class _Parent:
    """The hyperparameter and values that a condition tests."""

    name: str
    values: list[Json]


@dataclass(frozen=True)
class _Condition:
    """A condition under which a hyperparameter is active."""

    config: _Parent


@dataclass(frozen=True)
class _Place:
    """A hyperparameter's name and conditions, which identify it."""

    name: str
    conditions: list[_Condition]


@dataclass(frozen=True, slots=True)
class Declaration:
    """The definition of one hyperparameter."""

    class_name: str
    config: JsonObject

    def __post_init__(self) -> None:
        jsonable.load(_Place, self.config)

    @property
    def name(self) -> str:
        return str(self.config["name"])

    @property
    def identity(self) -> str:
        """A hyperparameter is its name under its conditions."""
        parents = (condition.config for condition in jsonable.load(_Place, self.config).conditions)
        return self.name + "".join(f" if {parent.name} in {parent.values}" for parent in parents)

    @property
    def definition(self) -> str:
        fields = {k: v for k, v in self.config.items() if k not in ("name", "conditions") and v is not None}
        return f"{self.class_name}({', '.join(f'{name}={value!r}' for name, value in sorted(fields.items()))})"


Space = list[Declaration]
"""In the order of their declaration."""


def without_bookkeeping(values: Values) -> Values:
    """Hyperband keeps its own books among a trial's values."""
    return {name: value for name, value in values.items() if not name.startswith("tuner/")}
