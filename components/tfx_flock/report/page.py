"""`report.html`: one file, with its data and Plotly inside. `page.js` draws it."""

from __future__ import annotations

import json
from importlib import resources

from plotly import offline

from tfx_flock.report import axes, finalists, metrics, summary, table
from tfx_flock.report.sources import Found
from tfx_flock.search.ledger import Ledger, Trial

MAX_CURVES = 300
MAX_CURVE_POINTS = 200
MAX_METRICS = 30
MAX_LINES = 2000
MAX_ERROR_CHARACTERS = 4000


def render(found: Found) -> str:
    return assemble("page", _data(found))


def assemble(name: str, data: dict[str, object]) -> str:
    """From the files `NAME.html` and `NAME.js`."""

    def text(file: str) -> str:
        return resources.files(__package__).joinpath(file).read_text("utf-8")

    # With no "<" in it, nothing in the data can close its script element.
    encoded = json.dumps(summary.strict_json(data), separators=(",", ":")).replace("<", "\\u003c")
    scripts = [f"<script>{code}</script>" for code in (offline.get_plotlyjs(), text("charts.js"), text(f"{name}.js"))]
    page = (
        text("frame.html").replace("<!-- styles -->", text("page.css")).replace("<!-- main -->", text(f"{name}.html"))
    )
    return page.replace(
        "<!-- scripts -->", "\n".join([f'<script id="data" type="application/json">{encoded}</script>', *scripts])
    )


def metric_names(ledger: Ledger) -> list[str]:
    """The objective's first."""
    known = (metrics.at_best(trial, ledger.objective) for trial in ledger.trials.values())
    return metrics.names(known, ledger.objective)[:MAX_METRICS]


def values_of(trial: Trial, ledger: Ledger, names: list[str]) -> list[float | None]:
    found = {**metrics.at_best(trial, ledger.objective), ledger.objective.name: trial.score}
    return [_short(found.get(name)) for name in names]


def thinned(curves: metrics.Curves, names: list[str]) -> list[list[tuple[int, float | None]]]:
    every = ([(step, _short(value)) for step, value in curves.get(name, {}).items()] for name in names)
    return [points[: -1 : len(points) // MAX_CURVE_POINTS + 1] + points[-1:] for points in every]


def _short(value: float | None) -> float | None:
    return value and float(f"{value:.7g}")


def _data(found: Found) -> dict[str, object]:
    ledger, measured = found.ledger, metric_names(found.ledger)
    state, ranked, names = summary.summarise(ledger, ledger.last_time), ledger.ranked(), table.parameter_names(ledger)
    errors: dict[str, int] = {}
    rows = []
    for trial in ledger.trials.values():
        row = table.row(trial)
        error = (text := table.last_error(trial)) and errors.setdefault(text[-MAX_ERROR_CHARACTERS:], len(errors))
        values = [table.cell(trial, name) for name in names]
        exact = [str(value) if isinstance(value, int) and abs(value) > 2**53 else value for value in values]
        rows.append(
            {
                "id": trial.id,
                "status": row["status"],
                "score": trial.score,
                "metrics": values_of(trial, ledger, measured),
                "seconds": row["seconds"],
                "error": error,
                "values": exact,
                "attempts": _attempts(trial, ledger),
            }
        )
    lines = axes.standings(ledger)[:MAX_LINES]
    has_front = len(ledger.objective.parts) > 1
    return {
        "title": found.title,
        "cost": found.cost,
        "metrics": measured,
        "summary": state,
        "ending": state.ending,
        "failure": (ledger.ended and ledger.ended.error) or found.failure,
        "names": names,
        "errors": list(errors),
        "trials": rows,
        "finalists": finalists.rows(ledger),
        "explanation": finalists.explanation(ledger),
        "repeats": [
            {"id": t.id, "status": t.status, "attempts": _attempts(t, ledger)} for t in ledger.repeats.values()
        ],
        "curves": _curves(ledger, ranked, measured),
        "axes": axes.axes(ledger, lines),
        "axis_scores": [trial.score for trial in lines],
        "importances": list(axes.importances(ledger).items()),
        "directions": list(ledger.objective.parts.items()),
        "objectives": [[t.id, *map(t.objectives.get, ledger.objective.parts)] for t in ranked if has_front],
        "front": [trial.id for trial in ledger.pareto_front()] if has_front else [],
    }


def _attempts(trial: Trial, ledger: Ledger) -> list[list[object]]:
    """Each one's worker, start, end and outcome."""
    found: list[list[object]] = []
    for attempt in trial.attempts:
        times = [round(ledger.elapsed(time), 3) for time in (attempt.started, attempt.ended or ledger.last_time)]
        found.append([attempt.worker.partition("/")[0], *times, attempt.outcome])
    return found


def _curves(ledger: Ledger, ranked: list[Trial], names: list[str]) -> list[dict[str, object]]:
    """The best few, then an even sample of the rest."""
    best = {trial.id: trial for trial in ranked[:5]}
    rest = [trial for trial in ledger.trials.values() if trial.id not in best]
    return [
        {"id": trial.id, "group": "best" if trial.id in best else trial.status.value, "points": thinned(curves, names)}
        for trial in (*best.values(), *rest[:: len(rest) // MAX_CURVES + 1])
        if (curves := metrics.curves(trial, ledger.objective))
    ]
