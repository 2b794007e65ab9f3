import signal
from pathlib import Path

import pytest
from clikit import COLUMNS, ITEMS, LINES, TABLES, WAITING, ends, firsts, other_task, project_files
from kit import DDL, SIMPLE, TWO, col, fetch, load, reply, task, wait_for

from pytest_haulwork.database.sql.database import connect
from pytest_haulwork.definitions.project import Conf
from pytest_haulwork.rules.dapu.meta import meta_ddl, registration_sql

ADD_PHONE = {"ver/002.sql": "ALTER TABLE items ADD phone text"}
WITH_PHONE = task(fetch(), load(col("id", "int"), col("phone", data="name")))
OLD_TABLE = "CREATE TABLE items (id int PRIMARY KEY, name text); INSERT INTO items VALUES (9, 'old')"
STALL = "SELECT pg_advisory_xact_lock(1);"


@pytest.fixture(autouse=True)
def shop(project, api):
    api.routes["/items"] = reply(TWO)
    project.write(task=SIMPLE, ddl=DDL)


def test_run_refuses_pending_files_until_they_are_deployed(project, api, run, deploy, sql):
    ends(run(), 0, "created public.items")
    project.write(files=ADD_PHONE)
    ends(run(), 1, "ver/002.sql:1", f"haulwork deploy {ITEMS}")
    assert len(api.seen) == 1
    ends(deploy("--dry-run"), 0, "would apply routes/shop/public/items/ver/002.sql")
    assert firsts(sql(COLUMNS)) == ["id", "name"]
    ends(deploy(), 0, "1 file applied")
    ends(deploy(), 0, "nothing to apply")
    ends(run(), 0)
    assert (firsts(sql(COLUMNS)), sql(LINES)) == (["id", "name", "phone"], [("001.sql", "run"), ("002.sql", "deploy")])


def test_a_dry_run_creates_no_ledger(deploy, sql):
    ends(deploy("--dry-run"), 0, "001.sql")
    assert sql("SELECT to_regnamespace('_haulwork'), to_regclass('items')") == [(None, None)]


def test_a_failed_file_leaves_nothing_whatever_it_commits(project, deploy, sql):
    failing = "BEGIN; ALTER TABLE items ADD a int; COMMIT;\nALTER TABLE items ADD b itn"
    project.write(files={"ver/002.sql": failing, **other_task("shop.public.other", "CREATE TABLE other ()")})
    ends(deploy(), 1, "002.sql:2", "2 files applied, 1 still pending")
    assert (firsts(sql(COLUMNS)), firsts(sql(LINES))) == (["id", "name"], ["001.sql", "001.sql"])
    project.write(files={"ver/002.sql": failing.replace("itn", "int; COMMIT; ALTER TABLE items DROP a; ROLLBACK")})
    ends(deploy(), 0)
    assert firsts(sql(COLUMNS)) == ["a", "b", "id", "name"]


def test_remedies(project, deploy, sql):
    child = "CREATE TABLE child (id int REFERENCES items (id)); INSERT INTO items VALUES (5)"
    project.write(files=other_task("shop.public.child", child))
    ends(deploy(tasks="shop.public.child"), 1, f"deploy {ITEMS} too")
    ends(deploy(), 0)
    sql("DROP TABLE child")
    ends(deploy(tasks="shop.public.child"), 1, "has been dropped")
    sql("DELETE FROM items")
    ends(deploy(), 1, "this file changes public.items", "delete shop.public.child from")
    project.write(files={"ver/002.sql": "SET lock_timeout = 1; ALTER TABLE items ADD a int"})
    sql("BEGIN; LOCK items IN ACCESS SHARE MODE")
    ends(deploy(tasks=ITEMS), 1, "another session is using the table")


def test_assuming_only_the_first_files(project, deploy, sql):
    sql(OLD_TABLE)
    project.write(files=ADD_PHONE)
    ends(deploy(), 1, "`upgrade: N`")
    project.write(task=WITH_PHONE)
    ends(deploy("--assume-applied"), 1, "lacks `phone`", "`upgrade: N`")
    project.write(task={**WITH_PHONE, "upgrade": 1})
    ends(deploy("--assume-applied"), 0, "1 assumed")
    project.write(task=SIMPLE)
    ends(deploy(), 0)
    assert sql("TABLE items") == [(9, "old", None)]


