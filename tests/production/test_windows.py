"""The record of windows: catching up, spans, and `append` that is safe to repeat."""

import shutil
from pathlib import Path

import pytest
from clikit import ITEMS, ends, firsts
from kit import SIMPLE, col, fetch, load, repeat, reply, task
from windowkit import (
    APPEND,
    DATES,
    QUIET_NIGHTS,
    TIMES,
    asked,
    day,
    failing_on,
    one_record_a_day,
    span,
    windowed,
)

IDS = "SELECT id FROM items"
AFTER = {"do": "runsql", "file": "after.sql"}


@pytest.fixture(autouse=True)
def shop(project, api):
    api.routes["*"] = one_record_a_day
    project.write(task=windowed())


def since(ago, **more):
    return {"window": {"since": day(ago), **more}}


def test_the_first_plain_run_loads_the_previous_day(api, run):
    ends(run(), 0, "1 added, 0 changed, 0 deleted")
    assert asked(api) == [(1, 0)]


def test_a_plain_run_catches_up_and_reads_the_previous_day_again(api, run):
    ends(run(ITEMS, *span(4, 3)), 0, f"still lacks {day(3)} to {day(0)}")
    ends(run(ITEMS, *span(1, 0)), 0)
    api.seen.clear()
    assert "lacks" not in ends(run(), 0, "3 windows")
    assert asked(api) == [(3, 2), (2, 1), (1, 0)]


def test_an_earlier_backfill_does_not_move_the_start(api, run):
    ends(run(), 0)
    assert "lacks" not in ends(run(ITEMS, *span(9, 8)), 0)
    ends(run(), 0)
    assert asked(api) == [(1, 0), (9, 8), (1, 0)]


def test_a_failed_window_does_not_stop_the_later_ones(project, api, run, sql):
    project.write(task=windowed(keys=since(3)))
    api.routes["*"] = failing_on(3)
    ends(run(), 1, f"has failed for {day(3)} to {day(2)}", "1 of 3 windows not completed")
    assert firsts(sql(IDS)) == [1, 2]


def test_a_failed_first_night_is_caught_up(api, run):
    api.routes["*"] = failing_on(2)
    ends(run(ITEMS, *span(2, 1)), 1)
    api.routes["*"] = one_record_a_day
    ends(run(), 0)
    assert asked(api) == [(2, 1), (2, 1), (1, 0)]


@pytest.mark.parametrize(
    ("definition", "windows"),
    [
        (windowed(), [(5, 0)]),
        (windowed(keys={"window": {"step": "2 days"}}), [(5, 3), (3, 1), (1, 0)]),
        (windowed(keys={"window": {"step": "6 hours"}}), [(5, 4), (4, 3), (3, 2), (2, 1), (1, 0)]),
        (windowed({"from": "{{ start_date }}"}), [(5,), (4,), (3,), (2,), (1,)]),
        (windowed({"from": "{{ start_date }}"}, keys={"window": {"step": "9 days"}}), [(5,), (4,), (3,), (2,), (1,)]),
        (windowed({"to": "{{ end_date }}"}), [(0,)]),
        (windowed({"from": "{{ end_date | shift(days=-1) }}"}), [(5,), (4,), (3,), (2,), (1,)]),
    ],
)
def test_the_windows_of_a_span(project, api, run, definition, windows):
    api.routes["*"] = reply({"id": 1})
    project.write(task=definition)
    ends(run(ITEMS, *span(5, 0)), 0)
    assert asked(api) == windows


def test_steps_of_calendar_months(project, api, run):
    project.write(task=windowed(keys={"window": {"step": "1 month"}}))
    ends(run(ITEMS, "--start", "2026-01-31", "--end", "2026-04-02"), 0)
    assert [request.query["to"] for request in api.seen] == ["2026-02-28", "2026-03-31", "2026-04-02"]


