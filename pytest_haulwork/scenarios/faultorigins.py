"""Which rows a failing action has read or brought, and where those have come from."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_haulwork.core.findings import DataFault, Fault
from pytest_haulwork.definitions.actions import Action, JsonLoad
from pytest_haulwork.scenarios.origins import Origin, combine_origins
from pytest_haulwork.scenarios.run import ScenarioRun

if TYPE_CHECKING:
    from pytest_haulwork.database.warehouse.images import Relation

_STORED = ("r", "p", "m")  # the kinds of relation that hold rows


def origins_involved(run: ScenarioRun, action: Action, fault: Fault) -> Iterator[Origin]:
    """Yield the origins of the values that the failing action has brought, and of the rows that it has read."""
    yield run.origin_of_values(action, fault)
    if not (isinstance(fault, DataFault) and run.store.has_layer):
        return
    from psycopg import errors

    origins = run.sandbox.origins
    if fault.sqlstate == errors.ForeignKeyViolation.sqlstate:
        yield from (rows.origin for rows in origins.runs)
    if fault.sqlstate in (errors.UniqueViolation.sqlstate, errors.ExclusionViolation.sqlstate):
        yield from _earlier_own_rows(run)
    if isinstance(action, JsonLoad):
        return
    if fault.tables_read is None:  # it cannot be planned, as a DO block cannot
        every = [*(rows.origin for rows in origins.runs), *_own_rows(run)]
        yield combine_origins(every)
        return
    task = run.files.task
    read = set(fault.tables_read)
    if read & run.store.written_tables:  # this run has filled it, from what it has read before
        read |= run.store.recent_reads | run.reads.relations
    tables = [table for table in run.store.relations(read) if table.kind in _STORED]
    others = [table for table in tables if (table.schema, table.name) != (task.schema, task.table)]
    if len(others) < len(tables) or fault.sqlstate == errors.UniqueViolation.sqlstate:
        yield from _own_rows(run)
    if tables and not others and not _own_rows(run):
        yield Origin.ABSENT  # production has rows in it
    for table in others:
        yield _origin_of(run, table)


def _earlier_own_rows(run: ScenarioRun) -> list[Origin]:
    """Return the origins of what the task's table held before this run."""
    task = run.files.task
    loaders = run.files.project.tasks_by_table.get((task.schema, task.table), [task.id])
    origins = filter(None, map(run.sandbox.origins.of_task, loaders))
    return [origin for origin in origins if origin is not Origin.ABSENT]


def _own_rows(run: ScenarioRun) -> list[Origin]:
    brought = run.own_origin()
    return [*_earlier_own_rows(run), *([brought] if brought else [])]


def _origin_of(run: ScenarioRun, table: "Relation") -> Origin:
    if not run.store.has_rows(table):
        return Origin.ABSENT
    if run.own_origin() is Origin.MADE_UP and table.oid in run.store.written_tables:
        return Origin.MADE_UP
    loaders = run.files.project.tasks_by_table.get((table.schema, table.name), [])
    return run.sandbox.origins.of_table(table.oid, loaders) or Origin.REAL  # a ver/ file or a seed has filled it