def test_a_deferred_violation_is_the_files_fault(project, deploy, sql):
    child = "CREATE TABLE notes (id int REFERENCES items (id) INITIALLY DEFERRED); INSERT INTO notes VALUES (1)"
    project.write(files={"ver/002.sql": child})
    ends(deploy(), 1, "002.sql", "violates foreign key")
    assert firsts(sql(LINES)) == ["001.sql"]


def test_a_file_sets_nothing_for_the_next(project, deploy, sql):
    setting = "CREATE SCHEMA x; SET search_path = x; SET ROLE pg_monitor; SET TIME ZONE 'Asia/Tokyo'"
    zone = "CREATE TABLE seen AS SELECT current_setting('TimeZone')"
    project.write(files={"ver/002.sql": setting, "ver/003.sql": zone})
    ends(deploy(), 0)
    assert sql("TABLE public.seen") == [("UTC",)]


def test_only_a_change_of_code_is_an_edit(project, run, deploy):
    project.write(files=ADD_PHONE)
    ends(deploy(), 0)
    (project.task_dir / "ver/002.sql").unlink()
    project.write(files={"ver/002_phone.sql": "-- why\r\nalter  TABLE items\r\n  ADD phone /* a */ text;\r\n"})
    ends(deploy(), 0, "nothing to apply")
    project.write(files={"ver/002_phone.sql": "ALTER TABLE items ADD phone int", "ver/003.sql": "SELECT 1"})
    ends(deploy("--assume-applied"), 1, "002_phone.sql:1: this file was edited", "nothing was applied")
    ends(run(), 1, "was edited")


def test_removed_and_renumbered_files(project, run, deploy):
    project.write(files={"ver/005.sql": "ALTER TABLE items ADD phone text"})
    ends(deploy(), 0)
    project.write(files={"ver/002.sql": "SELECT 1"})
    ends(deploy(), 1, "002.sql", "a number above 5")
    (project.task_dir / "ver/002.sql").unlink()
    (project.task_dir / "ver/005.sql").rename(project.task_dir / "ver/006.sql")
    ends(deploy(), 1, "005.sql has been applied, but is removed or renumbered")
    (project.task_dir / "ver/006.sql").unlink()
    ends(run(), 0, "warning: ver/005.sql has been applied")


def test_tables_from_before_the_ledger(project, run, deploy, sql):
    sql(OLD_TABLE)
    project.write(files={**project_files("DELETE FROM items"), **other_task("shop.new.t", "CREATE TABLE new.t ()")})
    ends(run(), 0)
    ends(deploy(), 1, "public.items exists", "ver/changes.yaml", "--assume-applied")
    ends(deploy("--assume-applied", "--dry-run"), 0, "would assume ver/a.sql", "would apply routes/shop/new")
    ends(deploy("--assume-applied"), 0, "1 file applied, 2 assumed")
    assert (firsts(sql(TABLES)), len(sql("TABLE items"))) == (["new.t", "public.items"], 3)
    project.write(files=ADD_PHONE)
    ends(deploy("--assume-applied"), 0, "applied routes/shop/public/items/ver/002.sql")


def test_first_files_for_a_table_made_from_cols(project, run, deploy, sql):
    (project.task_dir / "ver/001.sql").unlink()
    ends(deploy(), 0, "applied the `cols` of")
    ends(deploy(), 0, "nothing to apply")
    project.write(task=WITH_PHONE)
    ends(deploy(), 1, "lacks `phone`", "alter it in ver/002.sql")
    project.write(ddl=DDL.replace("name", "phone text, name"))
    ends(run(), 1, "haulwork deploy")
    ends(deploy("--assume-applied"), 1, "lacks `phone`")
    project.write(ddl=DDL, files=ADD_PHONE)
    ends(deploy(), 1, "--assume-applied")
    ends(deploy("--assume-applied"), 0, "1 file applied, 1 assumed")
    ends(run(), 0)


