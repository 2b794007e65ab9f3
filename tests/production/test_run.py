import json
import shutil
import signal
import threading
from importlib.metadata import version

import pytest
from clikit import ITEMS, ends, other_task
from kit import DDL, SIMPLE, TASK, TWO, col, fetch, load, repeat, reply, task, wait_for

from pytest_haulwork.database.sql.database import Database, connect
from pytest_haulwork.production.realdatabase import holding_lock

BY_PARAM = (col("id", "int", "n", "params"), col("name"))
EXPORT = {"do": "export", "file": "q.sql", "cols": ["id"], "to": "direct"}


def replies_in(project):
    return sorted(path.name for path in project.task_dir.iterdir() if path.name.startswith(("restapi_", "unprocessed")))


def test_run_in_dependency_order(project, api, run, sql):
    api.routes = {"/items": reply(TWO), "*": reply({"name": "more"})}
    detail = {
        "do": "restapi",
        "api_source": {"api": "shop", "path": "/{{ n }}"},
        "repeat_sql": {"file": "q.sql", "mapping": {"n": 1}},
    }
    files = {
        "/routes/shop/a/details/haulwork.yaml": task(detail, load(*BY_PARAM, index=True), depends=[ITEMS]),
        "/routes/shop/a/details/q.sql": "SELECT id FROM items",
        "/ver/changes.yaml": {"files": [{"file": "a.sql"}]},
        "/ver/a.sql": "CREATE DOMAIN label AS text",
    }
    before = project.write(task=SIMPLE, ddl=DDL.replace("varchar(8)", "label"), files=files).contents()
    status, output = run("routes")
    assert (status, sql("TABLE a.details")) == (0, [(1, "more"), (2, "more")]), output
    assert [line.split()[:3] for line in output.splitlines()[-3:]] == [
        [ITEMS, "1", "request"],
        ["shop.a.details", "2", "requests"],
        ["ok:", "2", "tasks"],
    ]
    assert project.contents() == before
    api.routes["/items"] = reply(status=500)
    status, output = run("shop.a.details", TASK)
    assert (status, f"not run: {ITEMS} did not complete" in output) == (1, True)


def test_run_never_alters_a_table(project, api, run, sql):
    api.routes["/items"] = reply(TWO)
    sql("CREATE TABLE items (id int)")
    project.write(task=SIMPLE, ddl=DDL, files={"ver/002.sql": "ALTER TABLE items ADD name text"})
    ends(run(), 1, "has no column `name`")


@pytest.mark.parametrize(
    ("definition", "said"),
    [
        (task(fetch(), load(pkcols=["x"])), "pkcol-not-in-cols"),
        (task(fetch(), EXPORT), "cannot run `export`"),
        (task(fetch("/%UNSET%")), "UNSET is not set"),
    ],
)
def test_run_refuses_before_any_request(project, api, run, definition, said):
    project.write(task=definition, ddl=DDL, files={"q.sql": "SELECT 1"})
    status, output = run()
    assert (status, said in output, api.seen) == (1, True, [])


def test_overlapping_windows_add_no_duplicate(project, api, run, sql):
    api.routes["/items"] = lambda request: reply(
        [{"id": day, "name": request.query["a"]} for day in (int(request.query["a"][-1]), 5)]
    )
    project.write(task=task(fetch(params={"a": "{{ start_date }}", "b": "{{ end_date }}"}), load()))
    for day in "121":
        assert run(ITEMS, "--start", f"2026-07-0{day}", "--end", "2026-07-09")[0] == 0
    assert sql("TABLE items") == [(1, "2026-07-01"), (2, "2026-07-02"), (5, "2026-07-01")]
    assert run(ITEMS, "--start", "2026-07-01")[0] == 2


