"""The key `postgres`, and `other-server`."""

import uuid

import pytest
from kit import DDL, SIMPLE, task
from psycopg.conninfo import make_conninfo

from pytest_haulwork.database.sql.database import connect

SORTS = task({"do": "runsql", "file": "a.sql"})


def stated(**postgres):
    return {"/routes/haulwork.test.yaml": {"postgres": postgres}}


@pytest.fixture
def version(production):
    return production.info.server_version // 10000


@pytest.fixture
def estonian_url(production, server_url, needs_postgres):
    needs_postgres(15, "ICU locale for a database")
    if not production.execute("SELECT FROM pg_collation WHERE collname = 'et-EE-x-icu'").rowcount:
        pytest.skip("this PostgreSQL has no ICU")
    name = f"test_{uuid.uuid4().hex}"
    production.execute(f"CREATE DATABASE {name} TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'et-EE'")
    url = make_conninfo(server_url, dbname=name)
    with connect(url) as connection:
        connection.execute("CREATE TABLE items (id int); INSERT INTO items VALUES (1)")
    return url


@pytest.mark.parametrize("locale", ["et-EE", "et_EE.UTF-8"])
def test_tests_sort_as_the_locale_says(project, estonian_url, locale):
    files = {"a.sql": "SELECT 1 / ('a' < 'B' AND 'z' < 't')::int", **stated(locale=locale)}
    project.run(task=SORTS, files=files).is_quiet()


def test_what_cannot_be_had_is_unchecked(project, version):
    run = project.run(task=SIMPLE, ddl=DDL, files=stated(version=9, locale="xx-YY")).is_green()
    run.says(f"runs PostgreSQL 9, but these tests ran on {version} [unchecked]", "no locale `xx-YY`")
    project.run(files=stated(version=version, locale="C")).is_quiet()


def test_another_order_is_reported_until_it_is_stated(project, estonian_url):
    project.write(task=task(), ddl="CREATE TABLE items (id int)")
    option = f"--haulwork-audit={estonian_url}"
    project.run(option).is_green().says("[other-server]", "postgres: {locale: et-EE}")
    project.run(option, files=stated(locale="en-US")).is_green().says("[other-server]")
    project.run(option, files=stated(locale="et-EE")).is_quiet()


def test_it_is_said_once_for_a_project(project, estonian_url):
    twins = {f"/routes/{name}/public/items/haulwork.yaml": task() for name in ("a", "b")}
    twins |= {f"/routes/{name}/route.yaml": {"name": name} for name in ("a", "b")}
    project.write(task=task(), ddl="CREATE TABLE items (id int)", files=twins)
    run = project.run(f"--haulwork-audit={estonian_url}").is_green()
    assert (run.output.count("[other-server]"), " 1 warning" in run.output) == (1, True), run.output


def test_another_version_is_reported(audit, version):
    audit(files=stated(version=9)).is_green().says(f"PostgreSQL {version}, but `postgres` says 9 [other-server]")
    audit(files=stated(version=version)).is_quiet()
