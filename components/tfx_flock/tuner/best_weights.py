"""The weights of a running trial's best epoch. They lie among its checkpoints, and so outlast a restart."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tfx_flock import frameworks, jsonable
from tfx_flock.frameworks.keras import fits, weights_file
from tfx_flock.search import confirming, messages
from tfx_flock.search.session import weights_file_name
from tfx_flock.tuner.worker_state import WorkerState

_NO_WEIGHTS = "WARNING: Search(keep_best=...) has no weights of a trial, as"
_SHARE_FOR_LEADS = 0.1
"""Of a trial's time, at most."""


@dataclass(frozen=True)
class _Kept:
    """One file of weights."""

    file: str
    value: float | None
    stage: int
    model: int
    outline: list[str]


@dataclass
class _Index:
    """The files that may yet be chosen. It is stored beside them."""

    saves: int = 0
    first: _Kept | None = None
    """Of the last kind of model, as an earlier kind was only a step on the way. Its file is gone."""
    of_kind: _Kept | None = None
    of_stage: _Kept | None = None
    ending: _Kept | None = None


class BestWeights:
    """The weights that `Search(keep_best=...)` may publish of one attempt, from the trial's best epoch so far."""

    def __init__(self, folder: Callable[[], Path], lease: messages.Lease, worker: WorkerState) -> None:
        self._folder, self._lease, self._worker, self._objective = folder, lease, worker, worker.objective
        self.is_wanted = bool(worker.search.keep_best) and not confirming.round_of(lease.trial)
        self._has_concurrent_fits, self._lock = False, threading.Lock()
        self._leads, self._next_lead = itertools.count(1), 0.0

    def offer(self, model: fits.Model, stage: int, model_number: int, value: float | None, is_ending: bool) -> None:
        """Stages, which are fits or the user's own loops, and models are numbered in the order of the trial."""
        self.is_wanted &= not self._worker.context.patches.problem(fits.patch_set_of(model))
        self._has_concurrent_fits |= fits.are_concurrent()
        try:
            with self._lock:
                if self.is_wanted:
                    self._keep(model, stage, model_number, value, is_ending)
        except Exception as error:
            if frameworks.is_lost_peer(traceback.format_exc()):
                raise
            self.is_wanted = False  # An earlier epoch's must not pass for the best.
            self._worker.context.run.say(f"WARNING: a trial's weights could not be kept: {error!r:.500}")

    def is_among_best(self, score: float) -> bool:
        return self._worker.client.connection.call(messages.Rank(*self._lease.fields, score)).is_among_best

    def upload(self, score: float, has_files: bool) -> str | None:
        """Returns their name in the state directory, if they can still be among the best.

        `has_files` is whether the trial has stored its directory, which may hold another library's model.
        """
        run = self._worker.context.run
        if not self.is_wanted:
            return None
        if (file := self._choose(score)) is None and self._has_concurrent_fits:
            run.say(f"{_NO_WEIGHTS} its fits ran at the same time, and the weights that had its score are not known.")
        elif file is None and not has_files and math.isfinite(score) and self.is_among_best(score):
            run.say(
                f"{_NO_WEIGHTS} it called neither a Keras model's `fit` nor the `on_epoch_end` of the callbacks that "
                "it was given, and wrote nothing to its directory."
            )
        if not (file and math.isfinite(score) and self.is_among_best(score)):
            return None
        (run.state.trial_files / weights_file_name(self._lease)).take(file, durable=True)
        return weights_file_name(self._lease)

    def upload_lead(self) -> None:
        """Stores the best weights so far, in case the search ends first. It does so only now and then."""
        run, client, began = self._worker.context.run, self._worker.client, time.monotonic()
        if not (self.is_wanted and client.is_leader) or began < self._next_lead:
            return
        with self._lock, contextlib.suppress(OSError):  # The trial needs none of this.
            if (kept := self._read().of_kind) is None or kept.value is None or not math.isfinite(kept.value):
                return
            name = weights_file_name(self._lease, next(self._leads))
            (run.state.trial_files / name).within(0).upload(self._folder() / kept.file)
            client.tell(messages.Lead(*self._lease.fields, kept.value, name))
        self._next_lead = began + (time.monotonic() - began) / _SHARE_FOR_LEADS

    def _keep(self, model: fits.Model, stage: int, model_number: int, value: float | None, is_ending: bool) -> None:
        index = self._read()
        is_repeat = any(kept and stage < kept.stage for kept in (index.of_stage, index.ending))
        if is_repeat and not self._has_concurrent_fits:
            return  # A restarted trial goes through its earlier fits again.
        best = index.of_stage if index.of_stage and index.of_stage.stage == stage else None
        if not (is_ending or self._beats(value, best)):
            return
        folder, index.saves = self._folder(), index.saves + 1
        folder.mkdir(parents=True, exist_ok=True)
        kept = _Kept(f"{index.saves}.weights.h5", value, stage, model_number, weights_file.outline(model))
        weights_file.save(model, folder / kept.file)
        if index.first is None or (index.first.outline != kept.outline and not self._has_concurrent_fits):
            index = _Index(index.saves, kept)
        if is_ending:
            index.ending, index.of_stage = kept, best
        else:
            index.ending, index.of_stage = None, kept
            index.of_kind = kept if self._beats(value, index.of_kind) else index.of_kind
        (folder / "index.json").write_bytes(jsonable.encode(index))
        needed = {each.file for each in (index.of_kind, index.of_stage, index.ending) if each}
        for name in set(os.listdir(folder)) - {"index.json", *needed}:
            (folder / name).unlink()

    def _choose(self, score: float) -> Path | None:
        """The weights that had this score. If none did, it is a mean over several models or is from the end."""
        index = self._read()
        options = [each for each in (index.of_stage, index.of_kind, index.ending) if each]
        scored = (each for each in options if each.value is not None and math.isclose(each.value, score, rel_tol=1e-5))
        is_one_model = index.first is not None and index.ending is not None and index.first.model == index.ending.model
        otherwise = index.ending if is_one_model else index.of_kind or index.ending
        chosen = next(scored, None if self._has_concurrent_fits else otherwise)
        return self._folder() / chosen.file if chosen else None

    def _beats(self, value: float | None, kept: _Kept | None) -> bool:
        if value is None or math.isnan(value):
            return False
        return kept is None or bool(self._objective.better_than(value, kept.value))

    def _read(self) -> _Index:
        file = self._folder() / "index.json"
        return jsonable.decode(_Index, file.read_bytes()) if file.exists() else _Index()
