"""The finalists of `Search(confirm=...)`, and why the winner stands, in words."""

from __future__ import annotations

import dataclasses

from tfx_flock.search.events import Standing
from tfx_flock.search.ledger import Ledger

_METHOD = (
    "The best of many noisy scores is partly luck. So the finalists were trained again with new seeds, "
    "and are ranked by the mean of those further runs alone."
)


def rows(ledger: Ledger) -> list[dict[str, object]]:
    """The winner's first."""
    return [{**dataclasses.asdict(each), "first_score": ledger.trials[each.trial].score} for each in ledger.standings]


def explanation(ledger: Ledger) -> list[str]:
    """Its paragraphs. There are none for a search that ran no finalist again."""
    if not ledger.standings:
        state = "The search ended before each finalist had run" if ledger.ended else "The finalists are still running"
        return [f"{state} again, so the best trial is the one with the best first score."] if ledger.repeats else []
    winner, *others = ledger.standings
    sentences = [_why_it_wins(ledger, winner, others)]
    if leader := next((each for each in others if ledger.trials[each.trial] is ledger.leader), None):
        later = "none of its further runs completed" if leader.mean is None else f"a mean of {leader.mean:.5g} after it"
        sentences.append(
            f"Trial {leader.trial} had the best first score, {ledger.trials[leader.trial].score:.5g}, and {later}."
        )
    if close := [each.trial for each in others if _overlap(winner, each)]:
        sentences.append(f"The winner's interval overlaps that of trial {' and '.join(close)}, which may be as good.")
    return [_METHOD, " ".join(sentences)]


def _why_it_wins(ledger: Ledger, winner: Standing, others: list[Standing]) -> str:
    mean = winner.mean or 0.0
    better = [each for each in others if each.mean is not None and ledger.objective.is_better(each.mean, mean)]
    if not better:
        return f"Trial {winner.trial} wins with the best mean, {mean:.5g}."
    if sound := [each for each in better if each.failures <= winner.failures]:
        return (
            f"Trial {winner.trial} won the earlier search, and keeps its place with a mean of {mean:.5g}: "
            f"trial {sound[0].trial}'s {sound[0].mean:.5g} is better only within the noise of these runs."
        )
    return (
        f"Trial {winner.trial} wins with a mean of {mean:.5g}. Trial {better[0].trial}'s is better, "
        f"but {better[0].failures} of its runs failed or diverged, and that counts first."
    )


def _overlap(first: Standing, second: Standing) -> bool:
    if first.low is None or first.high is None or second.low is None or second.high is None:
        return False
    return first.low <= second.high and second.low <= first.high
