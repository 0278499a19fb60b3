"""The report that lays several searches over each other. `comparison.js` draws it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from datetime import datetime, timezone

from tfx_flock.report import metrics, page, summary
from tfx_flock.report.sources import Found
from tfx_flock.search.events import TrialStatus

MAX_SEARCHES = 10


def render(searches: Sequence[Found], paths: Sequence[str]) -> str:
    objectives = [found.ledger.objective.name for found in searches]
    names = list(
        dict.fromkeys([*objectives, *(name for found in searches for name in page.metric_names(found.ledger))])
    )
    drawn = [_search(found, path, names) for found, path in zip(searches, paths, strict=True)]
    return page.assemble("comparison", {"metrics": names, "searches": drawn})


def _search(found: Found, path: str, names: list[str]) -> dict[str, object]:
    ledger, objective = found.ledger, found.ledger.objective
    state = summary.summarise(ledger, ledger.last_time)
    ended = sorted(
        (t for t in ledger.trials.values() if t.is_settled or t is ledger.unfinished),
        key=lambda t: t.attempts[-1].ended or 0,
    )
    hours = itertools.accumulate(trial.seconds * ledger.opened.workers_per_trial / 3600 for trial in ended)
    trials = [
        {"id": t.id, "status": t.status, "score": t.score, "hours": spent, "metrics": page.values_of(t, ledger, names)}
        for t, spent in zip(ended, hours, strict=True)
        if t.status in (TrialStatus.COMPLETED, TrialStatus.UNFINISHED)
    ]
    values = ledger.best.values if ledger.best else {}
    return {
        "title": found.title,
        "path": path,
        "began": datetime.fromtimestamp(ledger.first_time, timezone.utc).strftime("%Y-%m-%d %H:%M"),
        "lasted": summary.duration(ledger.elapsed(ledger.last_time)),
        "spans": _spans(ledger.opened.spans),
        "summary": state,
        "ending": state.ending,
        "cost": found.cost,
        "trials": trials,
        "best_values": ", ".join(f"{k}={f'{v:.5g}' if isinstance(v, float) else v}" for k, v in values.items()),
        "curve": page.thinned(metrics.curves(ledger.best, objective) if ledger.best else {}, names),
    }


def _spans(spans: list[int]) -> str:
    if len(spans) < 2:
        return "".join(f"span {span}" for span in spans)
    is_range = spans == list(range(spans[0], spans[-1] + 1))
    return f"spans {spans[0]}-{spans[-1]}" if is_range else f"spans {', '.join(map(str, spans))}"