@pytest.mark.parametrize("params", [DATES, {name: text[:-2] + "| strftime('%F') }}" for name, text in TIMES.items()}])
def test_a_task_that_uses_only_dates_loads_whole_days(project, api, run, params):
    project.write(task=windowed(params))
    ends(run(ITEMS, "--start", f"{day(3)}T08:00", "--end", f"{day(3)}T09:00"), 0, f"lacks {day(2)} to")
    assert asked(api) == [(3, 2)]


@pytest.mark.parametrize(("source", "ago", "reason"), [({"method": "POST"}, 3, "GET"), ({}, 33, "31 days")])
def test_what_is_caught_up_only_with_the_key(project, api, run, source, ago, reason):
    actions = [fetch(params=DATES, **source), load(col("id", "int"))]
    project.write(task=task(*actions))
    ends(run(ITEMS, *span(ago, ago - 1)), 0)
    ends(run(), 0, f"still lacks {day(ago - 1)} to {day(1)}", reason)
    assert len(asked(api)) == 2
    project.write(task=task(*actions, window={}))
    ends(run(), 0)
    assert len(asked(api)) == ago - 1


def test_a_dry_run_lists_the_windows_and_changes_nothing(project, api, run, sql):
    project.write(task=windowed(keys=since(2)))
    ends(run(ITEMS, "--dry-run"), 0, f"for {day(2)} to {day(1)}\n", f"for {day(1)} to {day(0)}\n")
    assert (api.seen, sql("SELECT to_regnamespace('_haulwork'), to_regclass('items')")) == ([], [(None, None)])


@pytest.mark.parametrize(
    "words",
    [span(1, 1), ("--forget",), ("--resume", *span(2, 1)), ("--assume-loaded", *span(2, -2))],
)
def test_wrong_commands(api, run, words):
    ends(run(ITEMS, *words), 2)
    assert api.seen == []


def test_assuming_and_forgetting_load_nothing(project, api, run):
    project.write(task=windowed(keys=since(4)))
    ends(run(ITEMS, "--assume-loaded", *span(4, 1)), 0, "as loaded")
    ends(run(ITEMS, "--forget", *span(3, 2)), 0, "as missing")
    ends(run(ITEMS, "--forget", *span(4, 3), "--dry-run"), 0, f"would record {day(4)} to {day(3)} as missing")
    ends(run(), 0)
    assert asked(api) == [(3, 2), (1, 0)]


def test_append_takes_only_the_missing_part(project, api, run, sql):
    project.write(task=windowed(**APPEND))
    ends(run(ITEMS, *span(3, 2)), 0)
    planned = ends(run(ITEMS, *span(5, 2), "--dry-run"), 0)
    assert [line for line in planned.splitlines() if line.startswith("would run")] == [
        f"would run {ITEMS} for {day(5)} to {day(3)}",
        f"would run {ITEMS} for {day(3)} to {day(2)}, without appending it again",
    ]
    ends(run(ITEMS, *span(5, 0)), 0, f"already appended, so not appended again: {day(3)} to {day(2)}")
    assert (asked(api), firsts(sql(IDS))) == ([(3, 2), (5, 3), (2, 0)], [1, 2, 3, 4, 5])


@pytest.mark.parametrize(("key", "requests"), [("", 1), (", CONSTRAINT ak_{{target_table}}_4_uniq UNIQUE (id)", 2)])
def test_a_merge_with_nothing_to_merge_on_is_an_append(project, api, run, sql, key, requests):
    project.write(task=windowed(pkcols=[]), ddl=f"CREATE TABLE items (id int{key})")
    ends(run(), 0)
    ends(run(), 0)
    assert (sql(IDS), len(api.seen)) == ([(1,)], requests)


def test_a_repeated_append_runs_the_later_actions_and_not_the_earlier(project, api, run, sql):
    definition = windowed(after=[AFTER], **APPEND)
    definition["actions"].insert(0, {"do": "runsql", "file": "empty.sql"})
    project.write(task=definition, files={"empty.sql": "TRUNCATE items", "after.sql": "INSERT INTO done VALUES (1)"})
    ends(run(), 1, "failed at 4-runsql")
    sql("CREATE TABLE done (n int)")
    ends(run(), 0, "already appended")
    assert (asked(api), sql(IDS), sql("TABLE done")) == ([(1, 0)], [(1,)], [(1,)])


