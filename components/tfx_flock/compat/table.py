"""The one table of patches. docs/compatibility.md shows it as users see it."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from packaging.specifiers import SpecifierSet

from tfx_flock.compat import names
from tfx_flock.compat.names import listed
from tfx_flock.compat.private import Private
from tfx_flock.errors import ConfigError, FlockError

OFF_VARIABLE, UNTESTED_VARIABLE = "TFX_FLOCK_PATCHES_OFF", "TFX_FLOCK_UNTESTED"


@dataclass(frozen=True)
class PatchSet:
    """One row of the table: the changes to upstream code that one feature needs."""

    name: str
    """What a user switches off, and what a warning names."""
    feature: str
    install: str
    """`MODULE:FUNCTION`. It takes the process's `Patches`, and gives a context manager whose exit is the undo."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """The tested range of each library."""
    needs: Sequence[Private] = ()
    """All are looked for before anything is replaced."""

    def incompatibility(self, accepts_untested: bool = False) -> str | None:
        """Why the installed libraries do not suit it."""
        for library, tested in () if accepts_untested else self.versions.items():
            version = importlib.import_module(library).__version__
            if not SpecifierSet(tested).contains(version, prereleases=True):
                return f"it is tested with {library}{tested}, and this is {version} ({UNTESTED_VARIABLE}=1 tries it)"
        return next((f"{name} is missing" for name in self.needs if not name.exists()), None)


_TENSORFLOW = {"tensorflow": ">=2.16,<2.22", "tf_keras": ">=2.16,<2.22"}
_KERAS = {**_TENSORFLOW, "keras": ">=3.12,<3.17"}
_KERAS_TUNER = {"keras_tuner": ">=1.4.7,<1.5"}
_IN_KERAS, _IN_TENSORFLOW = "tfx_flock.frameworks.keras", "tfx_flock.frameworks.tensorflow"
_FIT = "the progress, metrics, pruning, kept weights and checkpoints of {} models"
_SEVERAL_WORKERS = (names.State, names.TfKeras, names.Datasets, names.Tracing, names.DataParallel)

KERAS = PatchSet(
    "keras",
    _FIT.format("Keras 3"),
    f"{_IN_KERAS}.fits:in_keras",
    {**_KERAS, "keras": ">=3.9,<3.17"},
    # Only TensorFlow's optimizers have a strategy.
    [name for name in listed(names.State, names.Keras3) if name is not names.Keras3.strategy],
)
TF_KERAS = PatchSet(
    "tf_keras",
    _FIT.format("tf_keras"),
    f"{_IN_KERAS}.fits:in_tf_keras",
    _TENSORFLOW,
    listed(names.State, names.TfKeras),
)
CHECKPOINTS = PatchSet(
    "checkpoints",
    "checkpoints, and scores from inside an epoch",
    f"{_IN_KERAS}.fit_recovery:install",
    _TENSORFLOW,
    listed(names.State, names.Datasets, names.Tracing, names.Steps),
)
SAME_DRAWS = PatchSet(
    "same_draws",
    "the same unseeded draws in each process, and the dividing of input between workers",
    f"{_IN_KERAS}.random_state:seeding_unseeded",
    _TENSORFLOW,
    listed(names.Tracing, names.DatasetOps),
)
DATA_PARALLEL = PatchSet(
    "data_parallel",
    "one process's result on several workers",
    f"{_IN_TENSORFLOW}.data_parallel.patch_sets:in_tensorflow",
    _TENSORFLOW,
    listed(*_SEVERAL_WORKERS),
)
DATA_PARALLEL_KERAS = PatchSet(
    "data_parallel_keras",
    "Keras 3 on several workers",
    f"{_IN_TENSORFLOW}.data_parallel.patch_sets:in_keras",
    _KERAS,
    listed(*_SEVERAL_WORKERS, names.Keras3, names.DataParallelKeras3),
)
LATE_STRATEGY = PatchSet(
    "late_strategy",
    "a multi-worker strategy that is made after the first op",
    f"{_IN_TENSORFLOW}.data_parallel.joining:install",
    _TENSORFLOW,
    listed(names.Runtime),
)
TORCH = PatchSet("torch", "PyTorch's part in a group of workers", "tfx_flock.frameworks.torch.joining:install")
JAX = PatchSet("jax", "JAX's part in a group of workers", "tfx_flock.frameworks.jax.joining:install")
TRANSFORMERS = PatchSet(
    "transformers", "load_best_model_at_end on several workers", "tfx_flock.frameworks.transformers.best_model:install"
)
SEARCH = PatchSet(
    "search",
    "parallel trials, and every setting of Search",
    "tfx_flock.compat.tuner:install",
    _KERAS_TUNER,
    listed(names.Search),
)
TF_KERAS_SEARCH = PatchSet(
    "tf_keras_search",
    "tuning tf_keras models beside Keras 3",
    f"{_IN_KERAS}.tuning:install",
    {**_TENSORFLOW, **_KERAS_TUNER},
    listed(names.TfKerasSearch),
)
FRESH_SEEDS = PatchSet(
    "fresh_seeds",
    "new seeds for the further runs of `confirm`",
    f"{_IN_KERAS}.random_state:shifted",
    _TENSORFLOW,
    [*listed(names.State, names.Seeds), names.Tracing.set_seed, names.Keras3.set_global],
)
ENDLESS_DATA = PatchSet(
    "endless_data",
    "the error for endless data with no count of steps",
    f"{_IN_KERAS}.endless_data:install",
    _TENSORFLOW,
    [names.Datasets.inputs],
)
WEIGHTS = PatchSet(
    "weights", "the check of weights for NaN, and the metrics of restored weights", "tfx_flock.trainer.weights:install"
)
REHEARSAL = PatchSet(
    "rehearsal",
    "short fits and one trial in a rehearsal",
    "tfx_flock.direct.shortening:install",
    needs=listed(names.AutoGraph),
)
SIGTERM = PatchSet("sigterm", "the last checkpoint on SIGTERM", "tfx_flock.recovery.notice:install")
CONSOLE = PatchSet("console", "your warnings on the step's console", "tfx_flock.runtime.console:install")
FLAGS = PatchSet("flags", "the runner's absl flags", "tfx_flock.runtime.inherited:carrying_flags")
TABLE = {row.name: row for row in list(globals().values()) if isinstance(row, PatchSet)}

