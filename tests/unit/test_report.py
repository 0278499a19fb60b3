import io
import json
import math
import os
import random
import shutil

import pytest
from rich.console import Console
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from tensorboard import context
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

from tests.support.searches import Driver, ListScheduler
from tests.support.waiting import until
from tfx_flock import Search
from tfx_flock.report import axes, comparison, finalists, hparams, page, summary
from tfx_flock.report.cost import Cost
from tfx_flock.report.live import LiveView
from tfx_flock.report.sources import Found
from tfx_flock.search.events import from_json
from tfx_flock.search.ledger import Ledger
from tfx_flock.storage.location import Location
from tfx_flock.storage.run import State

MARKUP = '</script><img src=x onerror="document.title=1"><b>&amp;<!-- <a href="x">a</a>'


def search(count, parts=("loss",), name="kind", outcomes=("completed", "completed", "pruned", "completed", "failed")):
    """`rate` decides the score. `depth` exists only for one kind, and the first trial is of the other."""
    chance = random.Random(0)
    objective = {"name": parts[0], "direction": "min", "parts": dict.fromkeys(parts, "min")}
    space = [{"class_name": "Float", "config": {"name": "rate", "sampling": "log", "conditions": []}}]
    signature = {"oracle": "random", "data": {}, "objective": objective, "space": space}
    events = [
        {
            "event": "opened",
            "time": 1000.0,
            "run": "r",
            "seed": 1,
            "signature": signature,
            "max_trials": count,
            "workers": 4,
        }
    ]
    for number in range(count):
        values = {"rate": 10 ** chance.uniform(-5, 0), name: [name, "deep"][number % 2], "flag": chance.random() < 0.5}
        values |= {"depth": chance.randint(1, 4)} if number % 2 else {}
        loss, status = 0.1 + (math.log10(values["rate"]) + 3) ** 2, outcomes[number % len(outcomes)]
        began = 1000.0 + 10 * (number // 4)
        about = {"trial": str(number), "time": began}
        events += [
            {"event": "proposed", **about, "values": values},
            {"event": "started", **about, "attempt": 1, "worker": f"worker-{number % 4}/1"},
        ]
        events += [{"event": "progress", **about, "step": step, "value": loss + 1 / step} for step in (1, 2, 3)]
        events += [
            {"event": "metrics", **about, "step": at, "metrics": {f"{name}_error": loss / at}} for at in (1, 2, 3)
        ]
        about["time"] = began + chance.uniform(5, 10)
        ending = (
            {"outcome": "error", "message": f"Traceback\nValueError: {name}"}
            if status == "failed"
            else {"outcome": status}
        )
        scores = (
            {}
            if status == "failed"
            else {"score": loss, "objectives": dict(zip(parts, (loss, 1 / values["rate"]), strict=False))}
        )
        events += [
            {"event": "finished", **about, "attempt": 1, "retry": False, **ending},
            {"event": "settled", **about, "status": status, **scores},
        ]
    events.append({"event": "ended", "time": events[-1]["time"], "reason": "completed", "error": None})
    return Ledger(map(from_json, events))


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("google-chrome") or ""
    assert options.binary_location, "Install chromium and chromium-driver."
    flags = [
        "headless",
        "disable-quic",
        "no-first-run",
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
    ]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND", "enable-unsafe-swiftshader", "window-size=1280,1500"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def show(browser, tmp_path):
    """Opens a search's report, and returns the ids of the charts that were drawn."""

    def open_report(*ledgers, title="Tuner"):
        found = [Found(title, ledger, Cost({"n1-standard-4": 1.5}, 0.8, 0.3)) for ledger in ledgers]
        text = comparison.render(found, [title] * len(found)) if found[1:] else page.render(found[0])
        (tmp_path / "report.html").write_text(text, "utf-8")
        browser.get((tmp_path / "report.html").as_uri())
        until(lambda: browser.execute_script("return document.body.dataset.drawn"), 60)
        browser.save_screenshot(tmp_path / "report.png")
        assert browser.get_log("browser") == []
        assert browser.execute_script("return performance.getEntriesByType('resource')") == []
        return {chart.get_attribute("id") for chart in browser.find_elements(By.CLASS_NAME, "js-plotly-plot")}

    return open_report


def column(browser, number):
    return browser.execute_script(
        "return [...trials.tBodies[0].rows].map((row) => row.cells[arguments[0]].textContent)", number
    )


@pytest.mark.browser
def test_ten_thousand_trials_can_be_sorted_paged_and_filtered(browser, show):
    ledger = search(10_000)
    assert show(ledger) == {"history", "curves", "importance", "timeline", "parallel"}
    assert browser.find_element(By.ID, "best-title").text == f"Best trial: {ledger.best.id}"
    assert "it reached max_trials" in browser.find_element(By.ID, "ending").text
    assert column(browser, 0) == [trial.id for trial in ledger.ranked()[:50]]

    for _ in range(2):
        browser.find_element(By.CSS_SELECTOR, "th button").click()
    browser.find_element(By.ID, "next").click()
    assert column(browser, 0)[:2] == ["9949", "9948"]
    browser.execute_script("filter.value = 'valueerror'; filter.oninput()")
    assert browser.find_element(By.ID, "range").text.endswith("of 2000")


@pytest.mark.browser
def test_one_trial_and_none_completed(browser, show):
    assert show(search(1)) == {"history", "curves", "timeline"}
    assert show(search(3, outcomes=["failed"])) == {"curves", "timeline"}
    assert browser.find_element(By.ID, "best").text == "No trial completed."
    assert show(search(0)) == set()


@pytest.mark.browser
def test_users_text_stays_text(browser, show):
    assert "pareto" in show(search(30, parts=(MARKUP, "size"), name=MARKUP), title=MARKUP)
    assert browser.title == browser.find_element(By.ID, "title").text == MARKUP
    assert browser.find_elements(By.CSS_SELECTOR, "img, b, main a") == []
    assert MARKUP in column(browser, 4)
    assert any(f"ValueError: {MARKUP}" in cell for cell in column(browser, 10))
    assert "</script><img" in browser.find_element(By.ID, "importance").get_attribute("textContent")


def drawn_axis(browser, chart):
    until(lambda: browser.execute_script("return document.body.dataset.drawn"), 60)
    script = "const { layout, data } = document.getElementById(arguments[0]); return [layout.yaxis.type, data.at(-1).y]"
    return browser.execute_script(script, chart)


@pytest.mark.browser
def test_a_metric_and_its_scale_can_be_chosen(browser, show):
    show(ledger := search(20))
    Select(browser.find_element(By.ID, "metric")).select_by_visible_text("kind_error")
    scale, values = drawn_axis(browser, "curves")
    assert values[:3] == pytest.approx([ledger.best.score / step for step in (1, 2, 3)])
    browser.find_element(By.ID, "log").click()
    assert {scale, drawn_axis(browser, "curves")[0]} == {"linear", "log"}
    assert "hours of n1-standard-4\n1.5" in browser.find_element(By.ID, "counts").text


@pytest.mark.browser
def test_searches_are_laid_over_each_other(browser, show):
    ledgers = [search(0), search(1, name=MARKUP), search(10_000), search(40)]
    ledgers[1].opened.spans, ledgers[2].opened.spans = [7], [6, 7, 8]
    assert show(*ledgers, title=MARKUP) == {"history", "curves"}
    assert drawn_axis(browser, "history")[1][-1] == pytest.approx(ledgers[-1].best.score)
    assert browser.find_elements(By.CSS_SELECTOR, "img, b, main a") == []
    assert browser.find_element(By.ID, "searches").text.count(MARKUP) >= 4
    names = browser.execute_script("return curves.data.map((trace) => trace.name)")
    assert names == ["2: 1970-01-01 00:16, span 7", "3: 1970-01-01 00:16, spans 6-8", "4: 1970-01-01 00:16, 2 min"]


def confirmed(folder, further, first=(0.30, 0.31, 0.32, 0.5, 0.6), incumbent=None):
    """A search on two workers whose three best trials then score `further`, where None is a failure."""
    driver = Driver(folder, ListScheduler(len(first)), Search(confirm=len(further[0])))
    while busy := [worker for worker in ("a/1", "b/1") if driver.ask(worker)]:
        driver.ledger.incumbent = driver.ledger.trials.get(incumbent)
        driver.wait(10, busy)
        for worker in busy:
            number, _, again = driver.ledger.leases[worker].id.partition("-again-")
            loss = further[int(number)][int(again) - 1] if again else first[int(number)]
            driver.finish(worker, loss or 0, "completed" if loss else "error")
    return driver.ledger


LUCKY_FIRST = [[0.44, 0.47, 0.43], [0.36, 0.41, 0.37], [0.34, 0.35, 0.33]]


@pytest.mark.browser
def test_the_finalists_are_shown_and_the_winner_heads_the_table(browser, show, tmp_path):
    assert "intervals" in show(confirmed(tmp_path, LUCKY_FIRST))
    assert column(browser, 0) == ["2", "1", "0", "3", "4"]
    assert column(browser, 3) == ["0.34", "0.38", "0.44667", "", ""]
    assert "2 (winner) 0.32 3 0.34 0.31516 to 0.36484" in browser.find_element(By.ID, "finalists").text
    assert "Trial 0 had the best first score, 0.3" in browser.find_element(By.ID, "explanation").text
    lanes = browser.execute_script("return timeline.data.map((trace) => [trace.name, trace.x.length])")
    assert lanes == [["completed", 5], ["finalist again", 9]]


@pytest.mark.parametrize(
    ("further", "incumbent", "words"),
    [
        (LUCKY_FIRST, None, "Trial 2 wins with the best mean, 0.34."),
        (LUCKY_FIRST, None, "overlaps that of trial 1, which"),
        ([[0.1, None], [0.4, 0.5], [0.6, 0.7]], None, "Trial 0's is better, but 1 of its runs failed"),
        ([[None, None], [0.4, 0.5], [0.6, 0.7]], None, "none of its further runs completed"),
        ([[0.3, 0.5], [0.31, 0.51], [0.6, 0.7]], "1", "Trial 1 won the earlier search, and keeps its place"),
    ],
)
def test_the_report_says_why_the_winner_stands(tmp_path, further, incumbent, words):
    assert words in finalists.explanation(confirmed(tmp_path, further, incumbent=incumbent))[1]


def test_the_parameter_that_decides_the_score_is_the_most_important():
    assert next(iter(axes.importances(search(200)))) == "rate"


def test_a_search_that_pruned_nearly_everything_still_shows_what_mattered():
    ledger = search(60, outcomes=["completed"] + ["pruned"] * 29)
    assert [trial.status.value for trial in axes.standings(ledger)] == ["completed"] * 2 + ["pruned"] * 58
    assert next(iter(axes.importances(ledger))) == "rate"


def test_a_parameter_that_was_hardly_ever_active_matters_little():
    ledger = search(40)
    for number, trial in enumerate(ledger.ranked()[-2:]):
        trial.values["momentum"] = 0.5 + number / 10
    assert axes.importances(ledger).get("momentum", 0) < 0.05  # Optuna 4 leaves it out.


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("choices", [(1, 2, 3), ("a", "b")])
def test_a_decisive_choice_outranks_numbers_that_change_nothing(choices, seed):
    ledger, chance = search(60, outcomes=["completed"]), random.Random(seed)
    for trial in ledger.trials.values():
        trial.values = {"choice": chance.choice(choices), "x": chance.random(), "y": chance.random()}
        trial.score = choices.index(trial.values["choice"]) + chance.random() / 10
    ledger.completed = ledger.best_first(ledger.completed)
    assert next(iter(axes.importances(ledger))) == "choice"


def test_tensorboard_reads_one_schema_with_the_conditional_column(tmp_path):
    ledger = search(10)
    hparams.write(ledger, Location.of(tmp_path))
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(tmp_path))
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(slice_size=99, allowed_statuses=api_pb2.Status.values())
    handler = list_session_groups.Handler(context.RequestContext(), backend, "", request)
    groups = {group.name: group for group in handler.run().session_groups}

    schema = backend.experiment_from_metadata(
        context.RequestContext(), "", True, backend.hparams_metadata(context.RequestContext(), ""), None
    )
    assert {info.name for info in schema.hparam_infos} == {"rate", "kind", "flag", "depth"}
    assert len(groups) == 10
    assert ("depth" in groups["0"].hparams, groups["1"].hparams["depth"].number_value) == (
        False,
        ledger.trials["1"].values["depth"],
    )
    score, shown = ledger.trials["1"].score, {each.name.tag: each.value for each in groups["1"].metric_values}
    assert shown == pytest.approx({"loss": score, "kind_error": score / 3})
    assert [point.step for point in runs.Tensors("trial_1", "kind_error by epoch")] == [1, 2, 3]
    assert (len(groups["2"].metric_values), groups["4"].sessions[0].status) == (0, api_pb2.STATUS_FAILURE)


