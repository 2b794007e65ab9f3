"""The item `reconcile`, on tables that `haulwork run` has loaded from a loopback API."""

from datetime import UTC, datetime

import pytest
from kit import col, fetch, load, repeat, reply, task

from pytest_haulwork.database.sql.database import connect

DDL = "CREATE TABLE items (id int PRIMARY KEY, name text, price numeric(6,2), changed date, seen timestamptz)"
COLS = [col("id", "int"), col("name"), col("price", "numeric"), col("changed", "date")]
STAMP = {"name": "seen", "from": "const", "data": "clock_timestamp()", "type": "raw"}
BOTH_ENDS = {"from": "{{ start_date }}", "to": "{{ end_date }}"}


def record(id, name="a", changed="2026-03-01", **more):
    return {"id": id, "name": name, "price": 1.5, "changed": changed, **more}


@pytest.fixture
def loaded(project, api, haulwork, database_url):
    """Loads records into production, and gives a function that reconciles it with others."""

    def reconcile(records, *options):
        api.routes["/items"] = reply(records)
        return project.run(f"--haulwork-audit={database_url}", "--haulwork-live", "-k", "reconcile", *options)

    def load_first(definition, records, **files):
        project.write(task=definition, **({"ddl": DDL} | files))
        api.routes["/items"] = reply(records)
        span = ("--start", "2026-03-01", "--end", "2026-03-02")
        status, said = haulwork("run", "routes", "--db", database_url, *span)
        assert status == 0, said
        return reconcile

    return load_first


def test_equal_rows_are_quiet_and_raw_columns_are_left_out(loaded):
    records = [record(1), record(2, None)]
    loaded(task(fetch(), load(*COLS, STAMP)), records)(records).is_quiet()


def test_without_a_window_each_kind_of_difference_warns(loaded, database_url):
    reconcile = loaded(task(fetch(), load(*COLS)), [record(1), record(2), record(3)])
    run = reconcile([record(1), record(2, "secret-value"), *map(record, range(11, 18))]).is_green()
    run.says("lacks 7 rows of the API's 9 records", "{id: 15}", "and 2 more", "1 row whose values differ", "in `name`")
    run.says("1 row that the source no longer has", "{id: 3}").never_says("{id: 16}", "secret-value")
    with connect(database_url) as production:
        assert production.execute("SELECT count(*) FROM items").fetchone() == (3,)


def test_a_row_that_a_loaded_window_lacks_is_an_error(loaded, api):
    reconcile = loaded(task(fetch(params=BOTH_ENDS), load(*COLS)), [record(1), record(2)])
    reconcile([record(1)]).is_quiet()
    assert api.seen[-1].query == {"from": "2026-03-01", "to": "2026-03-02"}
    reconcile([record(1, "b")]).is_green().says("[source-differs]")
    reconcile([record(1), record(3)]).fails("reconcile", "{id: 3}", "--start 2026-03-01 --end 2026-03-02")


def test_live_window_chooses_what_is_read(loaded, api, project):
    reconcile = loaded(task(fetch(params=BOTH_ENDS), load(*COLS)), [record(1)])
    project.write(test={"live": {"window": {"start": "2026-02-27", "end": "2026-03-02"}}})
    reconcile([record(1), record(2)]).is_green().says("lacks 1 row")  # a part of that window was never loaded
    assert api.seen[-1].query == {"from": "2026-02-27", "to": "2026-03-02"}


@pytest.mark.parametrize(("strategy", "warns"), [("merge", False), ("replace", True)])
def test_rows_that_the_source_has_dropped_warn_only_under_replace(loaded, strategy, warns):
    reconcile = loaded(task(fetch(), load(*COLS, strategy=strategy)), [record(1), record(2)])
    run = reconcile([record(1)]).is_green().says("1 row that the source no longer has", "{id: 2}")
    assert ("[source-differs]" in run.output) == warns


def test_an_open_window_may_have_gained_records(loaded):
    reconcile = loaded(task(fetch(params={"since": "{{ start_date }}"}), load(*COLS)), [record(1)])
    reconcile([record(1), record(2)]).is_green().says("lacks 1 row")


def test_newest_tells_a_lost_record_from_a_later_one(loaded):
    first = [record(1, changed="2026-02-01"), record(2)]
    reconcile = loaded(task(fetch(), load(*COLS, newest="changed")), first)
    reconcile([*first, record(3, changed="2026-03-02")]).is_green().says("lacks 1 row")
    reconcile([*first, record(3)]).fails("reconcile", "lacks 1 row", "the same or a later `changed` are loaded")
    reconcile([record(1, "b", "2026-02-02"), record(2)]).fails("reconcile", "1 row whose values differ")
    reconcile([first[0], record(2, "older", "2026-01-01")]).is_quiet()


def test_a_deletion_that_production_has_missed(loaded):
    reconcile = loaded(task(fetch(params=BOTH_ENDS), load(*COLS, deleted="gone")), [record(1), record(2)])
    reconcile([record(1), {"id": 9, "gone": True}]).is_quiet()
    reconcile([record(1), {"id": 2, "gone": True}]).says("1 row that the source has deleted", "{id: 2}")


