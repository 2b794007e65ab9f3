"""What a run does and says when window after window fails, and which windows count as missing."""

import pytest
from clikit import ITEMS, ends, firsts
from kit import col, fetch, load, repeat, reply, task
from windowkit import APPEND, DATES, asked, day, days_ago, failing_on, one_record_a_day, span, windowed

from pytest_haulwork.production.run import plan

NINE_DAYS = {"window": {"since": day(9)}}
LINES = "/routes/shop/public/lines/haulwork.yaml"


def starts(api):
    return [start for start, _ in asked(api)]


def test_an_expired_token_is_tried_four_times_and_said_once(project, api, run, sql):
    api.routes["*"] = lambda request: reply({"error": "token expired", "id": f"r-{len(api.seen)}"}, 401)
    project.write(task=windowed(keys=NINE_DAYS), files={LINES: windowed(path="/lines", keys=NINE_DAYS)})
    output = ends(run("routes", "--quiet"), 1, "9 of 9 windows not completed, 5 of them not tried", "same error as")
    assert sorted(starts(api)) == [1, 1, 7, 7, 8, 8, 9, 9]
    assert (output.count("401 Unauthorized"), len(output.splitlines())) == (1, 8)
    assert "failed: 2 of 2 tasks did not complete" in output
    api.routes["*"] = one_record_a_day
    assert run("routes", "--quiet") == (0, "")
    assert firsts(sql("TABLE lines")) == list(range(1, 10))


@pytest.mark.parametrize(
    ("status", "error", "remedy"),
    [
        (400, "The access token has expired", "check the credentials"),
        (200, "invalid_auth", "check the credentials"),
        (400, "Invalid page token", "change the request"),
        (400, "Invalid author", "change the request"),
    ],
)
def test_the_remedy_follows_what_the_reply_says(project, api, run, status, error, remedy):
    api.routes["*"] = reply({"error": error}, status)
    project.write(task=windowed())
    ends(run(), 1, f"fix: {remedy}")


@pytest.mark.parametrize(("ending", "is_left_out"), [("", True), (" ON CONFLICT DO NOTHING", False)])
def test_sql_that_only_inserts_takes_each_window_once(project, api, run, sql, ending, is_left_out):
    insert = "INSERT INTO {{target_schema}}.{{target_table}} VALUES ('{{start_date}}')" + ending
    only_sql = task({"do": "runsql", "file": "q.sql"})
    project.write(task=only_sql, ddl="CREATE TABLE items (day date PRIMARY KEY)", files={"q.sql": insert})
    ends(run(), 0)
    assert ("already appended" in ends(run(), 0), len(sql("TABLE items"))) == (is_left_out, 1)


def test_a_repeat_whose_params_all_fail_has_the_cause_of_the_first(project, api, run):
    api.routes["*"] = reply(status=401)
    repeated = task(repeat(1, 2, continue_on_error=True), load(index=True))
    project.write(task=repeated, files={LINES: task(fetch(), load())})
    assert ends(run("routes"), 1, "fix: check the credentials").count("401 Unauthorized") == 1


@pytest.mark.parametrize("status", [200, 400, 401])
def test_a_bad_token_is_one_cause_whatever_its_status(project, api, run, status):
    api.routes["*"] = lambda request: reply({"error": "token expired", "id": "x" * len(api.seen)}, status)
    project.write(task=windowed(keys=NINE_DAYS), files={LINES: task(fetch(path="/lines"), load())})
    assert ends(run("routes"), 1, "5 of them not tried", "same error as").count("fix: ") == 1


def test_a_maintenance_page_is_one_cause(project, api, run):
    api.routes["*"] = reply(body=b"<html>Back soon</html>", Content_Type="text/html")
    project.write(task=windowed(keys=NINE_DAYS), files={LINES: task(fetch(path="/lines"), load())})
    assert ends(run("routes"), 1, "5 of them not tried", "same error as").count("Back soon") == 1