@pytest.mark.parametrize("strategy", ["merge", "append", "replace"])
def test_kill_during_the_load_loses_nothing(project, api, run, start, sql, strategy):
    sql("""CREATE TABLE items (id int, name text); INSERT INTO items VALUES (9, 'old');
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END';
        CREATE TRIGGER stall BEFORE INSERT ON items FOR EACH ROW WHEN (NEW.id = 3) EXECUTE FUNCTION stall();
        SELECT pg_advisory_lock(1)""")
    api.routes["*"] = reply({"name": "new"})
    project.write(task=task(repeat(1, 2, 3), load(*BY_PARAM, index=True, strategy=strategy)))
    process = start()
    wait_for(lambda: sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"))
    process.kill()
    process.wait()
    sql("SELECT pg_advisory_unlock(1)")
    assert sql("TABLE items") == [(9, "old")]
    assert run()[0] == 0
    assert sql("TABLE items") == [(1, "new"), (2, "new"), (3, "new"), (9, "old")][: 3 if strategy == "replace" else 4]
    assert replies_in(project) == []


def test_two_runs_at_once(project, api, start):
    api.routes["*"] = reply({})
    project.write(task=task(repeat(*range(100))))
    assert [process.wait() for process in [start(), start()]] == [0, 0]
    index = json.loads((project.task_dir / "unprocessed_files.json").read_text())
    assert [entry["params"]["n"] for entry in index] == list(range(100))


def test_two_checkouts_take_turns(project, api, start, sql, tmp_path):
    release = threading.Event()
    api.routes["/items"] = [lambda _: release.wait(60) and reply(TWO), reply([{"id": 1, "name": "later"}])]
    project.write(task=SIMPLE)
    shutil.copytree(project.root / "routes", tmp_path / "routes")
    first = start()
    wait_for(lambda: api.seen)
    second = start(folder=tmp_path)
    assert "waiting for public.items, which `haulwork run` (user " in second.stdout.readline()
    assert len(api.seen) == 1
    release.set()
    assert (first.wait(), second.wait(), sql("SELECT name FROM items WHERE id = 1")) == (0, 0, [("later",)])


def test_a_task_that_gives_up_waiting_for_its_table_stops_no_other(project, api, run, sql, database_url):
    api.routes["/items"] = reply(TWO)
    project.write(task=SIMPLE, files=other_task("shop.public.other"))
    sql(f"ALTER DATABASE {sql('SELECT current_database()')[0][0]} SET lock_timeout = 50")
    with connect(database_url) as other, holding_lock(Database(other), "public.items", print):
        output = ends(run("routes"), 1, "gave up waiting for public.items")
    assert [line.split(" s  ")[1] for line in output.splitlines() if " s  " in line] == ["failed at start", "ok"]


def test_sigterm_ends_a_run_as_ctrl_c_does(project, api, start):
    release = threading.Event()
    api.routes["/items"] = lambda _: release.wait(60) and reply(TWO)
    project.write(task=SIMPLE)
    process = start()
    wait_for(lambda: api.seen)
    process.send_signal(signal.SIGTERM)
    output = process.communicate()[0]
    release.set()
    ends((process.returncode, output), 130, " s  interrupted\nhaulwork: interrupted\n")


def test_dates_are_read_as_in_the_tests(project, api, run, sql, monkeypatch):
    name = sql("SELECT current_database()")[0][0]
    sql(f"ALTER DATABASE {name} SET timezone = 'Europe/Tallinn'; ALTER DATABASE {name} SET DateStyle = 'German, DMY'")
    monkeypatch.setenv("PGTZ", "Asia/Tokyo")
    api.routes["/items"] = reply([{"id": 1, "at": "2026-07-01 12:00:00"}])
    ddl = "CREATE TABLE items (id int PRIMARY KEY, at timestamptz, day date DEFAULT '01/02/2026')"
    project.write(task=task(fetch(), load(col("id", "int"), col("at", "timestamptz"))), ddl=ddl)
    ends(run(), 0)
    assert sql("SELECT (at AT TIME ZONE 'UTC')::text, day::text FROM items") == [("2026-07-01 12:00:00", "2026-01-02")]


@pytest.mark.parametrize(
    ("setup", "hour"),
    [
        ("ALTER DATABASE warehouse SET timezone = 'Europe/Tallinn'", 9),
        ("-- SET TIME ZONE 'Europe/Tallinn'\nSELECT 1", 12),
        ("CREATE EXTENSION absent; SET TIME ZONE 'Asia/Dubai'", 8),
    ],
)
def test_the_zone_that_setup_gives(project, api, run, sql, monkeypatch, setup, hour):
    sql(f"ALTER DATABASE {sql('SELECT current_database()')[0][0]} SET timezone = 'Asia/Dubai'")
    monkeypatch.setenv("PGTZ", "Asia/Tokyo")
    api.routes["/items"] = reply([{"id": 1, "at": "2026-07-01 12:00:00"}])
    files = {"/routes/haulwork.test.yaml": {"setup": ["dba.sql"]}, "/routes/dba.sql": setup}
    project.write(task=task(fetch(), load(col("id", "int"), col("at", "timestamptz"))), files=files)
    ends(run(), 0)
    assert sql("SELECT extract(hour FROM at AT TIME ZONE 'UTC') FROM items") == [(hour,)]


@pytest.mark.parametrize("more", ["", "CREATE EXTENSION absent; ALTER DATABASE warehouse SET timezone = 'UTC'"])
def test_a_date_style_that_setup_only_sets(project, api, run, sql, more):
    api.routes["/items"] = reply([{"id": 1, "day": "01/02/2026"}])
    files = {"/routes/haulwork.test.yaml": {"setup": ["a.sql"]}, "/routes/a.sql": f"SET DateStyle = 'SQL, DMY'; {more}"}
    project.write(task=task(fetch(), load(col("id", "int"), col("day", "date"))), files=files)
    ends(run(), 0)
    assert sql("SELECT day::text FROM items") == [("2026-02-01",)]


def test_the_databases_password_is_not_shown(project, haulwork, capsys, tmp_path):
    project.write(task=SIMPLE)
    url = f"postgresql://etl:Made-up-4471@/shop?host={tmp_path}"
    outputs = [ends(haulwork(command, ITEMS, "--db", url), 2, "cannot connect") for command in ("run", "deploy")]
    outputs.append(ends(haulwork("run", url, "--db", ITEMS), 2, "there is no task"))
    with pytest.raises(SystemExit):
        haulwork("deploy", ITEMS, "--db", ITEMS, f"--database={url}")
    assert "Made-up-4471" not in "".join([*outputs, *capsys.readouterr()])


def test_version(haulwork, capsys):
    with pytest.raises(SystemExit, match="0"):
        haulwork("--version")
    assert capsys.readouterr().out == f"haulwork {version('pytest-haulwork')}\n"


def test_replace_keeps_the_old_rows_when_a_trigger_drops_the_new(project, api, run, sql):
    sql("""CREATE TABLE items (id int, name text); INSERT INTO items VALUES (9, 'old');
        CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER t BEFORE INSERT ON items FOR EACH ROW EXECUTE FUNCTION f()""")
    api.routes["/items"] = reply(TWO)
    project.write(task=task(fetch(), load(strategy="replace")))
    assert (run()[0], sql("TABLE items")) == (1, [(9, "old")])
