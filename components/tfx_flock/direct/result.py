"""What `tune` and `train` return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tfx_flock.report import table
from tfx_flock.storage.location import Location
from tfx_flock.tuner.outputs import BEST

if TYPE_CHECKING:
    import keras_tuner
    import pandas as pd


@dataclass(frozen=True)
class Result:
    """The outcome of `tune` or `train`. A training that was given a search's result has that search's parts too.

    Each part is None where there was no such step.
    """

    outputs: dict[str, str]
    """The URI of each artifact, by the component's name for it."""
    properties: dict[str, str | float] = field(repr=False)
    """What the component records on its artifacts, such as `end_reason`, `cost` or `has_nan`."""
    best_score: float | None = None
    metrics: dict[str, float] | None = None
    """Of the trained model."""

    @property
    def best_hyperparameters(self) -> keras_tuner.HyperParameters | None:
        import keras_tuner

        if "best_hyperparameters" not in self.outputs:
            return None
        config = (Location.of(self.outputs["best_hyperparameters"]) / BEST).read_json()
        return keras_tuner.HyperParameters.from_config(config)

    @property
    def trials(self) -> pd.DataFrame | None:
        """As from `load_search`."""
        return table.load_search(self) if "tuner_results" in self.outputs else None

    @property
    def report(self) -> str | None:
        """The path of `report.html`."""
        results = self.outputs.get("tuner_results")
        return f"{results}/report.html" if results and "report.html" in Location.of(results).names() else None

    @property
    def model_path(self) -> str | None:
        """Where `run_fn` has saved its model."""
        return f"{self.outputs['model']}/Format-Serving" if "model" in self.outputs else None
