"""A scenario behaves as if each action committed, and leaves nothing for the next."""

import pytest
from kit import DDL, OWN, SIMPLE, TWO, fake, scenario, task

from pytest_haulwork.database.sql.database import connect
from pytest_haulwork.database.warehouse.cluster import Cluster

RUN = {"do": "runsql", "file": "a.sql"}
WORLD = """
CREATE TABLE items (id serial PRIMARY KEY, name text, loud text GENERATED ALWAYS AS (upper(name)) STORED);
INSERT INTO items (name) VALUES ('seed');
CREATE TABLE log (item int REFERENCES items);
CREATE TABLE parts (n int) PARTITION BY LIST (n);
CREATE TABLE part PARTITION OF parts DEFAULT;
CREATE INDEX by_item ON log (item);
CREATE TYPE mood AS ENUM ('glad');
CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM items;
CREATE VIEW names AS SELECT name FROM items;
CREATE FUNCTION set_day() RETURNS text LANGUAGE sql AS 'SELECT set_config(''app.day'', ''1'', true)';
REVOKE TEMP ON DATABASE dwh FROM public;
CREATE FUNCTION one() RETURNS int LANGUAGE sql AS 'SELECT 1';
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO log VALUES (NEW.id); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER note AFTER INSERT ON items INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note();
"""
UNTOUCHED = """SELECT WHERE NOT (
    ARRAY(SELECT items::text FROM items) = '{"(1,seed,SEED)"}' AND (SELECT last_value FROM items_id_seq) = 1
    AND NOT EXISTS (TABLE log) AND NOT EXISTS (TABLE parts) AND (TABLE total) = 1 AND one() = 1
    AND enum_range(NULL::mood) = '{glad}' AND coalesce(to_regclass('made'), to_regclass('pg_temp.made')) IS NULL
    AND to_regnamespace('made') IS NULL AND to_regrole('made') IS NULL AND obj_description('items'::regclass) IS NULL
    AND NOT EXISTS (SELECT FROM pg_description WHERE description = 'x')
    AND (SELECT seqcache FROM pg_sequence WHERE seqrelid = 'items_id_seq'::regclass) = 1
    AND NOT EXISTS (SELECT FROM pg_index WHERE indisclustered)
    AND current_setting('search_path') = '"$user", public'
    AND (TABLE names) = 'seed' AND (SELECT reltuples FROM pg_class WHERE oid = 'log'::regclass)
        = CASE WHEN current_setting('server_version_num')::int < 140000 THEN 0 ELSE -1 END
    AND current_setting('app.day', true) IS NULL AND NOT EXISTS (SELECT FROM pg_stats WHERE tablename = 'items')
    AND NOT has_database_privilege('public', current_database(), 'CREATE, TEMP') AND to_regtype('made') IS NULL
    AND NOT has_column_privilege('public', 'items', 'name', 'SELECT')
    AND NOT has_table_privilege('public', 'items', 'SELECT') AND NOT EXISTS (TABLE pg_prepared_statements))"""
CHANGES = [
    "INSERT INTO items (name) VALUES ('a'); INSERT INTO parts VALUES (1)",
    "INSERT INTO items (name) VALUES ('a'); ROLLBACK",
    "UPDATE items SET name = 'b'; COMMIT; DELETE FROM items",
    "TRUNCATE items RESTART IDENTITY CASCADE",
    "INSERT INTO items (name) SELECT 'a' FROM generate_series(1, 2000)",
    "CREATE TABLE made (id serial PRIMARY KEY, item int REFERENCES items); CREATE SCHEMA made",
    "CREATE TEMP TABLE made (); PREPARE p AS SELECT 1; SET search_path = nowhere",
    "CREATE INDEX made ON items (name)",
    "ALTER TABLE items ADD extra int",
    "DROP TABLE log",
    "ALTER TYPE mood ADD VALUE 'sad'; COMMIT; SELECT 'sad'::mood",
    "CREATE OR REPLACE FUNCTION one() RETURNS int LANGUAGE sql AS 'SELECT 2'",
    "INSERT INTO items (name) VALUES ('a'); REFRESH MATERIALIZED VIEW total",
    "GRANT SELECT ON items TO public",
    "COMMENT ON TABLE items IS 'x'",
    "COMMENT ON INDEX by_item IS 'x'",
    "COMMENT ON CONSTRAINT items_pkey ON items IS 'x'",
    "CLUSTER log USING by_item",
    "COMMENT ON SCHEMA public IS 'x'",
    "ALTER SEQUENCE items_id_seq CACHE 10",
    "GRANT SELECT (name) ON items TO public",
    "GRANT CREATE ON DATABASE dwh TO public",
    "SET app.day = '1'",
    "SELECT set_day()",
    "ANALYZE",
    "CREATE OR REPLACE VIEW names AS SELECT upper(name) AS name FROM items",
    "CREATE DOMAIN made AS int",
    "REFRESH MATERIALIZED VIEW total WITH NO DATA",
    "CREATE ROLE made",
    "ALTER ROLE CURRENT_USER SET search_path = nowhere; ALTER TABLE items ADD extra int",
]