def test_a_renamed_route_keeps_its_history(project, run, deploy):
    ends(deploy(), 0)
    project.write(files=ADD_PHONE)
    (project.root / "routes/shop").rename(project.root / "routes/store")
    ends(run("routes"), 1, "002.sql:1", "haulwork deploy store.public.items")
    ends(deploy(), 0, "002.sql\n1 file applied")
    ends(deploy(), 0, "nothing to apply")
    ends(run("routes"), 0)


def test_another_routes_pending_file_stops_a_run(project, run, deploy):
    project.write(files=other_task("web.public.items"))
    ends(deploy(), 0)
    ends(run("web.public.items"), 0)
    project.write(files=ADD_PHONE)
    ends(run("web.public.items"), 1, f"haulwork deploy {ITEMS}")


def test_the_projects_own_files(project, run, deploy, sql):
    first = "CREATE TABLE items (id int PRIMARY KEY); ALTER TABLE items OWNER TO {owner}"
    project.write(ddl="ALTER TABLE items ADD name itn", files=project_files(first))
    ends(deploy(), 1, "applied ver/a.sql")
    project.write(ddl="ALTER TABLE items ADD name text")
    ends(deploy(), 0, "1 file applied")
    project.write(files=project_files(first, "CREATE VIEW names AS SELECT name FROM items"))
    ends(run(), 1, "ver/b.sql:1", "haulwork deploy")
    ends(deploy(), 0, "applied ver/b.sql")
    ends(run(), 0)
    project.write(files=project_files("SELECT 1"))
    ends(deploy(), 1, "a.sql:1: this file was edited", "ver/b.sql has been applied")


def test_tasks_wait_for_a_project_file_unless_it_waits_for_them(project, deploy, sql):
    project.write(files=project_files("CREATE VIEW names AS SELECT name FROM items"))
    ends(deploy(), 0, "2 files applied")
    saving = "CREATE TABLE archive AS SELECT name, 1 / 0 FROM items"
    files = project_files("CREATE VIEW names AS SELECT name FROM items", saving)
    project.write(files=files | {"ver/002.sql": "ALTER TABLE items DROP name CASCADE"})
    ends(deploy(), 1, "ver/b.sql:1", "0 files applied, 2 still pending")


@pytest.mark.parametrize(
    ("waiting", "cure"),
    [
        ("INSERT INTO items VALUES (0, 'much too long')", "ALTER TABLE items ALTER name TYPE text"),
        ("INSERT INTO items VALUES (0) ON CONFLICT (name) DO NOTHING", "CREATE UNIQUE INDEX ON items (name)"),
        ("INSERT INTO items SELECT 0, 'b'::kind", "ALTER TYPE kind ADD VALUE 'b'"),
    ],
)
def test_a_project_file_waits_for_a_tasks_later_file(project, deploy, sql, waiting, cure):
    project.write(ddl=f"{DDL} CREATE TYPE kind AS ENUM ('a')")
    ends(deploy(), 0)
    project.write(files=project_files(waiting) | {"ver/002.sql": cure})
    ends(deploy(), 0, "002.sql\napplied ver/a.sql\n2 files applied")
    assert sql("SELECT id FROM items") == [(0,)]


def test_rows_are_not_deleted_before_the_projects_file_has_saved_them(project, deploy, sql):
    ends(deploy(), 0)
    sql("INSERT INTO items VALUES (1, 'no digit')")
    saving = "CREATE TABLE archive AS SELECT name::int FROM items"
    project.write(files=project_files(saving) | {"ver/002.sql": "DELETE FROM items"})
    ends(deploy(), 1, "ver/a.sql:1", "0 files applied")
    assert sql("SELECT id FROM items") == [(1,)]


def test_a_corrected_file_may_still_create_its_schema(project, deploy):
    project.write(files=other_task("shop.a.t", "CREATE SCHEMA a; CREATE TABLE a.t (id itn)"))
    ends(deploy(), 1, '"itn"')
    project.write(files=other_task("shop.a.t", "CREATE SCHEMA a; CREATE TABLE a.t (id int)"))
    ends(deploy(), 0)


