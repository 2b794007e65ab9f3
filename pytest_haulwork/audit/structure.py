"""The audit's comparison of production with the warehouse that the project's files build."""

from collections.abc import Iterator
from contextlib import closing

from msgspec import Struct

from pytest_haulwork.audit.differences import Difference, differences
from pytest_haulwork.audit.otherobjects import other_differences
from pytest_haulwork.audit.provenance import line_of, origins_in
from pytest_haulwork.catalog.snapshot import CatalogTable, describe_table
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.definitions.project import TaskFiles
from pytest_haulwork.rules.codes import rule
from pytest_haulwork.scenarios.runner import ScenarioRun
from pytest_haulwork.scenarios.sandbox import Sandbox
from pytest_haulwork.scenarios.store import ScratchStore
from pytest_haulwork.sql.database import READING_SETTINGS, Database
from pytest_haulwork.versions.plan import Step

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


def read_zone(database: Database) -> Zone:
    """The time zone of this session."""
    ((name, offsets),) = database.execute(_ZONE)
    return Zone(name, set(offsets))


def has_warehouse(files: TaskFiles) -> bool:
    """Whether any SQL of the project may describe the task's table."""
    return files.project.has_ddl(files.task) or files.project.has_sql or bool(files.task.sql_actions)


def compare_with_warehouse(sandbox: Sandbox, files: TaskFiles, observed: Observed) -> Iterator[Finding]:
    """The table is compared with its DDL, else with what the task's own SQL makes, else with `cols`."""
    task = files.task
    if not has_warehouse(files):
        yield from _compare_with_cols(files, observed.table)
        yield from _other_zone(files, _UTC, observed.zone)
        return
    try:
        database = ScratchStore(sandbox, files, setup=(), needs_sql=True).database()
        expected = describe_table(database.connection, task.schema, task.table)
        if expected and sandbox.warehouse.built.has_real_table(task):
            for difference in differences(expected, observed.table, task, database):
                step = origins_in(sandbox.warehouse).step_of((task.schema, task.table), difference.aspect)
                yield _explained(difference, step, files, observed.version)
        for difference, step in other_differences(sandbox, database, task.id):
            yield _explained(difference, step, files, observed.version)
        yield from _other_zone(files, read_zone(database), observed.zone)
    finally:
        sandbox.give_back()
    if expected is None and task.sql_actions:
        yield from _compare_with_run(sandbox, files, observed.table)
    elif not sandbox.warehouse.built.has_real_table(task):
        yield from _compare_with_cols(files, observed.table)


def _compare_with_run(sandbox: Sandbox, files: TaskFiles, real: CatalogTable | None) -> Iterator[Finding]:
    """A task may create its table or view itself, so its usual scenario is run in the warehouse."""
    task = files.task
    with closing(ScenarioRun(sandbox, files, files.tests.usual)) as run:
        stopped = [outcome for outcome in run.run_actions() if outcome.status in ("failed", "skipped")]
        database = run.store.database()
        expected = describe_table(database.connection, task.schema, task.table)
        found = list(differences(expected, real, task, database)) if expected else []
    for difference in found:
        remedy = "the task's own SQL makes it so: find out why that has not run in production"
        yield rule(difference.code, task.sql_actions[0].where, difference.text, remedy)
    if expected is None:
        yield from _compare_with_cols(files, real)
    if expected is None and stopped:
        message = f"{task.table_name} is not compared, because the task's usual scenario stops at {stopped[0].name}"
        yield rule("unchecked", task.where, message, "make that scenario pass, or add the table's DDL in ver/")


def _compare_with_cols(files: TaskFiles, real: CatalogTable | None) -> Iterator[Finding]:
    """Production must have what the task loads, and what its contract is about."""
    task = files.task
    remedy = "create it in production, and say how in a ver/ file"
    if real is None:
        if task.loads and task.runner != "dapu":
            remedy = f"load it with `haulwork run {task.id}`"
        if task.loads or task.imports or files.tests.contract.needs_table:
            yield rule("table-differs", task.where, f"production has no table {task.table_name}", remedy)
        return
    columns = {column.name: column for load in task.loads for column in load.columns}
    for name, column in columns.items():
        if name not in real.columns:
            message = f"production lacks the column `{name}` of {real.full_name}"
            yield rule("table-differs", column.where, message, remedy)
    if task.runner == "dapu" and task.keys and task.constraint not in real.constraints:
        message = f"production lacks the constraint `{task.constraint}`, on which dapu merges rows"
        yield rule("table-differs", task.loads[0].where, message, remedy)


def _explained(difference: Difference, step: Step | None, files: TaskFiles, version: int | None) -> Finding:
    code = difference.code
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


def _other_zone(files: TaskFiles, expected: Zone, real: Zone) -> Iterator[Finding]:
    if real.offsets == expected.offsets:
        return
    message = f"production's time zone is {real.name}, but tests run in {expected.name}"
    remedy = f"put SET TIME ZONE '{real.name}' in a file of `setup` in routes/haulwork.test.yaml"
    settings = files.project.settings.content
    where = settings.at("setup") if settings else files.task.source.at()
    yield rule("other-time-zone", where, message, remedy)
