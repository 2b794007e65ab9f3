"""The plan of a run, made from definitions, coverage and a time, without any database."""

from datetime import UTC, datetime

import pytest
from clikit import ITEMS
from kit import SIMPLE, col, fetch, load, task
from windowkit import APPEND, DATES, TIMES, windowed

from pytest_haulwork import HaulworkError
from pytest_haulwork.definitions.project import Project
from pytest_haulwork.definitions.window import Window
from pytest_haulwork.production.run.plan import (
    LoadWindow,
    Prepare,
    Refuse,
    Resume,
    RunOnce,
    Skip,
    plan,
    plan_marks,
)
from pytest_haulwork.production.windows.coverage import Coverage
from pytest_haulwork.production.windows.record import WindowLine, recorded_actions

LINES = "shop.public.lines"
MART = "shop.public.mart"
NOW = datetime(2026, 3, 10, 2, tzinfo=UTC)
SINCE_THE_7TH = {"window": {"since": "2026-03-07"}}


def march(first, after_last):
    return Window(datetime(2026, 3, first, tzinfo=UTC), datetime(2026, 3, after_last, tzinfo=UTC))


@pytest.fixture
def define(project):
    """Writes tasks, and gives them with the empty coverage of those that record windows."""

    def define(**definitions):
        files = {f"/routes/shop/public/{table}/haulwork.yaml": text for table, text in definitions.items()}
        project.write(files=files, route={"runner": "haulwork", "shop": {"url": "%SHOP_URL%"}})
        read = Project(project.root / "routes")
        tasks = [read.files(f"shop.public.{table}") for table in definitions]
        coverage = {}
        for files in tasks:
            if actions := recorded_actions(files):
                coverage[files.task.id] = Coverage(files.task, actions)
        return tasks, coverage

    return define


def record(coverage, state, window):
    for action in coverage.actions:
        coverage.add_line(WindowLine(0, action.name, window, state, None))


def windows_in(steps, task_id=ITEMS):
    return [step.window for step in steps if isinstance(step, LoadWindow) and step.task_id == task_id]


def test_a_first_night_loads_the_previous_day(define):
    day = march(9, 10)
    assert plan(*define(items=windowed()), NOW) == [
        Prepare(ITEMS, (day,)),
        LoadWindow(ITEMS, day, number=1, count=1, is_asked=True),
    ]


@pytest.mark.parametrize(("span", "seen"), [(None, march(9, 10)), (march(1, 5), march(1, 5))])
def test_a_task_without_a_window_runs_once(define, span, seen):
    assert plan(*define(items=SIMPLE), NOW, span=span) == [Prepare(ITEMS), RunOnce(ITEMS, seen)]


def test_a_night_catches_up_and_loads_the_previous_day_again(define):
    tasks, coverage = define(items=windowed(keys=SINCE_THE_7TH))
    record(coverage[ITEMS], "tried", march(7, 8))
    record(coverage[ITEMS], "loaded", march(8, 10))
    prepare, *loads = plan(tasks, coverage, NOW)
    assert [(step.window, step.is_asked) for step in loads] == [(march(7, 8), False), (march(9, 10), True)]
    assert prepare.tried_before == (march(7, 9),)


def test_planning_leaves_the_coverage_as_it_was(define):
    tasks, coverage = define(items=windowed(keys=SINCE_THE_7TH))
    record(coverage[ITEMS], "loaded", march(8, 9))
    assert plan(tasks, coverage, NOW) == plan(tasks, coverage, NOW)
    assert list(coverage[ITEMS].missing(march(9, 10).end)) == [march(7, 8), march(9, 10)]


def test_a_long_gap_is_left_out_with_the_reason(define):
    tasks, coverage = define(items=windowed())
    record(coverage[ITEMS], "loaded", Window.parse("2026-01-01", "2026-01-02"))
    steps = plan(tasks, coverage, NOW)
    assert windows_in(steps) == [march(9, 10)]
    assert "more than 31 days" in steps[0].why_not_all


def test_a_task_whose_time_has_not_come_is_only_prepared(define):
    assert plan(*define(items=windowed(keys={"window": {"since": "2026-04-01"}})), NOW) == [Prepare(ITEMS)]


@pytest.mark.parametrize(
    ("definition", "windows"),
    [
        (windowed(), [march(1, 4)]),
        (windowed(keys={"window": {"step": "2 days"}}), [march(1, 3), march(3, 4)]),
        (windowed({"day": "{{ start_date }}"}), [march(1, 2), march(2, 3), march(3, 4)]),
    ],
)
def test_a_span_is_split_as_the_task_can_read_it(define, definition, windows):
    assert windows_in(plan(*define(items=definition), NOW, span=march(1, 4))) == windows


def test_a_refused_task_leaves_the_others_in_the_plan(define):
    refusal, *others = plan(*define(items=windowed(**APPEND), lines=windowed()), NOW, span=march(9, 12))
    assert isinstance(refusal, Refuse)
    assert "has not ended yet" in refusal.errors[0].message
    assert (windows_in(others), windows_in(others, LINES)) == ([], [march(9, 12)])


@pytest.mark.parametrize(("status", "is_problem"), [("active", True), ("old", False)])
def test_skipping_is_a_problem_only_for_an_active_task(define, status, is_problem):
    steps = plan(*define(items=windowed(keys={"status": status})), NOW, skipped={ITEMS: "why"})
    assert steps == [Skip(ITEMS, "why", is_problem=is_problem)]


def test_dependents_follow_window_by_window_and_a_mart_comes_last(define):
    tasks, coverage = define(
        items=windowed(keys=SINCE_THE_7TH),
        mart=task({"do": "runsql", "file": "q.sql"}, depends=[ITEMS]),
        lines=windowed(keys={**SINCE_THE_7TH, "depends": [ITEMS]}),
    )
    steps = [step for step in plan(tasks, coverage, NOW) if not isinstance(step, Prepare)]
    assert [step.task_id for step in steps] == [ITEMS, LINES] * 3 + [MART]
    assert [step.window.start.day for step in steps] == [7, 7, 8, 8, 9, 9, 9]


def test_nothing_is_fetched_that_the_loading_task_has_appended(define):
    loading = load(col("id", "int"), **APPEND) | {"origin": {"dir": ITEMS, "file": "r.json"}}
    tasks, coverage = define(items=task(fetch(params=DATES)), lines=task(loading, depends=[ITEMS]))
    record(coverage[LINES], "loaded", march(2, 3))
    steps = plan(tasks, coverage, NOW, span=march(1, 4))
    assert windows_in(steps) == windows_in(steps, LINES) == [march(1, 2), march(3, 4)]


def test_resuming_fetches_nothing_and_runs_the_marts(define):
    tasks, coverage = define(items=windowed(), mart=task({"do": "runsql", "file": "q.sql"}, depends=[ITEMS]))
    assert plan(tasks, coverage, NOW, resume=True) == [Resume(ITEMS), Prepare(MART), RunOnce(MART, march(9, 10))]


def test_a_mark_grows_to_whole_days_where_the_task_uses_only_dates(define):
    _, coverage = define(items=windowed(), lines=windowed(TIMES))
    hours = Window.parse("2026-03-01T06:00", "2026-03-01T09:00")
    marks = plan_marks(coverage, NOW, hours, "forgotten")
    assert marks == {ITEMS: march(1, 2), LINES: hours}


def test_the_future_cannot_be_assumed_loaded(define):
    _, coverage = define(items=windowed())
    with pytest.raises(HaulworkError, match="has not ended yet"):
        plan_marks(coverage, NOW, march(9, 11), "assumed")
