"""The state in a loop's scope that the loop has not given, such as its scheduler. It is saved too, or else named."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType

from tfx_flock.frameworks.keras import values
from tfx_flock.frameworks.loops import local_names, scope, stateful, trees
from tfx_flock.frameworks.torch import modules
from tfx_flock.recovery import call_site

_MAKE_IT_EARLIER = "Make it before restore_checkpoint"


@dataclass(frozen=True)
class Saved:
    """What a checkpoint holds of a loop's surroundings, by paths."""

    in_place: dict[str, trees.Node]
    replaced: dict[str, dict[str, trees.Node]]
    """For each owner, the attributes or outer variables that have other values now."""
    read_afterwards: list[str]
    """The local variables that the code after the loop needs from its last round."""


class Surroundings:
    """What was in scope at one call of `restore_checkpoint`, beside `given`. Close `undo` once it is of no more use."""

    def __init__(self, given: object) -> None:
        self._lines, own = call_site.lines(), _parts_of(given)
        self._fault: str | None = None
        try:
            self._note_start(_variables(call_site.user_frames()), own)
        except Exception as error:  # Looking at the user's objects must not fail their training.
            self._fault = f"reading what is in its scope raised {error!r:.300}"
            self._note_start({}, {})
        self._handed_back = own
        self._late_marks: dict[str, object] | None = None
        self.is_in_doubt = False
        """Whether the loop has values that were made late, and that it has not yet been seen to leave alone."""
        self._stepped: weakref.WeakSet[object] = weakref.WeakSet()
        self.undo = contextlib.ExitStack()
        if "torch" in sys.modules:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            self.undo.enter_context(register_optimizer_step_pre_hook(lambda each, *_: self._stepped.add(each)))

    def starting_values(self) -> dict[str, object]:
        """Its objects and arrays. Other values, such as paths and times, may differ in each process."""
        parts = (part for path, each in self._mutable.items() for part in trees.walk(each, path))
        return self._first.objects | {path: each for path, each in parts if scope.is_array(each)}

    def hand_back(self, restored: object) -> None:
        """The tree that `restore_checkpoint` returns may go on changing with the model, as a `state_dict` does."""
        self._handed_back = _parts_of(restored)

    def encode(self, given: object, step: int, put: values.Put) -> Saved:
        """Raises trees.Unsavable, also if a restart would lose something."""
        if self._fault:
            raise trees.Unsavable(self._fault)
        own, frames = _parts_of(given), call_site.user_frames()
        names = [local_names.of(frame, self._lines) for frame in frames]
        known = {*own, *map(id, self._known), *_ids_of_arrays(self._known)}
        read_afterwards = []
        for frame, each in zip(frames, names, strict=True):
            read_afterwards += sorted(each.read_afterwards - each.carried)
            for name in sorted(each.carried & frame.f_locals.keys()):
                if not _is_saved(frame.f_locals[name], known, step):
                    raise trees.Unsavable(
                        f"each round hands {name} on to the next. Put it into the state that you save"
                    )
        self._check_objects(known)
        self._check_late(scope.search(_variables(frames, [each.assigned for each in names]), known), known)
        changed = {path: each for path, each in self._mutable.items() if scope.mark(each) != self._marks[path]}
        in_place = {
            path: trees.encode(each, path, dict(trees.walk(each, path)), put)
            for path, each in (self._first.objects | changed).items()
            if id(each) not in own
        }
        replaced = {path: found for path in self._slots if (found := self._encode_slots(path, known, put))}
        return Saved(in_place, replaced, read_afterwards)

    def restore(self, saved: Saved, get: values.Get) -> None:
        for path, node in saved.in_place.items():
            trees.decode(node, (self._first.objects | self._mutable)[path], get)
        for path, nodes in saved.replaced.items():
            slots = scope.slots_of(self._first.owners[path])
            assert slots.put is not None
            for name, node in nodes.items():
                slots.put(name, trees.decode(node, slots.items.get(name), get))

    def _note_start(self, variables: Mapping[str, object], own: Mapping[int, object]) -> None:
        self._first = scope.search(variables, own)
        self._drop_parts_of_modules(own)
        self._known = [*filter(stateful.is_stateful, own.values()), *self._first.objects.values()]
        self._sizes = [len(stateful.keras_variables(each)) for each in self._known]
        held = _ids_of_arrays(self._known)
        self._mutable = {path: each for path, each in self._first.mutable.items() if id(each) not in held}
        self._marks = {path: scope.mark(each) for path, each in self._mutable.items()}
        self._slots = {path: dict(scope.slots_of(each).items) for path, each in self._first.owners.items()}

    def _drop_parts_of_modules(self, own: Mapping[int, object]) -> None:
        """A submodule is saved with the module that holds it, and a loader that has no state to give needs none."""
        objects = self._first.objects
        inside = _ids_of_submodules([*own.values(), *objects.values()])
        for path, each in list(objects.items()):
            if id(each) in inside or stateful.is_stateless_loader(each):
                del objects[path]

    def _encode_slots(self, path: str, known: Collection[int], put: values.Put) -> dict[str, trees.Node]:
        first, now = self._slots[path], scope.slots_of(self._first.owners[path]).items
        replaced = {name: now[name] for name in first.keys() & now.keys() if now[name] is not first[name]}
        return {
            name: trees.encode(each, f"{path}.{name}", {}, put)
            for name, each in replaced.items()
            if scope.is_scalar(each) or not (id(each) in known or callable(each))
        }

    def _check_objects(self, known: Collection[int]) -> None:
        for each in self._stepped:
            if id(each) not in known:
                name = type(each).__name__
                raise trees.Unsavable(f"an optimizer ({name}) was not in scope at restore_checkpoint. Put it there")
        for each, size in zip(self._known, self._sizes, strict=True):
            if len(stateful.keras_variables(each)) != size:
                raise trees.Unsavable(
                    f"its {type(each).__name__} has made variables since restore_checkpoint. Build it first"
                )

    def _check_late(self, now: scope.Found, known: set[int]) -> None:
        """A restart makes afresh what came between `restore_checkpoint` and the loop, so that must not change."""
        inside = _ids_of_submodules(self._known)
        for path, each in now.objects.items():
            only_wraps = modules.is_module(each) and _ids_of_arrays([each]) <= known
            if not (id(each) in inside or only_wraps or stateful.is_stateless_loader(each)):
                raise trees.Unsavable(f"{path} did not exist at restore_checkpoint. {_MAKE_IT_EARLIER}")
        first_slots = {id(self._first.owners[path]): slots for path, slots in self._slots.items()}
        followed = self._handed_back.keys() | {
            part for each in self._first.mutable.values() for part in _parts_of(each)
        }
        late: dict[str, object] = {}
        for path, owner in now.owners.items():
            for name, each in scope.slots_of(owner).items.items():
                if name in first_slots.get(id(owner), ()):
                    followed.add(id(each))
                elif scope.is_plain(each) and (scope.is_scalar(each) or id(each) not in known):
                    late[f"{path}.{name}"] = each
        late |= {path: each for path, each in now.mutable.items() if id(each) not in followed}
        marks = {path: scope.mark(each) for path, each in late.items()}
        self.is_in_doubt = self._late_marks is None and bool(marks)
        self._late_marks = marks if self._late_marks is None else self._late_marks
        for path in (path for path, first in self._late_marks.items() if marks.get(path, first) != first):
            raise trees.Unsavable(f"{path} changes, and did not exist at restore_checkpoint. {_MAKE_IT_EARLIER}")


