"""The Tuner's executor."""

from __future__ import annotations

from typing import Any

from tfx_flock.steps import component, examples, launch, user_code
from tfx_flock.storage import Location
from tfx_flock.tuner import layout, outputs


class TunerExecutor(component.Executor):
    """Also runs on the stock Tuner's execution properties alone."""

    def Do(self, input_dict: launch.Artifacts, output_dict: launch.Artifacts, exec_properties: dict[str, Any]) -> None:
        step = launch.Step("tuner", input_dict, output_dict, exec_properties, self.context)
        user_code.check(exec_properties, "tuner_fn")
        decided = layout.decide(exec_properties)
        search = decided.search
        best, results = step.output("best_hyperparameters"), step.output("tuner_results")
        state = Location.of(search.directory) if search.directory else step.default_state("best_hyperparameters")
        launch.check_surroundings(step, decided.backend, state)
        examples.check(step)
        earlier = input_dict.get("warm_start", [])
        plan = {
            "search": search.to_json(),
            "parallel_trials": decided.parallel_trials,
            "per_replica": decided.per_replica,
            "frozen_after": search.lease_timeout,
            "data": examples.fingerprint(step, search.data_version),
            "warm_points": [point for artifact in earlier for point in outputs.read_points(Location.of(artifact.uri))],
        }
        job = launch.Launch(
            step,
            decided.backend,
            state,
            decided.shape(step.title),
            plan,
            lambda: outputs.exist(best, results),
        )
        job.run(lambda run: None)
