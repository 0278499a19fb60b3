"""The pruner `"auto"`, the trial that a search publishes when it is cut short, and a budget of work."""

import math
import shutil

import keras_tuner as kt
import pytest

from tests.support import searches
from tests.support.scheduling import points, run, scheduler
from tests.support.searches import Driver, ListScheduler
from tests.support.spaces import oracle, wide
from tests.support.steps import MODULES
from tfx_flock import Search
from tfx_flock.search import journal
from tfx_flock.search.events import EndReason
from tfx_flock.search.ledger import Ledger
from tfx_flock.search.messages import Lead, Lease, Progress
from tfx_flock.search.scheduler import Decision
from tfx_flock.storage.location import Location
from tfx_flock.storage.run import State

pytestmark = pytest.mark.usefixtures("mended")
AUTO = {"sampler": "auto", "pruner": "auto"}


def race(folder, sampler="auto", pruner="auto", **options):
    made = scheduler(oracle(kt.oracles.RandomSearchOracle, wide, max_trials=999, seed=1), sampler, pruner)
    return Driver(folder, made, max_consecutive_errors=None, **options)


def report(search, worker, reports):
    """Each is a value, or Progress's fields. Returns how many it took to be stopped, or None."""
    for number, each in enumerate(reports, 1):
        fields = {"step": number, **(each if isinstance(each, dict) else {"value": each})}
        if search.coordinator.progress(Progress(*search.lease(worker), **fields)) is Decision.STOP:
            return number
    return None


def stopped_at(search, reports, outcome="completed"):
    search.ask("a/1")
    number = report(search, "a/1", reports)
    search.finish("a/1", min(search.ledger.leases["a/1"].curve.values(), default=9), "pruned" if number else outcome)
    return number


def test_a_trial_is_stopped_at_any_epoch_at_which_it_falls_behind(tmp_path):
    search = race(tmp_path)
    assert stopped_at(search, [9, 8, 7, 6, 5, 4, 3, 2]) is None
    assert stopped_at(search, [8, 7, 6, 5.5, 5.5, 1, 1, 1]) == 5


def test_a_trial_that_was_stopped_stays_a_rival_with_its_best_value(tmp_path):
    search = race(tmp_path)
    curves = [[1] * 9, [2] * 9, *[[9] * 9] * 6, [3] * 9]
    first, second, *_, last = [stopped_at(search, curve) for curve in curves]
    assert (first, second) == (None, 2)
    assert last == 3, "of nine trials two go on from there, and the second of them had stopped sooner"


def test_later_trials_get_longer_up_to_a_fifth_of_the_epochs(tmp_path):
    search = race(tmp_path)
    _, *stops = [stopped_at(search, [number] * 20) for number in range(1, 80)]
    assert (stops[10], stops[20], stops[35], stops[50], stops[-1]) == (1, 2, 3, 4, 4)


@pytest.mark.parametrize("steps", [range(100, 2100, 100), range(20)])
def test_a_loop_may_count_its_steps_in_its_own_way(tmp_path, steps):
    search = race(tmp_path)
    stops = [stopped_at(search, [{"step": step, "value": number} for step in steps]) for number in range(1, 21)]
    assert (stops[0], stops[10], stops[19]) == (None, 1 + (0 in steps), 2 + (0 in steps))


def test_a_leader_that_fails_keeps_nobody_from_the_end(tmp_path):
    search = race(tmp_path)
    assert stopped_at(search, [0, 0], "rejected") is None
    assert [stopped_at(search, curve) for curve in ([5] * 9, [math.nan] * 9)] == [None, 1]


def test_nor_does_one_that_diverges_in_its_second_phase(tmp_path):
    search, second = race(tmp_path), {"value": math.nan, "fit": "second"}
    assert stopped_at(search, [1, 1, second]) == 3
    assert stopped_at(search, [2, 2]) is None


def test_nor_does_one_that_is_scored_by_a_last_epoch_far_behind_its_best(tmp_path):
    search = race(tmp_path)
    search.ask("a/1")
    report(search, "a/1", [1, 1, 9])
    search.finish("a/1", 9)
    assert stopped_at(search, [4, 3, 2]) is None