def test_a_merge_before_a_repeated_append_runs_with_its_request(project, api, run, sql):
    api.routes["/more"] = reply([{"id": 7}])
    appending = windowed(path="/more", **APPEND)["actions"]
    ddl = "CREATE TABLE items (id int PRIMARY KEY)"
    project.write(task=windowed(after=appending), ddl=ddl)
    ends(run(), 0)
    ends(run(), 0, "already appended")
    assert [request.path for request in api.seen] == ["/items", "/more", "/items"]
    assert sorted(firsts(sql(IDS))) == [1, 7]


def test_an_edit_of_the_actions_doubles_nothing(project, run, sql):
    project.write(task=windowed(**APPEND))
    ends(run(), 0)
    edited = task(AFTER, fetch(params=DATES), load(col("id", "int"), **APPEND))
    edited["actions"][1]["single_destination"] = edited["actions"][2]["origin"] = {"file": "other.json"}
    project.write(task=edited, files={"after.sql": "SELECT 1"})
    ends(run(), 0, "already appended")
    assert sql(IDS) == [(1,)]


@pytest.mark.parametrize(("keys", "status", "ids"), [({}, 0, [1]), (APPEND, 1, [])])
def test_a_tolerated_failure_leaves_the_window_missing(project, api, run, sql, keys, status, ids):
    api.routes["/items/2"] = reply(status=500)
    api.routes["/items/1"] = reply({"id": 1})
    repeated = repeat(1, 2, source={"params": DATES}, continue_on_error=True)
    project.write(task=task(repeated, load(col("id", "int"), index=True, **keys)))
    ends(run(), status, f"still lacks {day(1)} to {day(0)}")
    assert firsts(sql(IDS)) == ids


def test_only_time_that_has_passed_is_loaded(project, run, sql):
    ends(run(ITEMS, *span(1, -2)), 0)
    assert sql("SELECT (end_at AT TIME ZONE 'UTC')::date::text FROM _haulwork.windows WHERE state = 'loaded'") == [
        (day(0),)
    ]


def test_a_window_in_the_future_does_not_start_the_count(run):
    ends(run(ITEMS, *span(-5, -6)), 0)
    ends(run(ITEMS, *span(3, 2)), 0, f"still lacks {day(2)}")


def test_a_shadow_that_uses_the_window(project, run, sql):
    definition = task({"do": "shadow", "input": "q.sql"}, **since(2))
    project.write(task=definition, files={"q.sql": "SELECT '{{start_date}}' AS day"})
    assert "lacks" not in ends(run(), 0, "2 windows")
    assert "windows" not in ends(run(), 0)
    assert sql("TABLE items") == [(day(1),)]


def test_a_kept_read_is_not_appended_beside_a_part_of_its_window(project, run, sql):
    sql("CREATE TABLE items (id int CHECK (id <> 3))")
    project.write(task=windowed(**APPEND))
    ends(run(ITEMS, *span(3, 1)), 1, "--resume")
    ends(run(ITEMS, *span(2, 1)), 0)
    sql("ALTER TABLE items DROP CONSTRAINT items_id_check")
    ends(run(ITEMS, "--resume"), 1, "has been appended since")
    assert sql(IDS) == [(2,)]


@pytest.mark.parametrize("words", [span(1, -1), ("--start", day(0), "--end", f"{day(0)}T00:00:01")])
def test_append_refuses_an_end_in_the_future(project, api, run, words):
    project.write(task=windowed(**APPEND))
    ends(run(ITEMS, *words), 1, "has not ended yet")
    assert api.seen == []


def test_a_window_commits_with_its_rows(project, run):
    ddl = "CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE items (id int UNIQUE REFERENCES p INITIALLY DEFERRED)"
    project.write(ddl=ddl)
    ends(run(), 1, f"still lacks {day(1)}")


