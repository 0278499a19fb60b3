"""`report.html`: one file, with its data and Plotly inside. `page.js` draws it."""

from __future__ import annotations

import json
from importlib import resources

from plotly import offline

from tfx_flock.report import axes, summary, table
from tfx_flock.search.ledger import Ledger, Trial

MAX_CURVES = 300
MAX_CURVE_POINTS = 200
MAX_LINES = 2000
MAX_ERROR_CHARACTERS = 4000


def render(ledger: Ledger, title: str, failure: str | None = None) -> str:
    """`failure` is why the job ended, if the journal could not record that."""
    files = resources.files(__package__)
    # With no "<" in it, nothing in the data can close its script element.
    data = json.dumps(summary.strict_json(_data(ledger, title, failure)), separators=(",", ":")).replace("<", "\\u003c")
    scripts = (
        f'<script id="data" type="application/json">{data}</script>\n'
        f"<script>{offline.get_plotlyjs()}</script>\n"
        f"<script>{files.joinpath('page.js').read_text('utf-8')}</script>"
    )
    return files.joinpath("page.html").read_text("utf-8").replace("<!-- scripts -->", scripts)


def _data(ledger: Ledger, title: str, failure: str | None) -> dict[str, object]:
    state, ranked, names = summary.summarise(ledger, ledger.last_time), ledger.ranked(), table.parameter_names(ledger)
    errors: dict[str, int] = {}
    rows = []
    for trial in ledger.trials.values():
        row = table.row(trial)
        error = (text := table.last_error(trial)) and errors.setdefault(text[-MAX_ERROR_CHARACTERS:], len(errors))
        values = [table.cell(trial, name) for name in names]
        attempts = [
            [
                a.worker.partition("/")[0],
                *(round(ledger.elapsed(t), 3) for t in (a.started, a.ended or ledger.last_time)),
                a.outcome,
            ]
            for a in trial.attempts
        ]
        exact = [str(value) if isinstance(value, int) and abs(value) > 2**53 else value for value in values]
        rows.append(
            {
                "id": trial.id,
                "status": row["status"],
                "score": trial.score,
                "seconds": row["seconds"],
                "error": error,
                "values": exact,
                "attempts": attempts,
            }
        )
    lines = axes.standings(ledger)[:MAX_LINES]
    has_front = len(ledger.objective.parts) > 1
    return {
        "title": title,
        "summary": state,
        "ending": state.ending,
        "failure": (ledger.ended and ledger.ended.error) or failure,
        "names": names,
        "errors": list(errors),
        "trials": rows,
        "curves": _curves(ledger, ranked),
        "axes": axes.axes(ledger, lines),
        "axis_scores": [trial.score for trial in lines],
        "importances": list(axes.importances(ledger).items()),
        "directions": list(ledger.objective.parts.items()),
        "objectives": [[t.id, *map(t.objectives.get, ledger.objective.parts)] for t in ranked if has_front],
        "front": [trial.id for trial in ledger.pareto_front()] if has_front else [],
    }


def _curves(ledger: Ledger, ranked: list[Trial]) -> list[dict[str, object]]:
    """The best few, then an even sample of the rest."""
    best = [trial for trial in ranked[:5] if trial.curve]
    rest = [trial for trial in ledger.trials.values() if trial.curve and all(trial is not other for other in best)]
    curves: list[dict[str, object]] = []
    for rank, trial in enumerate(best + rest[:: len(rest) // MAX_CURVES + 1]):
        points = sorted(trial.curve.items())
        points = points[: -1 : len(points) // MAX_CURVE_POINTS + 1] + points[-1:]
        curves.append({"id": trial.id, "group": "best" if rank < len(best) else trial.status.value, "points": points})
    return curves