installed: Counter[str] = Counter()
"""The sets that are in place in this process."""


def switched_off(environ: Mapping[str, str]) -> set[str]:
    given = set(environ.get(OFF_VARIABLE, "").lower().replace(",", " ").split())
    if unknown := given - {*TABLE, "all"}:
        raise ConfigError(f"{OFF_VARIABLE} has {min(unknown)!r}. It takes all, or any of: {', '.join(TABLE)}.")
    return set(TABLE) if "all" in given else given


def accepts_untested(environ: Mapping[str, str]) -> bool:
    return environ.get(UNTESTED_VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")


class Patches(contextlib.ExitStack):
    """The patch sets of one process, or of one step that runs in the pipeline's. Leaving it undoes them all."""

    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self.say, self._switched_off = say, switched_off(os.environ)
        self._problems: dict[str, str | None] = dict.fromkeys(self._switched_off, f"{OFF_VARIABLE} names it")

    def is_switched_off(self, row: PatchSet) -> bool:
        return row.name in self._switched_off

    def problem(self, row: PatchSet) -> str | None:
        """Why the set cannot be used, or can no longer be."""
        if row.name not in self._problems:
            self._problems[row.name] = row.incompatibility(accepts_untested(os.environ))
        return self._problems[row.name]

    @contextlib.contextmanager
    def applied(self, row: PatchSet, *arguments: object) -> Iterator[bool]:
        """Gives whether the set is in place. If it is not, the step has said what it loses."""
        with contextlib.ExitStack() as undo:
            if problem := self.problem(row):
                self.give_up(row, problem)
            else:
                with self.guarding(row):
                    undo.enter_context(pkgutil.resolve_name(row.install)(self, *arguments))
                    installed[row.name] += 1
                    undo.callback(installed.subtract, [row.name])
            yield not self.problem(row)

    def install(self, row: PatchSet, *arguments: object) -> bool:
        """As `applied`, for as long as this object lasts."""
        return self.enter_context(self.applied(row, *arguments))

    @contextlib.contextmanager
    def guarding(self, row: PatchSet) -> Iterator[None]:
        """Around code of ours that runs inside the user's. A fault in it costs the feature, and not the training."""
        try:
            yield
        except FlockError:
            raise
        except Exception as error:
            logging.getLogger(__name__).info("A hook of %r failed.", row.name, exc_info=True)
            self.give_up(row, f"it raised {error!r:.300}")

    def give_up(self, row: PatchSet, problem: str) -> None:
        self._problems[row.name] = problem
        self.say(f"WARNING: this step goes without {row.feature}. The patch set {row.name!r} is off, as {problem}.")
