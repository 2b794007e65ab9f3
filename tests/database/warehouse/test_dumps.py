"""pg_dump's output in `setup`."""

import pytest
from kit import scenario, task

from pytest_haulwork.database.sql.database import connect

NAMES = ["O'Neil /* -- ;", "tab\tline\nslash\\v\x0b", "\\N", "\\.", "{{ a }}", "", None]
LEGACY = """CREATE SCHEMA legacy; CREATE EXTENSION hstore; CREATE TABLE legacy.empty (id int);
    CREATE TABLE legacy.people (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text, tags int[], data bytea);
    GRANT SELECT ON legacy.people TO pg_monitor"""
MART = task({"do": "shadow", "input": "q.sql"})
QUERY = {"q.sql": "SELECT id, name, tags[2][1] AS tag, length(data) AS size FROM legacy.people"}
ROWS = [{"id": number, "name": name, "tag": 2, "size": 2} for number, name in enumerate(NAMES, 1)]


@pytest.fixture
def dump(database_url, pg_dump):
    with connect(database_url) as database:
        database.execute(LEGACY)
        insert = "INSERT INTO legacy.people (name, tags, data) SELECT unnest(%s::text[]), '{{1},{2}}', '\\x005c'"
        database.execute(insert, (NAMES,))
    return pg_dump


@pytest.mark.parametrize("options", [[], ["--no-owner", "--inserts"], ["--create"]])
def test_the_projects_setup_takes_a_dump(project, dump, options):
    files = {"/routes/haulwork.test.yaml": {"setup": ["dump.sql"]}, "/routes/dump.sql": dump(*options), **QUERY}
    project.run(task=MART, test=scenario(rows=ROWS), files=files).is_green()


def test_a_scenarios_setup_takes_dumped_rows(project, dump):
    files = {"/routes/haulwork.test.yaml": {"setup": ["dump.sql"]}, "/routes/dump.sql": dump("--schema-only"), **QUERY}
    files["rows.sql"] = rows = dump("--data-only")
    project.run(task=MART, test=scenario(stage={"setup": ["rows.sql"]}, rows=ROWS), files=files).is_green()
    line = rows[: rows.index(b"\n2\t")].count(b"\n") + 2
    project.run(files={"rows.sql": rows.replace(b"\n2\t", b"\ntwo\t")}).says(f"rows.sql:{line}:", '"two"')
