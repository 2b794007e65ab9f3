"""--haulwork-rows-from."""

import pytest
from gitkit import deploy
from kit import OWN, SIMPLE, col, fake, fetch, load, scenario, task
from psycopg.conninfo import make_conninfo

ITEMS = "items/haulwork.yaml::upgrade"
MART = "mart/haulwork.yaml::upgrade"
TABLE = "CREATE TABLE public.items (id int PRIMARY KEY, name text, email text);"
ROWS = (
    "INSERT INTO public.items VALUES (1, 'Kettle', 'ann@example.org'), (2, NULL, 'ann@example.org'), (3, 'Mug', NULL);"
)
REQUIRED = {"ver/002.sql": "ALTER TABLE public.items ALTER name SET NOT NULL"}
INCREMENTAL = task(fetch(params={"day": "{{ start_date }}"}), load())


def mart(sql, action=None):
    definition = task(action or {"do": "shadow", "input": "q.sql"}, depends=["shop.public.items"])
    return {"/routes/shop/public/mart/haulwork.yaml": definition, "/routes/shop/public/mart/q.sql": sql}


@pytest.fixture
def production_sql():
    return TABLE + ROWS


@pytest.fixture
def upgrade(project, production, database_url):
    """Runs as a user who may only read."""
    reader = f"reader_{production.info.dbname}"
    production.execute(f"CREATE ROLE {reader} LOGIN; ALTER ROLE {reader} SET default_transaction_read_only = on")

    def run(*options, **files):
        production.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {reader}")
        url = make_conninfo(database_url, user=reader)
        return project.run("-k", "upgrade", "--haulwork-strict", f"--haulwork-rows-from={url}", *options, **files)

    return run


def test_productions_rows_decide_and_stay_as_they_are(project, upgrade, production):
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE)
    upgrade(files=REQUIRED).fails(ITEMS, "contains null values")
    upgrade(files={"ver/002.sql": "ALTER TABLE public.items ADD CHECK (name IN ('Kettle', 'Mug'))"}).is_quiet()
    kinds = "SELECT contype FROM pg_constraint WHERE conrelid = 'items'::regclass AND contype <> 'n'"
    assert len(production.execute(kinds).fetchall()) == 1  # from PostgreSQL 18 on, NOT NULL is listed there too


def test_no_value_of_production_is_listed(project, upgrade):
    deploy(
        project, route=OWN, task=INCREMENTAL, ddl=TABLE, files=mart("SELECT id, name, now() AS at FROM public.items")
    )
    run = upgrade("--haulwork-report=r.json", files={"ver/002.sql": "UPDATE public.items SET name = name || '!'"})
    run.fails(ITEMS, "2 of 3 rows", "public.mart: 2 rows changed in name\n").never_says("Kettle")
    assert "Kettle" not in (project.root / "r.json").read_text()
    run = upgrade(files={"ver/002.sql": "ALTER TABLE public.items ADD UNIQUE (email)"})
    run.fails(ITEMS, "is duplicated").never_says("ann@example.org")


def test_a_marts_sql_meets_productions_rows(project, upgrade):
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE, files=mart("SELECT id, name FROM public.items"))
    upgrade(files=mart("SELECT id, name, 6 / (id - 3) AS n FROM public.items")).fails(MART, "division by zero")
    upgrade(files=mart("SELECT id, name FROM public.items WHERE name = 'Mug'")).is_quiet().says("mart: 2 rows removed")


def test_a_new_mart_is_built_from_productions_rows(project, upgrade):
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE)
    upgrade(files=mart("SELECT id FROM public.items")).is_quiet().says("public.mart: 3 rows added")
    upgrade(files=mart("SELECT 6 / (id - 3) AS n FROM public.items")).fails(MART, "public.mart: not compared")


def test_a_new_view_that_productions_rows_break_is_not_counted(project, upgrade):
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE)
    view = "CREATE OR REPLACE VIEW public.mart AS SELECT 6 / id AS n FROM public.items"
    runsql = {"do": "runsql", "file": "q.sql"}
    upgrade(files=mart(view, runsql)).says("public.mart: 3 rows added")
    upgrade(files=mart(view.replace("/ id", "/ (id - 3)"), runsql)).says("cannot be read").never_says("rows added")