def test_sql_that_uses_the_window_commits_whole_with_it(project, run, sql):
    files = {
        "a.sql": "INSERT INTO items VALUES ('{{start_date}}'); COMMIT",
        "b.sql": f"SELECT 1 / (date '{{{{ end_date }}}}' - '{day(1)}')",
    }
    definition = task({"do": "runsql", "file": ["a.sql", "b.sql"]}, **since(3))
    project.write(task=definition, ddl="CREATE TABLE items (day date)", files=files)
    ends(run(), 1, f"still lacks {day(2)} to {day(1)}")
    assert firsts(sql("SELECT day::text FROM items")) == [day(3), day(1)]


@pytest.mark.parametrize("by", ["run", "deploy", "hand"])
def test_a_table_that_is_created_again_starts_over(project, run, deploy, sql, by):
    definition = windowed(after=[AFTER], keys=since(2), **APPEND)
    project.write(task=definition, ddl="CREATE TABLE items (id int)", files={"after.sql": "ANALYZE items"})
    ends(run(), 0)
    sql("DROP TABLE items")
    if by == "deploy":
        ends(deploy(), 0)
        assert sql("TABLE _haulwork.windows") == []
    elif by == "hand":
        sql("CREATE TABLE items (id int)")
    ends(run(), 0)
    assert firsts(sql(IDS)) == [1, 2]


def test_a_restored_table_keeps_its_windows(project, run, sql):
    project.write(task=windowed(**APPEND))
    ends(run(), 0)
    sql("CREATE TABLE copy AS TABLE items; DROP TABLE items; ALTER TABLE copy RENAME TO items")
    ends(run(), 0, "already appended")


def test_windows_follow_a_renamed_route(project, run, sql):
    project.write(task=windowed(**APPEND))
    ends(run(ITEMS, *span(3, 2)), 0)
    (project.root / "routes/shop").rename(project.root / "routes/store")
    ends(run("routes"), 0)
    assert (firsts(sql(IDS)), sql("SELECT DISTINCT task FROM _haulwork.windows")) == (
        [1, 2, 3],
        [("store.public.items",)],
    )


def test_another_source_does_not_take_over_the_windows(project, run, sql):
    ends(run(ITEMS, *span(3, 2)), 0)
    project.write(task=windowed(path="/others"))
    shutil.move(project.root / "routes/shop", project.root / "routes/store")
    ends(run("routes"), 0)
    assert firsts(sql(IDS)) == [1, 3]


def test_a_user_who_may_not_record_is_told_the_grant(project, api, run, deploy, sql, user):
    ends(deploy(), 0)
    loader = user("ALL ON items")
    output = ends(run(url=loader), 1, "may not write _haulwork.windows")
    assert api.seen == []
    sql(output.partition("have a DBA run: ")[2].splitlines()[0])
    ends(run(url=loader), 0)


def test_an_auditor_who_may_not_read_the_windows_is_told_the_grant(project, run, sql, user):
    ends(run(), 0)
    sql("REVOKE SELECT ON _haulwork.windows FROM PUBLIC")
    audit = project.run(f"--haulwork-audit={user('SELECT ON items')}", "--haulwork-strict")
    audit.fails("audit", "missing windows go unseen", "GRANT SELECT ON _haulwork.windows TO user_")


def test_a_task_without_a_window_needs_no_right(project, api, run, deploy, user):
    ends(deploy(), 0)
    api.routes["*"] = reply({"id": 1})
    project.write(task=task(SIMPLE["actions"][0], load(col("id", "int"))))
    ends(run(url=user("ALL ON items")), 0)


def test_a_record_of_format_1(project, api, run, sql):
    sql(Path(__file__).with_name("windows_format_1.sql").read_text())
    project.write(task=windowed(**APPEND), test=QUIET_NIGHTS)
    ends(run(ITEMS, "--start", "2026-03-01", "--end", "2026-03-07"), 0)
    assert [request.query["from"] for request in api.seen] == ["2026-03-02", "2026-03-04", "2026-03-06"]
    sql("UPDATE _haulwork.windows SET format = 2")
    ends(run(), 2, "has format 2", "upgrade")
