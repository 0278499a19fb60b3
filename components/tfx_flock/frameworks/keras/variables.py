"""Finds the variables that a model, an optimizer or a callback holds, in either Keras."""

from __future__ import annotations

import os
import site
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import keras
import keras_tuner
import numpy as np
import tensorflow as tf
import tf_keras

import tfx_flock
from tfx_flock.compat.names import Keras3, State, TfKeras
from tfx_flock.frameworks.keras.variable import METRICS, Variable
from tfx_flock.frameworks.tensorflow.tracing import StepState
from tfx_flock.recovery.checkpoint import LayerAttributes

_LEGACY_OPTIMIZER = tf_keras.optimizers.legacy.Optimizer
_OPTIMIZERS = (
    keras.Optimizer,
    tf_keras.optimizers.Optimizer,
    _LEGACY_OPTIMIZER,
    tf_keras.mixed_precision.LossScaleOptimizer,
)
_PUBLIC_HOLDERS = (
    *_OPTIMIZERS,
    *METRICS,
    tf.Module,
    tf.random.Generator,
    keras.Layer,
    keras.Loss,
    keras.random.SeedGenerator,
    tf_keras.losses.Loss,
)
VARIABLES = (tf.Variable, keras.Variable)
_LIBRARY_FOLDERS = (*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__))
_OUR_FOLDER = os.path.dirname(tfx_flock.__file__) + os.sep


@dataclass
class VariableIndex:
    """The variables and optimizers that some objects lead to.

    Each has a path of attribute names, which is the same in any process that has run the same code.
    """

    variables: dict[str, Variable] = field(default_factory=dict)
    optimizers: dict[str, keras.Optimizer] = field(default_factory=dict)
    _seen: dict[int, object] = field(default_factory=dict)

    def add(self, roots: Mapping[str, object]) -> VariableIndex:
        """What an earlier root leads to keeps the path from that one."""
        for root in roots.items():
            queue: deque[tuple[str, object, object, bool]] = deque([(*root, None, True)])
            while queue:
                path, thing, holder, may_be_users = queue.popleft()
                if isinstance(thing, VARIABLES):
                    self._add_variable(path, Variable.of(thing, holder))
                elif id(thing) not in self._seen:
                    self._seen[id(thing)] = thing
                    if isinstance(thing, _OPTIMIZERS):
                        self.optimizers[path] = thing
                    holder = thing if isinstance(thing, (*_OPTIMIZERS, *METRICS)) else holder
                    further = is_holder(thing) or (may_be_users and isinstance(thing, list | tuple | dict))
                    queue += ((f"{path}.{name}", part, holder, further) for name, part in _parts(thing, may_be_users))
        return self

    def leave_out(self, given: object) -> VariableIndex:
        if isinstance(given, VARIABLES):
            variable = Variable.of(given)
            self._seen[variable.key] = variable
        return self

    def add_used(self, step: str, state: StepState) -> None:
        """Those of a step's variables that nothing has led to."""
        known = len(self.variables)
        counters = [Variable(counter, [counter], is_per_replica=True) for counter in state.counters]
        for variable in (*counters, *map(Variable.of, state.used.values())):
            self._add_variable(f"{step}.{len(self.variables) - known}", variable)

    def _add_variable(self, path: str, variable: Variable) -> None:
        if variable.copies[0] is not None and variable.key not in self._seen:
            self._seen[variable.key] = self.variables[path] = variable

    def trained_by(self, optimizer: keras.Optimizer) -> list[str]:
        """The paths of the variables that it has been built for, in its order."""
        if isinstance(optimizer, keras.Optimizer):
            paths = {id(each.copies[0]): path for path, each in self.variables.items()}
            return [paths.get(id(Variable.of(each).copies[0]), "") for each in Keras3.trained.of(optimizer)]
        own = vars(optimizer)
        if not (keys := own.get(TfKeras.trained.name) or own.get(TfKeras.slots.name)):
            return [""] if isinstance(optimizer, _LEGACY_OPTIMIZER) and own.get(TfKeras.has_hypers.name) else []
        by_key = {key: path for path, each in self.variables.items() for key in _keys_of(each)}
        return [by_key.get(key, "") for key in keys]

    def build(self, optimizer: keras.Optimizer, paths: Sequence[str]) -> None:
        """Makes the variables that its first step would."""
        trained = [self.variables[path].given for path in paths if path]
        strategy = names_for(optimizer).strategy.of(optimizer, None) or tf.distribute.get_strategy()
        with strategy.scope():
            if isinstance(optimizer, _LEGACY_OPTIMIZER):
                TfKeras.create_weights.of(optimizer)(trained)
            elif not self.trained_by(optimizer):
                optimizer.build(trained)


def _keys_of(variable: Variable) -> set[object]:
    value = State.value_container.get()(variable.copies[0])
    return {TfKeras.unique_id.of(value, None), TfKeras.shared_name.of(value, None)}