def test_a_load_that_now_stores_other_values_is_not_called_unchanged(project, upgrade):
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE)
    longer = task(fetch(), load(), {"do": "runsql", "file": "q.sql"})
    run = upgrade(task=longer, files={"q.sql": "UPDATE public.items SET name = name || '!'"})
    run.says("public.items: not compared").never_says("no change")
    upgrade(files={"q.sql": "ANALYZE public.items"}).says("no change for readers of the warehouse, on made-up")


def test_a_type_that_rounds_productions_values_loses_them(project, upgrade, production):
    price = "ALTER TABLE public.items ADD price numeric(8,2) DEFAULT 2.75;"
    production.execute(price)
    definition = task(fetch(params={"day": "{{ start_date }}"}), load(col("id", "int"), col("price", "numeric")))
    deploy(project, route=OWN, task=definition, ddl=TABLE + price, test=scenario(fake([{"id": 1, "price": 3.25}])))
    run = upgrade(files={"ver/002.sql": "ALTER TABLE public.items ALTER price TYPE numeric(8,1)"})
    run.fails(ITEMS, "changes `price` in 3 of 3 rows", "numeric(8,1) rounds them", "[data-loss]")


def test_a_table_that_no_file_touches_is_not_said_to_be_empty(project, upgrade):
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE)
    run = upgrade(files={"ver/002.sql": "CREATE TABLE public.kinds (code text)"})
    run.is_quiet().says("production has none in the tables that the change touches").never_says("met no rows")


def test_a_log_that_its_task_now_empties_shows_what_goes(project, upgrade, production):
    ddl = "CREATE TABLE public.mart (id int);"
    production.execute(f"{ddl} INSERT INTO public.mart VALUES (1), (2), (3), (70), (80)")
    append = "INSERT INTO public.mart SELECT id FROM public.items"
    runsql = {"do": "runsql", "file": "q.sql"}
    files = mart(append, runsql) | {"/routes/shop/public/mart/ver/001.sql": ddl}
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE, files=files)
    run = upgrade(files=mart(f"TRUNCATE public.mart; {append}", runsql))
    run.says("public.mart: 2 rows removed", "each run now replaces all its rows").never_says("no change")


def test_a_time_is_left_out_where_usual_rows_do_not_reach_the_mart(project, upgrade):
    sql = "SELECT id, now() AS made_at FROM public.items WHERE name = 'Mug'"
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE, files=mart(sql))
    upgrade(files=mart(sql + " AND true")).is_quiet().says("no change").never_says("made_at")


def test_values_that_no_load_fills_are_lost_with_their_rows(project, upgrade):
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE, files=mart("SELECT id FROM public.items"))
    upgrade(files={"ver/002.sql": "TRUNCATE public.items"}).fails(ITEMS, "empties `email`", "mart: not compared")


def test_a_table_over_the_limit_and_its_readers_are_unchecked(project, upgrade):
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE, files=mart("SELECT id FROM public.items"))
    run = upgrade("-o", "haulwork_rows_limit=2", files=REQUIRED)
    run.fails(ITEMS, "more than 2 rows", "[unchecked]").fails(MART, "public.items was not copied")
    upgrade("-o", "haulwork_rows_limit=3").fails(ITEMS, "contains null values")


@pytest.mark.parametrize(
    ("sql", "says"),
    [
        ("ALTER TABLE items ADD extra int", "only production has the column `extra`"),
        ("DROP TABLE items", "production has no table public.items"),
        ("ALTER TABLE items ENABLE ROW LEVEL SECURITY", "BYPASSRLS"),
    ],
)
def test_a_table_that_cannot_be_copied_as_it_is(project, upgrade, production, sql, says):
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE)
    production.execute(sql)
    upgrade(files=REQUIRED).fails(ITEMS, says, "[unchecked]")


def test_every_kind_of_table_arrives(project, upgrade, production):
    ddl = """CREATE TYPE public.mood AS ENUM ('ok');
        CREATE TABLE public.log (n int GENERATED ALWAYS AS IDENTITY, item int REFERENCES public.items, at date,
            f float8, b bytea, m public.mood, twice int GENERATED ALWAYS AS (item * 2) STORED, UNIQUE (n, at))
            PARTITION BY RANGE (at);
        CREATE TABLE public.log_all PARTITION OF public.log DEFAULT;"""
    production.execute(ddl + r"INSERT INTO log (item, at, f, b, m) VALUES (3, '2026-01-02', 0.1, '\x000a', 'ok')")
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE + ddl)
    sql = r"ALTER TABLE log ADD CHECK (twice = 6 AND f = 0.1 AND b = '\x000a');"
    more = "INSERT INTO log (item, at) VALUES (3, '2026-01-02')"
    upgrade(files={"ver/002.sql": sql + more}).is_quiet().says("public.log: 1 row added")
    upgrade(files={"ver/002.sql": "DELETE FROM public.log"}).fails(ITEMS, "removes 1 of 1 row of public.log")


