"""The table in production, and the ways to audit it."""

import uuid

import pytest
from kit import DDL, SIMPLE
from psycopg.conninfo import make_conninfo

TABLE = DDL.replace("{{target_schema}}", "public").replace("{{target_table}}", "items")
ROWS = "INSERT INTO items VALUES (1, 'a'), (2, 'b');"


@pytest.fixture
def production_sql():
    return TABLE + ROWS


@pytest.fixture
def audit(project, database_url, production):
    project.write(task=SIMPLE, ddl=DDL)
    return lambda *arguments, **files: project.run(f"--haulwork-audit={database_url}", *arguments, **files)


@pytest.fixture
def reader_url(database_url, production):
    name = f"reader_{uuid.uuid4().hex}"
    production.execute(f"CREATE ROLE {name} LOGIN; GRANT SELECT ON items TO {name}")
    return make_conninfo(database_url, user=name)