def test_readers_pass_a_file_that_waits_for_a_long_reader(project, deploy, start, sql, database_url):
    ends(deploy(), 0)
    project.write(files=ADD_PHONE)
    with connect(database_url) as long_reader:
        long_reader.execute("BEGIN; TABLE items")
        process = start("deploy")
        wait_for(lambda: sql(WAITING))
        sql("SET lock_timeout = '10s'; TABLE items")
        assert process.poll() is None
    assert (process.wait(), firsts(sql(COLUMNS))) == (0, ["id", "name", "phone"])


def test_a_retired_task_gets_its_table_only_on_a_new_database(project, deploy, sql):
    retired = other_task("shop.public.retired", "CREATE TABLE retired ()", status="old")
    project.write(files=retired | {"ver/002.sql": "CREATE VIEW kept AS TABLE retired"})
    ends(deploy(), 0, "3 files applied")
    sql("DROP TABLE retired CASCADE")
    ends(deploy(), 0, "skipped shop.public.retired", "nothing to apply")


def test_files_go_in_rounds_and_a_schema_is_made_up_last(project, deploy, sql):
    files = {
        **other_task("shop.a.child", "CREATE TABLE a.child (id int REFERENCES a.parent (id))"),
        **other_task("shop.a.parent", "CREATE SCHEMA a; CREATE TABLE a.parent (id int UNIQUE)"),
        **other_task("shop.b.t", "CREATE TABLE b.t ()", "CREATE TABLE typo.t ()"),
        **other_task("shop.c.t", "CREATE TABLE c.t ()", status="draft"),
        "/routes/shop/a/parent/ver/002.sql": "ALTER TABLE a.parent RENAME id TO key",
    }
    project.write(files=files)
    ends(deploy(), 1, 'schema "typo" does not exist', "skipped shop.c.t")
    assert firsts(sql(TABLES)) == ["a.child", "a.parent", "b.t", "public.items"]


@pytest.mark.parametrize("command", ["run", "deploy"])
def test_a_dropped_table_is_created_again(project, run, deploy, sql, command):
    ends(deploy(), 0)
    sql("DROP TABLE items")
    project.write(ddl=DDL.replace("(8)", "(9)"), files=ADD_PHONE)
    ends(run() if command == "run" else deploy(), 0, "has been dropped")
    assert sql(LINES) == [("001.sql", command), ("002.sql", command)]


def test_what_dapu_has_registered_is_dapus(project, run, deploy, sql):
    ends(run(), 0)
    files = {**project_files("CREATE TABLE dapus ()"), **other_task("shop.public.t", "CREATE TABLE t ()"), **ADD_PHONE}
    project.write(files=files | {"/conf/conf.yaml": {"DAPU_SCHEMA": "etl", "DAPU_PREFIX": "d_"}})
    conf = Conf(project.root / "conf")
    sql(meta_ddl(conf) + registration_sql(conf, [ITEMS]))
    ends(deploy(), 1, f"dapu has registered {ITEMS}", "etl.d_registry")
    ends(deploy(tasks="shop.public.t"), 0, "left to dapu", "1 file applied")
    ends(run("shop.public.t", ITEMS), 0)


def test_a_table_that_shadow_makes(project, run, deploy, sql):
    files = other_task("shop.mart.top", actions=[{"do": "shadow", "input": "q.sql"}])
    project.write(files=files | {"/routes/shop/mart/top/q.sql": "SELECT 1 AS id"})
    ends(run("shop.mart.top"), 0)
    project.write(files=project_files("CREATE VIEW best AS TABLE mart.top"))
    project.write(files={"/routes/shop/mart/top/ver/001.sql": "CREATE DOMAIN label AS text"})
    ends(run("shop.mart.top"), 1, "haulwork deploy")
    ends(deploy(), 0, "applied ver/a.sql", "applied routes/shop/mart/top/ver/001.sql")


def test_rights(project, run, deploy, sql, user):
    creator = user("CREATE ON SCHEMA public")
    sql("CREATE SCHEMA meta")
    ends(deploy(url=creator), 2, "this user cannot keep _haulwork.ledger")
    ends(run(url=creator), 0, "created public.items", "not recorded")
    ends(deploy("--assume-applied"), 0)
    loader = user("SELECT, INSERT, UPDATE ON items")
    ends(run(url=loader), 0)
    project.write(files=ADD_PHONE)
    ends(run(url=loader), 1, "haulwork deploy")
    sql("REVOKE ALL ON SCHEMA _haulwork FROM PUBLIC")
    ends(run(url=loader), 0, "warning: this user may not read the ledger")
    ends(deploy(url=loader), 2, "may not read _haulwork.ledger")


