"""Where a search stands, in a few numbers."""

from __future__ import annotations

import math
from typing import Any

from tfx_flock.search.ledger import Ledger, TrialStatus

_REASONS = {
    "completed": "the oracle had nothing left to try",
    "timeout": "its time budget ran out",
    "target_score": "a trial reached the target score",
    "max_failed_trials": "too many trials failed",
    "consecutive_failures": "too many trials in a row raised",
    "no_workers": "no worker asked for a trial",
    "changed_space": "its search space had changed",
}


def summarise(ledger: Ledger, now: float) -> dict[str, Any]:
    best, reason = ledger.best, (ledger.ended or {}).get("reason")
    return {
        "objective": ledger.objective["name"],
        "direction": ledger.objective["direction"],
        "trials": {status.value: ledger.counts[status] for status in TrialStatus},
        "max_trials": ledger.opened["max_trials"],
        "best": best and {"trial_id": best.id, "score": best.score, "values": best.values},
        "workers": ledger.opened["workers"],
        "busy_workers": len(ledger.leases),
        "worker_hours": ledger.worker_hours(),
        "seconds_left": None if reason else _seconds_left(ledger, now),
        "end_reason": reason,
    }


def ending(summary: dict[str, Any]) -> str:
    reason: str = summary["end_reason"]
    if reason == "completed" and done(summary) == summary["max_trials"]:
        return "it reached max_trials"
    return _REASONS.get(reason, reason)


def done(summary: dict[str, Any]) -> int:
    return sum(count for status, count in summary["trials"].items() if status not in ("waiting", "running"))


def one_line(summary: dict[str, Any]) -> str:
    counts, total = summary["trials"], f"/{summary['max_trials']}" if summary["max_trials"] else ""
    shown = [name for name in ("running", "pruned", "diverged", "failed") if counts[name]]
    parts = [f"{done(summary)}{total} trials done" + "".join(f", {counts[name]} {name}" for name in shown)]
    if summary["best"]:
        parts.append(f"best {summary['objective']} {summary['best']['score']:.5g}")
    if summary["end_reason"]:
        parts.append(f"ended: {ending(summary)}")
    else:
        parts.append(f"{summary['busy_workers']}/{summary['workers']} workers busy")
    if summary["seconds_left"] is not None:
        parts.append(f"about {duration(summary['seconds_left'])} left")
    return " | ".join(parts)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def strict_json(value: Any) -> Any:
    """JSON proper has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {key: strict_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(entry) for entry in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _seconds_left(ledger: Ledger, now: float) -> float | None:
    estimates = []
    if timeout := ledger.opened.get("timeout"):
        estimates.append(ledger.run_started + timeout - now)
    settled = [trial.attempts[-1] for trial in ledger.trials.values() if trial.is_settled]
    if settled and ledger.opened["max_trials"]:
        each = sum((attempt.ended or 0) - attempt.started for attempt in settled) / len(settled)
        under_way = sum(min(each, now - trial.attempts[-1].started) for trial in ledger.leases.values())
        remaining = ledger.opened["max_trials"] - len(settled)
        estimates.append((remaining * each - under_way) / max(1, min(remaining, ledger.opened["workers"])))
    return max(0.0, min(estimates)) if estimates else None