def test_a_second_fold_is_not_judged_and_a_second_phase_only_beside_its_like(tmp_path):
    def fits(first, second, start):
        early = [{"value": first, "fit": "one"}] * 4
        return early + [{"value": second, "fit": "two", "at": start + epoch} for epoch in range(1, 5)]

    folds, phases = race(tmp_path / "folds"), race(tmp_path / "phases")
    assert [stopped_at(folds, fits(*values, 0)) for values in ((2, 2), (1, 9))] == [None, None]
    assert [stopped_at(phases, fits(*values, 4)) for values in ((3, 50), (2, 40), (1, 60))] == [None, None, 5]


def test_a_lucky_score_inside_an_epoch_counts_only_there(tmp_path):
    def inside(*values):
        return [{"step": 0, "at": at, "value": value} for at, value in zip((1 / 9, 1 / 3), values, strict=True)] + [1]

    search = race(tmp_path)
    assert [stopped_at(search, inside(*values)) for values in ((0.2, 3), (0.1, 2), (0.05, 4))] == [None, None, 2]


@pytest.mark.parametrize("sampler", [None, "tpe"])
def test_with_another_sampler_it_is_asha(tmp_path, sampler):
    curves = [[(7 * trial + epoch) % 11 for epoch in range(9)] for trial in range(20)]
    auto, asha = (race(tmp_path / name, sampler, name) for name in ("auto", "asha"))
    assert [stopped_at(auto, curve) for curve in curves] == [stopped_at(asha, curve) for curve in curves]


def test_a_resumed_search_judges_as_an_unbroken_one(tmp_path):
    curves = [[(7 * trial) % 23 + 9 / (epoch + 1) for epoch in range(15)] for trial in range(40)]
    unbroken, first = race(tmp_path / "a"), race(tmp_path / "b")
    stops = [stopped_at(first, curve) for curve in curves[:20]]
    second = race(tmp_path / "b", run="run-2")
    assert stops + [stopped_at(second, curve) for curve in curves[20:]] == [stopped_at(unbroken, c) for c in curves]


def test_a_journal_of_the_sampler_s_trees_resumes(tmp_path):
    """It has twelve results, under "asha", and one trial in flight."""
    folder = shutil.copytree(MODULES.parent / "data/auto-v1", tmp_path / "state")
    before = Ledger(journal.Reader(State(Location.of(folder)).journal).read().events)
    made = scheduler(oracle(kt.oracles.RandomSearchOracle, wide, max_trials=20, seed=1), **AUTO)
    search = run(folder, made, wide, 2, steps=3, run="run-2")
    assert points(search)[:13] == [trial.values for trial in before.trials.values()]
    assert (len({str(point) for point in points(search)}), search.ledger.ended.reason) == (20, "completed")


def cut_short(folder, completed, running, reason=EndReason.TIMEOUT, search=AUTO, **rules):
    """`completed` has a curve and a score for each trial."""
    driver = Driver(folder, ListScheduler(9), Search(**search), **rules)
    for curve, score in completed:
        driver.ask("a/1")
        report(driver, "a/1", curve)
        driver.finish("a/1", score)
    for number, curve in enumerate(running):
        driver.ask(f"w{number}/1")
        report(driver, f"w{number}/1", curve)
    if reason:
        driver.coordinator.end(reason)
    return driver


@pytest.mark.parametrize("reason", [EndReason.TIMEOUT, EndReason.MAX_COST, EndReason.STOPPED])
@pytest.mark.parametrize("completed", [[], [([5, 4], 4)]])
def test_the_running_trial_that_is_ahead_is_published(tmp_path, reason, completed):
    search = cut_short(tmp_path, completed, [[3.5], [6, 3, math.nan, 7]], reason, scores_best_epoch=True)
    ranked = [(trial.status, trial.score) for trial in search.ledger.ranked()]
    assert ranked == [("unfinished", 3), *[("completed", 4)] * len(completed)]
    assert (search.ledger.best.score, search.coordinator.failure()) == (3, None)

    search.flush()
    later = Driver(tmp_path, ListScheduler(9), Search(**AUTO), run="run-2")
    assert (later.ledger.counts["waiting"], len(later.ledger.ranked())) == (2, len(completed))