def _variables(frames: Sequence[FrameType], leaving_out: Sequence[Collection[str]] = ()) -> dict[str, object]:
    """Those of each frame, innermost first, without the names to leave out of each."""
    found = dict(frames[0].f_globals) if frames else {}
    found = {name: each for name, each in sorted(found.items()) if not name.startswith("__")}
    for number, frame in enumerate(frames):
        left_out = leaving_out[number] if leaving_out else ()
        own = {name: each for name, each in sorted(frame.f_locals.items()) if name not in left_out}
        found = {f"{frame.f_code.co_name}.{name}": each for name, each in own.items()} | found
    return found


def _is_saved(value: object, known: Collection[int], step: int) -> bool:
    """A counter of the steps is what `restore_checkpoint` returns."""
    if type(value) is int and value in (step - 1, step):
        return True
    leaves = [part for _, part in trees.walk(value, "") if not trees.is_branch(part)]
    return id(value) in known or (bool(leaves) and all(id(each) in known for each in leaves))


def _parts_of(tree: object) -> dict[int, object]:
    return {id(each): each for _, each in trees.walk(tree, "")}


def _ids_of_arrays(things: Sequence[object]) -> set[int]:
    return {id(array) for thing in things for array in stateful.arrays_of(thing)}


def _ids_of_submodules(things: Sequence[object]) -> set[int]:
    return {id(part) for thing in things for part in modules.submodules(thing)}