def test_the_contract_holds_on_productions_rows_without_showing_them(project, upgrade):
    deploy(project, route=OWN, task=INCREMENTAL, ddl=TABLE)
    run = upgrade(test={"contract": {"accepted_values": {"name": ["Mug"]}}}, files={"ver/002.sql": "SELECT 1"})
    run.fails(ITEMS, "breaks its contract").never_says("Kettle")


def test_a_new_column_of_a_whole_read_waits_for_its_load(project, upgrade):
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE)
    wider = task(fetch(), load(col("id", "int"), col("name"), col("code")))
    files = {"ver/002.sql": "ALTER TABLE public.items ADD code text"}
    upgrade(task=wider, test={"contract": {"not_null": ["code"]}}, files=files).is_quiet()


def test_a_large_table_is_only_counted(project, upgrade, production):
    production.execute("INSERT INTO items SELECT n, 'x' FROM generate_series(4, 30000) n")
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE, files=mart("SELECT id, id AS n FROM public.items"))
    run = upgrade(files=mart("SELECT id, id * 2 AS n FROM public.items WHERE id > 1"))
    run.is_quiet().says("public.mart: 29,999 rows added, 30,000 removed")


def test_another_version_than_the_stated_one(project, upgrade):
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE, files=mart("SELECT id FROM public.items"))
    files = {"/routes/haulwork.test.yaml": {"postgres": {"version": 99}}, "ver/002.sql": "SELECT 1"}
    run = upgrade(files=files).says("[other-server]")
    assert sorted(run.items.values()) == ["failed", "passed"]


@pytest.mark.parametrize(
    ("sql", "is_real"),
    [
        ("SELECT id, name FROM public.items", True),
        ("SELECT id FROM public.items WHERE id < 0", False),
        ("SELECT 1 AS id", False),
    ],
)
def test_a_mart_on_productions_rows_is_tested_on_real_data(project, production, database_url, sql, is_real):
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE, files=mart("SELECT id FROM public.items"))
    run = project.run(f"--haulwork-rows-from={database_url}", files=mart(sql))
    assert ("1 tested on real data" in run.output) == is_real, run.output


def test_an_unreachable_database_is_one_error_without_its_password(project, tmp_path):
    deploy(project, task=SIMPLE, ddl=TABLE)
    run = project.run(f"--haulwork-rows-from=postgresql://u:hunter2secret@/d?host={tmp_path}", files=REQUIRED)
    assert run.says("--haulwork-rows-from: cannot connect").never_says("hunter2").status == pytest.ExitCode.USAGE_ERROR


def test_a_project_under_dapu_with_views_and_a_lookup_table(project, upgrade, production):
    ddl = """ALTER TABLE public.items ADD CONSTRAINT ak_items_4_uniq UNIQUE (id); CREATE TABLE public.rates (n int);
        CREATE MATERIALIZED VIEW public.named AS SELECT id FROM public.items WHERE name IS NOT NULL;"""
    production.execute(ddl + "INSERT INTO rates VALUES (2)")
    view = "CREATE OR REPLACE VIEW public.mart AS SELECT id, id * n AS total FROM public.named, public.rates"
    runsql = {"do": "runsql", "file": "q.sql"}
    deploy(project, task=SIMPLE, ddl=TABLE + ddl, files=mart(view, runsql))
    upgrade(files=mart(view.replace("* n", "* n * 100"), runsql)).is_quiet().says("mart: 2 rows")


def test_a_constraint_on_a_mart_meets_productions_own_mart(project, upgrade, production):
    ddl = "CREATE TABLE public.mart (name text)"
    production.execute(f"{ddl}; INSERT INTO mart VALUES (NULL)")
    sql = "DELETE FROM public.mart; INSERT INTO public.mart SELECT coalesce(name, '') FROM public.items"
    files = mart(sql, {"do": "runsql", "file": "q.sql"}) | {"/routes/shop/public/mart/ver/001.sql": ddl}
    deploy(project, route=OWN, task=SIMPLE, ddl=TABLE, files=files)
    required = {"/routes/shop/public/mart/ver/002.sql": "ALTER TABLE public.mart ALTER name SET NOT NULL"}
    upgrade(files=required).fails(MART, "contains null values")