def test_a_table_does_not_stray_into_the_users_schema(project, deploy, sql):
    sql("CREATE SCHEMA AUTHORIZATION CURRENT_USER")
    project.write(ddl=OLD_TABLE)
    ends(deploy(), 1, "001.sql:1", "search path starts with")
    assert sql(TABLES) == []


def test_a_ledger_of_format_1(project, deploy, sql):
    sql(Path(__file__).with_name("ledger_format_1.sql").read_text())
    label = "CREATE DOMAIN label AS text; ALTER DOMAIN label OWNER TO {owner}; COMMENT ON DOMAIN label IS 'Õ  b'"
    project.write(ddl="CREATE TABLE {{target_table}} (id int, name label)", files=project_files(label) | ADD_PHONE)
    ends(deploy(), 0, "002.sql\n1 file applied")
    sql("UPDATE _haulwork.ledger SET format = 2")
    ends(deploy(), 2, "has format 2", "upgrade")


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 130)])
def test_a_kill_leaves_a_file_whole_or_absent(project, deploy, start, sql, sent, status):
    project.write(files={"ver/002.sql": f"ALTER TABLE items ADD a int; COMMIT; {STALL} ALTER TABLE items ADD b int"})
    sql("SELECT pg_advisory_lock(1)")
    process = start("deploy")
    wait_for(lambda: sql(WAITING))
    process.send_signal(sent)
    assert process.wait() == status
    wait_for(lambda: not sql(WAITING))
    assert (firsts(sql(COLUMNS)), firsts(sql(LINES))) == (["id", "name"], ["001.sql"])
    sql("SELECT pg_advisory_unlock(1)")
    ends(deploy(), 0, "1 file applied")


def test_deploys_and_runs_take_turns(project, start, sql):
    project.write(files={"ver/002.sql": f"{STALL} INSERT INTO items VALUES (7)"})
    sql("SELECT pg_advisory_lock(1)")
    first = start("deploy")
    wait_for(lambda: sql(WAITING))
    later = [start("deploy"), start("run")]
    for process in later:
        assert "waiting for the ledger, which `haulwork deploy`" in process.stdout.readline()
    sql("SELECT pg_advisory_unlock(1)")
    assert [process.wait() for process in (first, *later)] == [0, 0, 0]
    assert sql("SELECT id FROM items") == [(1,), (2,), (7,)]


@pytest.mark.parametrize(
    "text",
    [
        "ALTER TYPE kind ADD VALUE IF NOT EXISTS 'b'; SET search_path = s; COMMIT; INSERT INTO t VALUES (2, 2, 'b');",
        "INSERT INTO s.t VALUES (2, 2, 'a'); COMMIT; ALTER TABLE s.t ADD IF NOT EXISTS more int;",
    ],
)
def test_a_file_of_dapus_that_needs_its_commit(project, deploy, sql, text):
    first = "CREATE TYPE kind AS ENUM ('a'); CREATE TABLE s.t (id int UNIQUE, up int, kind kind);"
    first += "ALTER TABLE s.t ADD FOREIGN KEY (up) REFERENCES s.t (id) INITIALLY DEFERRED"
    route = {"/routes/old/route.yaml": {"runner": "dapu"}}
    project.write(files=other_task("old.s.t", first, f"{text} SELECT 1 / 0") | route)
    ends(deploy(), 1, "002.sql stays pending, but the statements up to its last successful COMMIT")
    sql("TRUNCATE s.t; DROP TYPE kind CASCADE; CREATE TYPE kind AS ENUM ('a'); ALTER TABLE s.t ADD kind kind")
    project.write(files=other_task("old.s.t", first, text))
    ends(deploy(), 0, "1 file applied")
    ends(deploy(), 0, "nothing to apply")
    assert sql("SELECT id FROM s.t") == [(2,)]