def test_a_refusal_of_one_path_is_said_for_each_task(project, api, run):
    api.routes["*"] = reply(status=404)
    project.write(task=windowed(), files={LINES: task(fetch(path="/lines"), load())})
    assert ends(run("routes"), 1).count("404 Not Found") == 2


def test_errors_that_differ_only_in_their_numbers_have_one_cause(project, api, run):
    api.routes["*"] = lambda request: reply([{"id": 1}], X_Total_Count=10 + len(api.seen))
    project.write(task=windowed(keys=NINE_DAYS))
    assert ends(run(), 1, "5 of them not tried").count("[paging-cut-short]") == 1


def test_windows_that_fail_in_different_ways_are_all_tried(project, api, run):
    api.routes["*"] = lambda request: reply(status=400 + days_ago(request.query["from"]) % 2 * 10)
    project.write(task=windowed(keys=NINE_DAYS))
    ends(run(), 1, "400 Bad Request", "410 Gone")
    assert starts(api) == list(range(9, 0, -1))


def test_the_newest_window_is_merged_again_after_the_older_ones(project, api, run, sql):
    def answer(request):
        ago = days_ago(request.query["from"])
        return reply(status=400) if ago > 2 else reply([{"id": 1, "name": f"{ago} days old"}])

    api.routes["*"] = answer
    project.write(task=task(fetch(params=DATES), load(), **NINE_DAYS))
    ends(run(), 1, "7 of 9 windows not completed")
    assert starts(api) == [9, 8, 7, 1, 6, 5, 4, 3, 2, 1]
    assert sql("TABLE items") == [(1, "1 days old")]


@pytest.mark.parametrize("jobs", ["1", "3"])
def test_tasks_that_share_a_reply_merge_the_newest_window_again_together(project, api, run, sql, jobs):
    def answer(request):
        ago = days_ago(request.query["from"])
        return reply(status=400) if ago > 3 else reply([{"id": 1, "name": f"{ago} days old"}])

    api.routes["*"] = answer
    copying = {"do": "filecopy", "origin": {"file": "r.json"}, "destination": {"file": "copy.json"}}
    child = task(load(origin={"file": "copy.json", "dir": ITEMS}), depends=[ITEMS])
    project.write(task=task(fetch(params=DATES), copying, load(), **NINE_DAYS), files={LINES: child})
    output = ends(run("routes", "--jobs", jobs), 1)
    assert sql("TABLE items") == sql("TABLE lines") == [(1, "1 days old")]
    assert (output.count("6 of 9 windows not completed"), "--resume" in output) == (2, False), output


@pytest.mark.parametrize("jobs", ["1", "3"])
def test_a_dependencys_newest_window_comes_forward_too(project, api, run, sql, jobs):
    api.routes["/items"] = one_record_a_day
    api.routes["/lines"] = failing_on(9, 8, 7)
    lines = windowed(path="/lines", keys=NINE_DAYS | {"depends": [ITEMS]}, **APPEND)
    project.write(task=windowed(keys=NINE_DAYS, **APPEND), files={LINES: lines})
    ends(run("routes", "--jobs", jobs), 1, "3 of 9 windows not completed")
    assert starts(api) == [ago for ago in (9, 8, 7, 1, 6, 5, 4, 3, 2) for _ in "ab"]
    assert (firsts(sql("TABLE items")), firsts(sql("TABLE lines"))) == (list(range(1, 10)), list(range(1, 7)))


def test_a_newest_window_that_must_wait_decides_nothing(project, api, run, sql):
    api.routes |= {"/items": failing_on(1), "/lines": failing_on(9, 8, 7)}
    lines = windowed(path="/lines", keys=NINE_DAYS | {"depends": [ITEMS]})
    project.write(task=windowed(keys=NINE_DAYS), files={LINES: lines})
    ends(run("routes"), 1)
    assert firsts(sql("TABLE lines")) == [2, 3, 4, 5, 6]


