"""A ver/ file of one CREATE INDEX CONCURRENTLY."""

import psycopg
import pytest
from clikit import LINES, WAITING, ends
from kit import SIMPLE, TWO, URL, reply, wait_for

from pytest_haulwork.database.sql.database import connect

DDL = "CREATE TABLE items (id int PRIMARY KEY, name text)"
INDEX = "-- for the search\nCREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS By_Name ON public.items (name);"
VALID = "SELECT indisvalid FROM pg_index WHERE indrelid = 'items'::regclass AND NOT indisprimary"


@pytest.fixture(autouse=True)
def shop(project, api):
    api.routes["/items"] = reply(TWO)
    project.write(task=SIMPLE, ddl=DDL)


@pytest.mark.parametrize("index", [INDEX, "CREATE UNIQUE INDEX CONCURRENTLY ON items USING btree (name)"])
def test_a_failed_try_leaves_no_index_and_the_file_pending(project, deploy, sql, index):
    ends(deploy(), 0)
    sql("INSERT INTO items VALUES (1, 'a'), (2, 'a')")
    project.write(files={"ver/002.sql": index})
    ends(deploy(), 1, "002.sql:", "remove its duplicates", "1 still pending")
    assert sql(VALID) == []
    sql("DELETE FROM items WHERE id = 2")
    ends(deploy(), 0, "1 file applied")
    assert (sql(VALID), sql(LINES)) == ([(True,)], [("001.sql", "deploy"), ("002.sql", "deploy")])


def test_an_invalid_index_that_a_kill_has_left_is_made_again(project, deploy, sql):
    ends(deploy(), 0)
    sql("INSERT INTO items VALUES (1, 'a'), (2, 'a')")
    with pytest.raises(psycopg.errors.UniqueViolation):
        sql(INDEX)
    sql("DELETE FROM items WHERE id = 2")
    project.write(files={"ver/002.sql": INDEX})
    ends(deploy(), 0)
    assert sql(VALID) == [(True,)]


def test_run_creates_a_missing_table_with_it(project, run, sql):
    project.write(files={"ver/002.sql": INDEX})
    ends(run(), 0)
    assert sql(VALID) == [(True,)]


def test_a_run_that_waits_for_the_deploy_is_no_deadlock(project, deploy, start, sql, database_url):
    ends(deploy(), 0)
    project.write(files={"ver/002.sql": INDEX})
    with connect(database_url) as writer, writer.transaction():
        writer.execute("INSERT INTO items VALUES (9, 'z')")
        deploying = start("deploy")
        wait_for(lambda: len(sql(WAITING)) == 1)
        running = start("run")
        wait_for(lambda: len(sql(WAITING)) == 2)
    assert (deploying.wait(), running.wait(), sql(VALID)) == (0, 0, [(True,)]), running.stdout.read()


def test_the_tests_refuse_what_production_would(project):
    project.run(files={"ver/002.sql": INDEX}).is_green()
    run = project.run(files={"ver/002.sql": INDEX + "SELECT 1"})
    assert run.says("may stand alone in a ver/ file").status == 1
    run = project.run(route={"shop": {"url": URL}}, files={"ver/002.sql": INDEX})
    assert run.says("cannot run inside a transaction").status == 1
    files = {"ver/002.sql": "CREATE INDEX CONCURRENTLY ON items (name)"}
    own = {"runner": "haulwork", "shop": {"url": URL}}
    assert (
        project.run(route=own, ddl=f"{DDL} PARTITION BY HASH (id)", files=files).says("partitioned table").status == 1
    )
