"""The audit's comparison of production with the warehouse that the project's files build."""

from collections.abc import Iterator
from functools import partial
from weakref import WeakKeyDictionary

import psycopg
from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.production.differences import Difference, differences
from pytest_haulwork.production.origins import line_of, origins_in
from pytest_haulwork.production.readonly import open_production
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.rules.dapu.meta import meta_place
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.store import ScratchStore
from pytest_haulwork.sql.database import READING_SETTINGS, Database
from pytest_haulwork.sql.names import quoted
from pytest_haulwork.warehouse.catalog import CatalogTable, describe_table, describe_tables
from pytest_haulwork.warehouse.databases import Warehouse
from pytest_haulwork.warehouse.plan import Step

_ZONE = """SELECT current_setting('TimeZone'), ARRAY(
    SELECT extract(timezone FROM now() + week * interval '168 hours')::int FROM generate_series(0, 51) AS week)"""


class Zone(Struct, frozen=True):
    """A time zone has many names, so it is compared by its offsets through the coming year."""

    name: str
    offsets: set[int]


class Observed(Struct, frozen=True):
    """What the audit has read of production."""

    table: CatalogTable | None
    zone: Zone
    version: int | None  # the number of the last ver/ file that dapu takes for applied


_UTC = Zone(READING_SETTINGS["TimeZone"], {0})

_ByTask = dict[str, list[tuple[Difference, Step]]]
_side_differences_by_warehouse: WeakKeyDictionary[Warehouse, _ByTask] = WeakKeyDictionary()


def read_zone(database: Database) -> Zone:
    """The time zone of this session."""
    ((name, offsets),) = database.execute(_ZONE)
    return Zone(name, set(offsets))


def has_warehouse(files: TaskFiles) -> bool:
    """Whether any SQL of the project may describe the task's table."""
    return files.project.has_ddl(files.task) or files.project.has_sql


def compare_with_warehouse(sandbox: Sandbox, files: TaskFiles, observed: Observed) -> Iterator[Finding]:
    """Without DDL, production must have what the task loads and what its contract names."""
    task = files.task
    if not has_warehouse(files):
        yield from _compare_with_cols(files, observed.table)
        yield from _other_zone(files, _UTC, observed.zone)
        return
    try:
        database = ScratchStore(sandbox, files, setup=(), needs_sql=True).database()
        is_known = sandbox.warehouse.built.has_real_table(task)
        expected = describe_table(database.connection, task.schema, task.table) if is_known else None
        if expected is None:
            yield from _compare_with_cols(files, observed.table)
        else:
            is_same_check = partial(_is_same_check, database, expected)
            for difference in differences(expected, observed.table, task.constraint, is_same_check):
                step = origins_in(sandbox.warehouse).step_of((task.schema, task.table), difference.aspect)
                yield _explained(difference, step, files, observed.version)
        for difference, step in _side_differences(sandbox, database).get(task.id, ()):
            yield _explained(difference, step, files, observed.version)
        yield from _other_zone(files, read_zone(database), observed.zone)
    finally:
        sandbox.give_back()


def _side_differences(sandbox: Sandbox, database: Database) -> _ByTask:
    """Those of the views and tables that belong to no task, by the task whose file should have made them."""
    warehouse = sandbox.warehouse
    if warehouse in _side_differences_by_warehouse:
        return _side_differences_by_warehouse[warehouse]
    found = _side_differences_by_warehouse[warehouse] = {}
    project = sandbox.project
    dapus_schema = meta_place(project).schema
    others = {name for name in warehouse.built.relations if name not in project.tasks_by_table}
    if all(schema == dapus_schema for schema, _ in others):
        return found
    expected = {name: table for name, table in describe_tables(database.connection).items() if name in others}
    options = sandbox.session.options
    assert options.audit
    with open_production(options.audit, options.sql_timeout) as production:
        real = describe_tables(production.connection, expected)
    for name, table in expected.items():
        for difference in differences(table, real.get(name), "", partial(_is_same_check, database, table)):
            if step := origins_in(warehouse).step_of(name, difference.aspect):
                text = difference.text
                if table.full_name not in text:
                    text = f"{table.full_name}: {text}"
                found.setdefault(step.task_id, []).append((replace(difference, text=text), step))
    return found


def _compare_with_cols(files: TaskFiles, real: CatalogTable | None) -> Iterator[Finding]:
    task = files.task
    remedy = "create it in production, and say how in a ver/ file"
    if real is None and task.runner != "dapu":
        remedy = f"load it with `haulwork run {task.id}`"
    elif task.makes_table:
        remedy = "the task creates it: see dapu's log for why it has not run"
    if real is None:
        if task.loads or task.imports or task.makes_table or files.tests.contract.needs_table:
            yield rule("table-differs", task.where, f"production has no table {task.table_name}", remedy)
        return
    columns = {column.name: column for load in task.loads for column in load.columns}
    for name, column in columns.items():
        if name not in real.columns:
            yield rule(
                "table-differs", column.where, f"production lacks the column `{name}` of {real.full_name}", remedy
            )


def _explained(difference: Difference, step: Step | None, files: TaskFiles, version: int | None) -> Finding:
    code = "production-differs" if difference.is_mild else "table-differs"
    if step is None:
        where = Position(str(files.versions[-1].path)) if files.versions else files.task.where
        return rule(code, where, difference.text, "state it in a new ver/ file, or undo it in production")
    where = line_of(step, difference.aspect)
    number = next((one.number for one in files.versions if one.path == step.file.path), None)
    if version is None or number is None or number > version:
        remedy = "deploy this file; if production has had it, make the change there by hand"
        return rule(code, where, difference.text, remedy)
    recorded = "dapu has recorded this file as applied, and will not try it again"
    remedy = "find out whether it failed or was undone, and make the change in production by hand"
    return rule(code, where, difference.text, remedy, recorded)


def _is_same_check(database: Database, table: CatalogTable, expected: str, real: str) -> bool:
    """The planner spells both conditions in its simplest form."""
    plans = []
    try:
        with database.trial():
            for condition in (expected, real):
                query = (
                    f"EXPLAIN (VERBOSE, COSTS OFF) SELECT {condition} FROM {quoted(table.schema)}.{quoted(table.name)}"
                )
                plans.append(database.connection.execute(query.encode(), binary=True).fetchall())
    except psycopg.Error:
        return False
    return plans[0] == plans[1]


def _other_zone(files: TaskFiles, expected: Zone, real: Zone) -> Iterator[Finding]:
    if real.offsets == expected.offsets:
        return
    message = f"production's time zone is {real.name}, but tests run in {expected.name}"
    remedy = f"put SET TIME ZONE '{real.name}' in a file of `setup` in routes/haulwork.test.yaml"
    settings = files.project.settings.content
    where = settings.at("setup") if settings else files.task.source.at()
    yield rule("other-time-zone", where, message, remedy)