def _parts(thing: object, may_be_users: bool) -> Iterator[tuple[object, object]]:
    parts: Iterable[tuple[object, object]] = ()
    if isinstance(thing, list | tuple):
        parts = () if thing and isinstance(thing[0], int | float | np.generic) else enumerate(thing)
    elif isinstance(thing, dict):
        parts = enumerate(thing.values())  # Keys can hold names that Keras numbers across the whole process.
    elif isinstance(thing, State.sharded.get()):  # It also holds an empty variable of the whole shape.
        parts = enumerate(thing.variables)
    elif is_holder(thing) or (may_be_users and is_users(thing.__class__)):
        repeats = (State.dependencies.name, State.dependency_names.name)  # Of what its attributes hold.
        parts = sorted(item for item in getattr(thing, "__dict__", {}).items() if item[0] not in repeats)
    shown = ((name, part) for name, part in parts if not hides_its_class(part))
    return ((name, part) for name, part in shown if not isinstance(part, str | int | float | None))


def hides_its_class(thing: object) -> bool:
    """Whether `isinstance` may raise for it, as for a part of what `np.load` returns."""
    return not hasattr(thing, "__class__")


def is_holder(thing: object) -> bool:
    """Whether it is a library's object that may hold variables."""
    private = (State.random_generator, State.container, State.loss_scale, State.sharded)
    return isinstance(thing, (*_PUBLIC_HOLDERS, *(kind.get() for kind in private)))


def is_metric(thing: object) -> bool:
    return isinstance(thing, METRICS)


def is_or_holds_variables(thing: object) -> bool:
    return isinstance(thing, VARIABLES) or is_holder(thing)


def names_for(thing: object) -> type[Keras3] | type[TfKeras]:
    """The private names of the Keras that it belongs to."""
    is_legacy = any(kind.__module__.startswith("tf_keras.") for kind in type(thing).__mro__)
    return TfKeras if is_legacy else Keras3


def is_users(kind: type) -> bool:
    if issubclass(kind, keras_tuner.Tuner) or str(kind.__module__).startswith("tfx_flock"):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return kind.__module__.partition(".")[0] not in sys.stdlib_module_names and not file.startswith(_LIBRARY_FOLDERS)


def is_users_file(file: object) -> bool:
    return isinstance(file, str) and not file.startswith((*_LIBRARY_FOLDERS, _OUR_FOLDER, "<frozen"))


def layers(model: keras.Model) -> list[keras.Layer]:
    return list(names_for(model).layers.of(model, list)())


def parts(model: keras.Model) -> dict[str, object]:
    """It, its layers and its optimizer, by names that are the same in every process."""
    found = {f"layer {number} ({type(each).__name__})": each for number, each in enumerate(layers(model)[1:], 1)}
    return {"model": model, **found, "optimizer": getattr(model, "optimizer", None)}


def weights(model: keras.Model) -> list[Variable]:
    """In an order that freezing a layer does not change."""
    return [each for layer in layers(model) for each in own_weights(layer)]


def own_weights(layer: keras.Layer) -> list[Variable]:
    lists = (vars(layer).get(kind.name, ()) for kind in (names_for(layer).trainable, names_for(layer).non_trainable))
    return [Variable.of(each) for found in lists for each in found if isinstance(each, VARIABLES)]


def steps_per_execution(model: keras.Model) -> int:
    count = model.steps_per_execution or 1
    return int(Variable.of(count).copies[0].numpy() if isinstance(count, VARIABLES) else count)


def steps_taken(optimizer: keras.Optimizer | None) -> int:
    """Without making its counter, as a legacy optimizer's property would."""
    counter = names_for(optimizer).iterations.of(getattr(optimizer, "inner_optimizer", optimizer), None)
    return 0 if counter is None else int(Variable.of(counter).copies[0].numpy())


def attributes(model: keras.Model) -> LayerAttributes:
    """The Python numbers in its layers, which a callback or a trace may change."""
    found: LayerAttributes = {}
    for number, layer in enumerate(layers(model)):
        own = {name: value for name, value in vars(layer).items() if name[0] != "_" and name != "built"}
        seed = TfKeras.seed.of(vars(layer).get(TfKeras.layer_generator.name), None)
        own |= {"trainable": layer.trainable, TfKeras.seed.name: seed}
        found |= {f"{number}.{name}": value for name, value in own.items() if type(value) in (bool, int, float)}
    return found


def set_attributes(model: keras.Model, values: LayerAttributes) -> None:
    by_number = {str(number): layer for number, layer in enumerate(layers(model))}
    for key, value in values.items():
        number, _, name = key.partition(".")
        owner = by_number.get(number)
        owner = TfKeras.layer_generator.of(owner, None) if name == TfKeras.seed.name else owner
        if owner is not None and getattr(owner, name, None) != value:
            setattr(owner, name, value)