def test_a_task_that_loads_a_copy_of_a_reply_gets_each_window(project, api, run, sql):
    api.routes["*"] = failing_on(9, 8, 7)
    fetching, loading = windowed()["actions"]
    copying = {"do": "filecopy", "origin": {"file": "r.json"}, "destination": {"file": "copy.json"}}
    child = task(load(col("id", "int"), origin={"file": "copy.json", "dir": ITEMS}, **APPEND), depends=[ITEMS])
    project.write(task=task(fetching, copying, loading, **NINE_DAYS), files={LINES: child})
    ends(run("routes"), 1, f"a window was not run: {ITEMS} did not complete {day(9)} to {day(8)}, 3 of 9 windows")
    assert firsts(sql("TABLE lines")) == list(range(1, 7))
    api.routes["*"] = one_record_a_day
    assert run("routes", "--quiet") == (0, "")
    assert firsts(sql("TABLE items")) == firsts(sql("TABLE lines")) == list(range(1, 10))


def test_a_backfill_that_was_given_up_is_caught_up_with_its_dependents(project, api, run, sql):
    api.routes["*"] = one_record_a_day
    daily = {"window": {"step": "1 day"}}
    project.write(task=windowed(keys=daily), files={LINES: windowed(path="/lines", keys=daily | {"depends": [ITEMS]})})
    ends(run("routes"), 0)
    api.routes["/items"] = reply(status=401)
    ends(run("routes", *span(9, 3)), 1, "2 of them not tried", f"still lacks {day(9)} to {day(3)}")
    del api.routes["/items"]
    ends(run("routes", *span(1, 0)), 0, "ok: 2 tasks completed, but windows are still missing")
    ends(run("routes"), 0)
    assert firsts(sql("TABLE items")) == firsts(sql("TABLE lines")) == [1, 4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize(("last_day", "step", "is_missing"), [(1, 1, False), (2, 1, True), (7, 7, False), (8, 7, True)])
def test_the_audit_finds_that_the_runs_have_stopped(project, api, run, database_url, last_day, step, is_missing):
    api.routes["*"] = one_record_a_day
    project.write(task=windowed(keys={"window": {"step": f"{step} days"}}))
    ends(run(ITEMS, *span(last_day + 1, last_day)), 0)
    audit = project.run(f"--haulwork-audit={database_url}")
    if is_missing:
        audit.fails("audit", f"not been loaded for {day(last_day)} to {day(step)} [window-missing]")
    else:
        audit.is_quiet()


def test_a_read_that_is_cut_short_fails_the_run_and_holds_nothing_back(project, api, run, sql):
    paging = {"type": "cursor", "cursor_path": "next"}
    mart = {LINES: task({"do": "shadow", "input": "q.sql"}, depends=[ITEMS]), LINES[:-13] + "q.sql": "TABLE items"}
    pages = [reply({"items": [{"id": number}], "next": "again"}) for number in (1, 2)]
    api.routes["/items"] = pages
    project.write(task=task(fetch(records_path="items", pagination=paging), load(col("id", "int"))), files=mart)
    ends(run("routes"), 1, "[paging-cut-short]", "incomplete: a read was cut short", "ok, 2 rows")
    assert firsts(sql("TABLE lines")) == [1, 2]
    project.write(task=task(fetch(records_path="items", pagination=paging | {"max_pages": 1}), load(col("id", "int"))))
    ends(run("routes"), 0, "[paging-cut-short]")


def test_a_crash_in_planning_fails_only_that_task(project, api, run, sql, monkeypatch):
    api.routes["*"] = reply([{"id": 1, "name": "a"}])
    project.write(task=windowed(), files={LINES: task(fetch(), load())})
    monkeypatch.setattr(plan, "_schedule", lambda *_: 1 / 0)
    status, output = run("routes")
    assert (status, "unexpected ZeroDivisionError" in output, sql("TABLE lines")) == (1, True, [(1, "a")])