@pytest.mark.parametrize(
    ("completed", "running", "options"),
    [
        pytest.param(([5, 4], 4), [4], {}, id="a tie"),
        pytest.param(([5, 4], 4), [{"step": 0, "at": 0.5, "value": 1}], {}, id="inside an epoch"),
        pytest.param(([3, 5], 4), [2], {}, id="a mean of folds"),
        pytest.param(([5, 4], 4), [2, 6], {}, id="it may be scored by its last epoch"),
        pytest.param(([5, 4], 4), [{"value": 1, "fit": "pre-training"}], {}, id="another fit"),
        pytest.param(([], 4), [2], {}, id="scored after the fit"),
        pytest.param(([5, 4], 4), [2], {"search": {"pruner": "asha"}}, id="another pruner"),
        pytest.param(([5, 4], 4), [2], {"search": {**AUTO, "keep_best": 1}}, id="no weights"),
        pytest.param(([5, 4], 4), [2], {"has_closing_work": True}, id="the user picks"),
        pytest.param(([5, 4], 4), [2], {"reason": EndReason.TARGET_SCORE}, id="a target"),
    ],
)
def test_in_doubt_the_completed_trial_is_published(tmp_path, completed, running, options):
    best = cut_short(tmp_path, [completed], [running], **options).ledger.best
    assert (best.status, best.score) == ("completed", 4)


@pytest.mark.parametrize(("curve", "score"), [([5, 4], 3), ([4, 5], 2)])
def test_its_best_epoch_counts_once_a_completed_trial_was_scored_by_its_own(tmp_path, curve, score):
    assert cut_short(tmp_path, [(curve, 4)], [[2, 3]]).ledger.best.score == score


def test_a_result_that_arrives_just_before_the_end_still_wins(tmp_path):
    search = cut_short(tmp_path, [], [[3], [2]], None)
    search.coordinator.finish(searches.report(*search.lease("w1/1"), 2))
    search.coordinator.end(EndReason.TIMEOUT)
    search.think()
    assert [(trial.status, trial.score) for trial in search.ledger.ranked()] == [("completed", 2)]


def test_an_attempt_that_starts_again_loses_its_old_lead(tmp_path):
    search = cut_short(tmp_path, [([5, 4], 4)], [[9, 1]], None)
    search.coordinator.leave("w0/1")
    search.ask("w0/2")
    report(search, "w0/2", [8])
    search.coordinator.end(EndReason.TIMEOUT)
    assert search.ledger.best.score == 4


def test_with_kept_weights_its_score_is_that_of_the_weights(tmp_path):
    search = cut_short(tmp_path, [([5, 4], 4)], [[3], [4.5]], None, {**AUTO, "keep_best": 1})
    leader, other = (search.lease(worker) for worker in ("w0/1", "w1/1"))
    assert [search.coordinator.wants_weights(Lease(*lease)) for lease in (leader, other)] == [True, False]
    search.coordinator.lead(Lead(*leader, 3.0, "1-1-lead1.weights.h5"))
    assert not search.coordinator.wants_weights(Lease(*leader))
    report(search, "w0/1", [{"step": 2, "value": 2}])
    search.coordinator.end(EndReason.TIMEOUT)
    assert (search.ledger.best.status, search.ledger.best.score) == ("unfinished", 3)


def spend(folder, budget, results, **options):
    search = Driver(folder, ListScheduler(999), Search(budget=budget), max_consecutive_errors=None, **options)
    for seconds, *result in results:
        if not search.ask("a/1"):
            break
        search.clock.now += seconds
        search.finish("a/1", *result)
    return search.ledger


def test_a_budget_counts_a_pruned_trial_as_its_share_of_a_full_one(tmp_path):
    ledger = spend(tmp_path, 3, [(10, 1.0), *[(2, 1.0, "pruned")] * 99])
    assert (len(ledger.trials), ledger.ended.reason) == (1 + 10, "budget")
    assert len(spend(tmp_path, 5, [(10, 1.0)] * 99, run="run-2").trials) == 11 + 2


@pytest.mark.parametrize(("outcome", "trials"), [("rejected", 4), ("pruned", 80)])
def test_a_budget_ends_a_search_in_which_nothing_completes(tmp_path, outcome, trials):
    assert len(spend(tmp_path, 4, [(1, 1.0, outcome)] * 99).trials) == trials


def test_many_workers_do_not_overspend(tmp_path):
    search = Driver(tmp_path, ListScheduler(999), Search(budget=3))
    assert sum(bool(search.ask(f"w{number}/1")) for number in range(8)) == 3
