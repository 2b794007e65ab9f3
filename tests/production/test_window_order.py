"""Windowed tasks that depend on each other."""

import pytest
from clikit import ITEMS, ends, firsts
from kit import col, fetch, load, repeat, reply, task
from windowkit import APPEND, DATES, day, days_ago, failing_on, one_record_a_day, span, windowed

LINES = "shop.public.lines"


@pytest.fixture(autouse=True)
def shop(project, api):
    api.routes["*"] = one_record_a_day
    project.write(task=windowed(keys={"window": {"since": day(3)}}))
    write_lines(project)


def write_lines(project, depends=ITEMS, **load_keys):
    definition = windowed(path="/lines", keys={"window": {"since": day(3)}, "depends": [depends]}, **load_keys)
    project.write(files={"/routes/shop/public/lines/haulwork.yaml": definition})


def write_mart(project):
    definition = task({"do": "runsql", "file": "q.sql"}, depends=[ITEMS])
    query = "CREATE TABLE IF NOT EXISTS mart (n int); INSERT INTO mart SELECT count(*) FROM items"
    project.write(files={"/routes/shop/public/mart/haulwork.yaml": definition, "/routes/shop/public/mart/q.sql": query})


def order_of(api):
    return " ".join(f"{request.path[1]}{days_ago(request.query['from'])}" for request in api.seen)


def test_window_by_window(api, run):
    ends(run("routes"), 0)
    assert order_of(api) == "i3 l3 i2 l2 i1 l1"


def test_a_window_follows_a_longer_one_of_its_dependency(project, api, run):
    project.write(task=windowed(keys={"window": {"since": day(3), "step": "2 days"}}))
    ends(run("routes"), 0)
    assert order_of(api) == "i3 l3 l2 i1 l1"


def test_a_task_without_a_window_runs_once_between_them(project, api, run, sql):
    write_mart(project)
    write_lines(project, depends="shop.public.mart")
    ends(run("routes"), 0)
    assert (order_of(api), sql("TABLE mart")) == ("i3 i2 i1 l3 l2 l1", [(3,)])


def test_a_window_waits_for_its_dependencys(api, run, sql):
    api.routes["/items"] = failing_on(2)
    ends(run("routes"), 1, f"{LINES} still lacks {day(2)} to {day(1)}")
    assert order_of(api) == "i3 l3 i2 i1 l1"
    del api.routes["/items"]
    ends(run("routes"), 0)
    assert firsts(sql("TABLE lines")) == [1, 2, 3]


def test_an_old_window_that_fails_again_does_not_hold_a_mart_back(project, api, run, sql):
    write_mart(project)
    write_lines(project, depends="shop.public.mart")
    api.routes["/items"] = failing_on(2)
    ends(run("routes"), 1, f"not run: {ITEMS} did not complete\n")
    ends(run("routes"), 1, f"{LINES} still lacks {day(2)} to {day(1)}")
    api.routes["/items"] = failing_on(2, 1)
    ends(run("routes"), 1, f"not run: {ITEMS} did not complete\n")
    assert sql("TABLE mart") == [(2,)]


def test_it_also_waits_for_a_dependency_that_another_command_runs(api, run):
    ends(run(ITEMS, *span(3, 1)), 0)
    ends(run(LINES), 1, f"{ITEMS} did not complete {day(1)} to {day(0)}")
    assert order_of(api) == "i3 l3 l2"


def test_a_first_night_that_had_to_wait_is_missing(project, api, run):
    project.write(files={"/routes/shop/public/lines/haulwork.yaml": windowed(path="/lines", keys={"depends": [ITEMS]})})
    api.routes["/items"] = failing_on(3)
    ends(run("routes", *span(3, 2)), 1, f"{LINES} still lacks {day(3)}")


@pytest.mark.parametrize(("keys", "status", "rows"), [({}, 0, [1]), (APPEND, 1, [])])
def test_what_builds_on_a_partial_window_stays_missing(project, api, run, sql, keys, status, rows):
    api.routes["/items/2"] = reply(status=500)
    repeated = repeat(1, 2, source={"params": DATES}, continue_on_error=True)
    project.write(task=task(repeated, load(col("id", "int"), index=True)))
    write_lines(project, **keys)
    ends(run("routes", *span(1, 0)), status, f"{LINES} still lacks {day(3)} to {day(0)}")
    assert firsts(sql("TABLE lines")) == rows


def test_a_task_that_loads_anothers_windowed_read(project, run, sql):
    loading = load(col("id", "int"), **APPEND) | {"origin": {"dir": ITEMS, "file": "r.json"}}
    project.write(task=task(fetch(params=DATES)))
    project.write(files={"/routes/shop/public/lines/haulwork.yaml": task(loading, depends=[ITEMS])})
    ends(run("routes", *span(3, 2)), 0)
    ends(run("routes"), 0)
    ends(run("routes"), 0)
    assert (firsts(sql("TABLE lines")), (project.task_dir / "r.json").exists()) == ([1, 2, 3], False)


@pytest.mark.parametrize("is_index", [False, True])
@pytest.mark.parametrize(("fetched", "asked"), [((3, 1), (2, 1)), ((3, 2), (3, 1))])
def test_another_command_appends_a_read_only_for_its_own_window(project, run, sql, is_index, fetched, asked):
    loading = load(col("id", "int"), index=is_index, **APPEND)
    loading["origin"] = loading["origin"] | {"dir": ITEMS}
    project.write(task=task(repeat(1, source={"params": DATES}) if is_index else fetch(params=DATES)))
    project.write(files={"/routes/shop/public/lines/haulwork.yaml": task(loading)})
    ends(run(ITEMS, *span(*fetched)), 0)
    ends(run(LINES, *span(*asked)), 1, "holds the read of", f"run it together with {ITEMS}")
    ends(run(LINES, *span(*fetched)), 0)
    ends(run(ITEMS, *span(*fetched)), 0)
    ends(run(LINES, *span(*fetched)), 0, "already appended")
    assert firsts(sql("TABLE lines")) == list(range(fetched[1] + 1, fetched[0] + 1))