def test_the_time_left_follows_the_trials_so_far_and_the_budget(tmp_path):
    for timeout, expected in ((None, 40), (25, 15)):
        driver = Driver(tmp_path / str(timeout), ListScheduler(9), Search(timeout=timeout))
        driver.ask("a/1")
        driver.wait(10, ["a/1"])
        driver.finish("a/1", 0.5)
        assert summary.summarise(driver.ledger, driver.clock.now).seconds_left == expected


@pytest.mark.parametrize("is_terminal", [False, True])
def test_live_progress(tmp_path, is_terminal):
    run, screen = State(Location.of(tmp_path)).new_run("ab"), io.StringIO()
    driver = Driver(tmp_path, run=run.name)
    with LiveView(
        run.state, "[red]Tuner", Console(file=screen, force_terminal=is_terminal, width=200, _environ={})
    ) as view:
        for outcome in ("error", "completed"):
            driver.ask("a/1")
            driver.finish("a/1", 0.25, outcome)
            view.show(run)
        driver.ask("b/1")
    assert (
        "2/3 trials done, 1 running, 1 failed | best loss 0.25 | 1/2 workers busy | about 0 s left" in screen.getvalue()
    )
    assert "[[red]Tuner]" in screen.getvalue()
    assert ("\x1b[" in screen.getvalue()) == is_terminal
    assert is_terminal or screen.getvalue().count("trials done") == 2, "plain lines come only now and then"


def test_the_pause_before_a_resumed_run_is_not_search_time(tmp_path):
    first = Driver(tmp_path)
    first.ask("a/1")
    first.wait(10, ["a/1"])
    first.finish("a/1")
    first.clock.now += 86400
    assert Driver(tmp_path, run="next day", clock=first.clock).ledger.elapsed(first.clock.now + 5) == 15


def test_json_for_scripts_has_no_nan():
    assert json.dumps(summary.strict_json({"a": [math.nan, -math.inf, 1.5]})) == '{"a": ["nan", "-inf", 1.5]}'
