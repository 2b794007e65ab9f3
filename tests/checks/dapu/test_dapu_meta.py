"""Our copy of dapu's own tables, held to those that dapu makes."""

import pytest
from dapu_lab import Task, task_id

from pytest_haulwork.definitions.project import Project
from pytest_haulwork.rules.dapu.meta import meta_ddl, registration_sql

pytestmark = pytest.mark.dapu

NOT_OURS = "nspname NOT IN ('public', 'information_schema') AND nspname !~ '^pg_'"
CATALOG = {
    "columns": f"""SELECT nspname, relname, attnum, attname, format_type(atttypid, atttypmod), attnotnull,
            pg_get_expr(adbin, adrelid)
        FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
        LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE relkind NOT IN ('i', 'S') AND attnum > 0 AND {NOT_OURS}""",
    "constraints": f"""SELECT conrelid::regclass::text, conname, pg_get_constraintdef(c.oid)
        FROM pg_constraint c JOIN pg_namespace n ON n.oid = connamespace WHERE {NOT_OURS}""",
    "functions": "SELECT oid::regprocedure::text FROM pg_proc WHERE oid >= 16384",
    "extensions": "SELECT extname, extnamespace::regnamespace::text FROM pg_extension",
}
ROWS = {
    "stopper": "SELECT allowed_version, paused FROM {}",
    "version": "SELECT folder_alias, file_name FROM {} WHERE folder_alias <> 'lab'",
    "route": "SELECT code, name, type, alias, disabled, weight FROM {}",
    "registry": "SELECT task_id, needs_versioning, synced_until_ts, disabled FROM {}",
}


def described(connection, conf):
    queries = CATALOG | {name: query.format(conf.meta_table(name)) for name, query in ROWS.items()}
    return {name: set(connection.execute(query)) for name, query in queries.items()}


@pytest.mark.parametrize("conf", [{}, {"DAPU_SCHEMA": "Etl", "DAPU_PREFIX": "bis_"}], ids=["default", "own names"])
def test_the_same_tables_and_rows(conf, dapu_lab):
    project = dapu_lab.new_project()
    dapus = dapu_lab.new_database()
    runs = dapu_lab.dapu({"items": Task()}, project, dapus, files={"conf/conf.yaml": conf})
    assert runs["items"].ending == "success"
    conf = Project(project / "routes").conf

    ours = dapu_lab.new_database()
    with dapu_lab.connect(ours) as our_connection, dapu_lab.connect(dapus) as dapus_connection:
        our_connection.execute(f"CREATE ROLE {ours}; ALTER DATABASE {ours} OWNER TO {ours}; SET ROLE {ours}")
        our_connection.execute(meta_ddl(conf) + registration_sql(conf, [task_id("items")]))
        assert described(our_connection, conf) == described(dapus_connection, conf)