def test_a_sample_says_nothing_of_the_other_rows(loaded, api):
    for number in (1, 2, 3):
        api.routes[f"/items/{number}"] = reply([record(number)])
    reconcile = loaded(task(repeat(1, 2, 3), load(*COLS, index=True)), [])
    reconcile([], "--haulwork-limit=1").is_quiet().says("1 request")


def test_what_the_tasks_sql_changes_is_no_difference(loaded):
    tidy = {"tidy.sql": "DELETE FROM items WHERE name = 'test'; UPDATE items SET name = upper(name)"}
    records = [record(1), record(2, "test")]
    reconcile = loaded(task(fetch(), load(*COLS), {"do": "runsql", "file": "tidy.sql"}), records, files=tidy)
    reconcile(records).is_quiet()
    reconcile([record(1, price=2), records[1]]).says("in `price`")


def test_productions_own_types_decide_where_there_is_no_ddl(project, api, database_url):
    with connect(database_url) as production:
        production.execute("CREATE TABLE items (id bigint, price numeric(4,1), tags jsonb)")
        production.execute("""INSERT INTO items VALUES (1, 1.3, '{"b": [1], "a": null}')""")
    api.routes["/items"] = reply([{"id": 1, "price": 1.26, "tags": {"a": None, "b": [1]}}])
    project.write(task=task(fetch(), load(col("id", "int"), col("price", "numeric"), col("tags", "json"))))
    project.run(f"--haulwork-audit={database_url}", "--haulwork-live").is_quiet()


def test_an_empty_or_failing_read_is_never_a_plain_pass(loaded, api, project, database_url):
    reconcile = loaded(task(fetch(params=BOTH_ENDS), load(*COLS)), [record(1)])
    reconcile([]).is_green().says("gave no record for 2026-03-01 to 2026-03-02", "[unchecked]")
    api.routes["/items"] = reply({}, 404)
    project.run(f"--haulwork-audit={database_url}", "--haulwork-live").fails("reconcile", "404")


def test_a_personal_key_is_hidden(loaded):
    definition = task(fetch(), load(col("email"), pkcols=["email"]))
    reconcile = loaded(definition, [{"email": "old@example.com"}], ddl="CREATE TABLE items (email text PRIMARY KEY)")
    reconcile([{"email": "new@example.com"}]).says("lacks 1 row", "no longer has").never_says("old@", "new@")


def test_only_a_live_audit_of_a_keyed_load_has_the_item(project, api, database_url):
    def names(*options, **files):
        run = project.run(f"--haulwork-audit={database_url}", *options, **files)
        return sorted(name.rpartition("::")[2] for name in run.items)

    assert names(task=task(fetch(), load())) == ["audit", "definition"]
    assert names("--haulwork-live", task=task(fetch(), load(pkcols=[], strategy="append"))) == ["audit", "definition"]
    assert api.seen == []


def test_the_audit_finds_a_missing_window(loaded, haulwork, project, database_url):
    loaded(task(fetch(params=BOTH_ENDS), load(*COLS)), [record(1)])
    today = datetime.now(UTC).date().isoformat()
    haulwork("run", "routes", "--db", database_url, "--start", "2026-03-03", "--end", today)
    project.run(f"--haulwork-audit={database_url}").fails("audit", "2026-03-02 to 2026-03-03 [window-missing]")
    haulwork("run", "routes", "--db", database_url)
    project.run(f"--haulwork-audit={database_url}").is_quiet()


def test_nothing_is_fetched_for_a_table_that_production_lacks(project, api, database_url):
    run = project.run(f"--haulwork-audit={database_url}", "--haulwork-live", task=task(fetch(), load()))
    run.fails("reconcile", "nothing to compare")
    assert api.seen == []


def test_a_connection_that_production_has_closed_is_made_anew(loaded, api, project, database_url, needs_postgres):
    needs_postgres(14, "way to wait for a session's end")

    def slow_api(request):
        with connect(database_url) as admin:
            admin.execute("""SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
                WHERE datname = current_database() AND application_name = 'haulwork audit'""")
        return reply([record(1)])

    loaded(task(fetch(), load(*COLS)), [record(1)])
    api.routes["/items"] = slow_api
    project.run(f"--haulwork-audit={database_url}", "--haulwork-live").is_quiet()


def test_a_task_under_dapu_is_reconciled(project, api, production, database_url):
    api.routes["/items"] = reply([{"id": 1, "name": "a"}, {"id": 2, "name": "b"}, {"id": 3, "name": "c"}])
    project.write(route={"shop": {"url": api.url}}, task=task(fetch(), load()))
    options = (f"--haulwork-audit={database_url}", "--haulwork-live")
    project.run(*options).is_green().says("lacks 1 row", "{id: 3}")
    project.run(*options, test={"ignore": ["source-differs"]}).is_quiet()
    project.run(*options, test={"live": {"skip": True}}).skips("reconcile")
