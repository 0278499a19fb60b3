"""The Tuner's executor."""

from __future__ import annotations

from typing import Any

from tfx_flock.report import states
from tfx_flock.report.live import LiveView
from tfx_flock.search.ledger import Ledger, TrialStatus
from tfx_flock.steps import component, examples, launch, user_code
from tfx_flock.steps.task import Task
from tfx_flock.storage import Location
from tfx_flock.tuner import layout, outputs

_UNSETTLED = (TrialStatus.WAITING, TrialStatus.RUNNING)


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
            _search_here,
        )
        if search.directory:
            states.point(step.default_state("best_hyperparameters"), state)
        with LiveView(state, step.node) as view:
            run, name = job.run(view.show)
        result = run.read_note("result") or {}
        if result:
            component.record(step.outputs, {"best_score": result["best_score"], "job_name": name})
        if result.get("has_journal", True):
            # The workers are gone by now, so none of this is billed.
            _describe(step, view, state, name)


def _search_here(task: Task) -> None:
    from tfx_flock.tuner import in_process

    in_process.search(task)


def _describe(step: launch.Step, view: LiveView, state: Location, job_name: str) -> None:
    """Adds the extras to the outputs. The results are safe already, so no extra may fail the step."""
    results = step.output("tuner_results")

    def draw(ledger: Ledger) -> None:
        from tfx_flock.report import page

        (results / "report.html").write(page.render(ledger, step.title).encode())
        step.say(f"report: {results / 'report.html'}")

    def log_hparams(ledger: Ledger) -> None:
        from tfx_flock.report import hparams

        hparams.write(ledger, results / "tensorboard")

    def record(ledger: Ledger) -> None:
        counts = {f"trials_{status.value}": ledger.counts[status] for status in TrialStatus if status not in _UNSETTLED}
        properties = {
            "objective": ledger.objective["name"],
            "trials": len(ledger.trials),
            "worker_hours": ledger.worker_hours(),
            "end_reason": (ledger.ended or {})["reason"],
            "job_name": job_name,
        }
        component.record(step.outputs, {**properties, **counts})
        states.point(results, state)

    for what, add in (("properties", record), ("report", draw), ("TensorBoard logs", log_hparams)):
        try:
            add(view.ledger())
        except Exception as error:
            step.say(f"WARNING: the search succeeded, but its {what} could not be written: {error!r}")
