"""The rule `dapu-shadow`. To compare a shadow that has keys, dapu hashes each row as `g`, in the tables t1 to t3."""

from collections.abc import Iterator

from pytest_haulwork.core.findings import Finding
from pytest_haulwork.definitions.actions import Shadow
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.session import Later, Query, find_temporary_creation

_HASH_TABLES = ["t1", "t2", "t3"]
_FACTS = """SELECT ARRAY(SELECT attname::text FROM pg_catalog.pg_attribute WHERE attnum > 0 AND NOT attisdropped
        AND attrelid = to_regclass(pg_catalog.quote_ident(%s) || '.' || pg_catalog.quote_ident(%s))),
    ARRAY(SELECT relname::text FROM pg_catalog.pg_class WHERE relname = ANY(%s) AND relpersistence <> 't'
        AND relnamespace::regnamespace::text = ANY(pg_catalog.current_schemas(false)))"""


def check_keyed_shadow(files: TaskFiles, shadow: Shadow, query: Query, sql_files: Later) -> Iterator[Finding]:
    """Yield the names that clash with dapu's, for a shadow that has just run. `sql_files` gives those of all tasks."""
    task = files.task
    where = shadow.source.at("pkcol")
    ((columns, tables),) = query(_FACTS, (task.schema, task.table, _HASH_TABLES))
    if "g" in columns and len(columns) > 1:
        message = "with `pkcol`, dapu would compare only the column `g`, and keep the old table when another changes"
        yield rule("dapu-shadow", where, message, "rename the column, or remove `pkcol`")
    for name in _HASH_TABLES:
        if name in tables or ("public", name) in files.project.tasks_by_table:
            message = f"with `pkcol`, dapu would drop the table `{name}`, since it uses that name itself"
            yield rule("dapu-shadow", where, message, "rename the table, or remove `pkcol`")
        elif clash := find_temporary_creation(sql_files(name), name):
            message = f"with `pkcol`, dapu leaves its own `{name}` in the session, so {clash} would fail to create it"
            yield rule("dapu-shadow", where, message, "give that temporary table another name")