def test_nothing_reaches_the_next_scenario(project):
    scenarios = {}
    files = {"a.sql": "SELECT 1", "untouched.sql": f"DO $$ BEGIN ASSERT NOT EXISTS ({UNTOUCHED}); END $$"}
    for number, sql in enumerate([*CHANGES, "SELECT 1"]):
        files[f"{number}.sql"] = sql
        scenarios[f"s{number}"] = {"setup": ["untouched.sql", f"{number}.sql"]}
    project.run(route=OWN, task=task(RUN), ddl=WORLD, files=files, test={"scenarios": scenarios}).is_quiet()


UNTRACEABLE = """
CREATE TABLE items (n int);
CREATE TABLE keys (id int PRIMARY KEY);
CREATE FUNCTION has(name text) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN count(to_regclass(name)); END';
CREATE VIEW has_made AS SELECT has('made') AS n;
CREATE FUNCTION is_taken() RETURNS int LANGUAGE plpgsql
    AS 'BEGIN INSERT INTO keys VALUES (1); RETURN 0; EXCEPTION WHEN unique_violation THEN RETURN 1; END';
"""


@pytest.mark.parametrize("query", ["SELECT n FROM has_made", "SELECT is_taken()"])
def test_a_function_that_leaves_no_lock_meets_no_other_tasks_work(project, query):
    files = {
        "a.sql": f"INSERT INTO items {query}",
        "/routes/shop/public/aaa/haulwork.yaml": task(RUN),
        "/routes/shop/public/aaa/a.sql": "CREATE TABLE made (); INSERT INTO keys VALUES (1)",
    }
    test = {"scenarios": {"alone": {"expect": {"rows": [{"n": 0}]}}}}
    project.run(route=OWN, task=task(RUN), ddl=UNTRACEABLE, files=files, test=test).is_quiet()


def test_each_file_commits(project):
    files = {
        "a.sql": "CREATE TEMP TABLE gone () ON COMMIT DROP; SET LOCAL search_path = nowhere",
        "b.sql": "SELECT 1 / (to_regclass('pg_temp.gone') IS NULL)::int FROM (VALUES (1)) v LEFT JOIN items ON true",
    }
    project.run(task=task(RUN | {"file": ["a.sql", "b.sql"]}), ddl=DDL, files=files, test=scenario()).is_quiet()


def test_sql_has_a_time_limit(project):
    files = {"a.sql": "SET statement_timeout = 0; SELECT pg_sleep(100)"}
    run = project.run("-o", "haulwork_sql_timeout=1", task=task(RUN), files=files)
    run.fails("synthetic::1-runsql", "a.sql:1", "haulwork_sql_timeout")


def other_task():
    return {"/routes/shop/public/zzz/haulwork.yaml": task(RUN), "/routes/shop/public/zzz/a.sql": "SELECT 1"}


def test_a_time_out_from_pytest_fails_only_its_own_item(project):
    project.write(task=task(RUN, RUN), files={"a.sql": "SELECT pg_sleep(100)", **other_task()})
    project.write(files={"/conftest.py": TIME_LIMIT})
    run = project.run().fails("items/haulwork.yaml::synthetic::1-runsql", "Timeout")
    assert (run["synthetic::2-runsql"], run["zzz/haulwork.yaml::synthetic::1-runsql"]) == ("skipped", "passed")


TIME_LIMIT = """
import pytest

def pytest_collection_modifyitems(items):
    for item in items:
        if "items/" in item.nodeid:
            item.add_marker(pytest.mark.timeout(3))
"""


def test_a_lost_connection_is_named_and_stops_no_other_task(project):
    files = {"a.sql": "SELECT pg_terminate_backend(pg_backend_pid())", **other_task()}
    run = project.run(task=task(RUN), files=files)
    run.fails("items/haulwork.yaml::synthetic::1-runsql", "the connection to PostgreSQL was lost")
    assert run["zzz/haulwork.yaml::synthetic::1-runsql"] == "passed"


def test_a_role_that_was_on_the_server_is_not_changed(project, server_url):
    with connect(server_url) as admin:
        admin.execute("CREATE ROLE resident")
        try:
            project.run(task=task(RUN), files={"a.sql": "ALTER ROLE resident LOGIN"}).fails("synthetic::1-runsql")
            assert admin.execute("SELECT rolcanlogin FROM pg_roles WHERE rolname = 'resident'").fetchall() == [(False,)]
        finally:
            admin.execute("DROP ROLE resident")


@pytest.mark.parametrize("is_alive", [True, False])
def test_only_a_dead_runs_leftovers_are_removed(project, server_url, is_alive):
    other = Cluster(server_url, {}, is_private=False)
    name = other.create_database("haulwork")
    if not is_alive:
        other.admin.close()
    project.run(task=SIMPLE, ddl=DDL, test=scenario(fake(TWO))).is_quiet()
    with connect(server_url) as admin:
        assert admin.execute("SELECT FROM pg_database WHERE datname = %s", (name,)).rowcount == is_alive
    other.close()
