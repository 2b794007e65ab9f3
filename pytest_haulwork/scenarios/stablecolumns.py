"""Which columns of a task's table are the same after every run, and which a sequence, the clock or chance fills.

Rows of two runs are compared on the stable columns only. `varies` decides, on the values of one run or of two.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.actions.sql.runsql import task_scripts
from pytest_haulwork.database.sql.names import quoted_table
from pytest_haulwork.database.tables.table import Table, TableColumn
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.scenarios.run import ScenarioRun

if TYPE_CHECKING:
    from pytest_haulwork.database.catalog.model import CatalogTable
    from pytest_haulwork.database.sql.database import Connection

_ANY_ZONE = timedelta(days=1)
_WORKER_NUMBERS = ("dwh_worker_start", "dwh_worker_end")  # `history` notes there which of dapu's workers ran
_CLOCK = {"now", "current_timestamp", "localtimestamp", "current_time", "localtime", "transaction_timestamp"}
_LITERAL = r"\(?('.*'|-?[\d.]+|true|false)\)?(::[\w .\[\]\"]+)?"
_VOLATILE = "SELECT proname::text FROM pg_catalog.pg_proc WHERE provolatile = 'v' AND prorettype <> 'trigger'::regtype"
_TRIGGER_CODE = """SELECT coalesce(string_agg(prosrc, ' '), '') FROM pg_catalog.pg_trigger
    JOIN pg_catalog.pg_proc p ON p.oid = tgfoid WHERE tgrelid = %s::oid AND NOT tgisinternal"""


class Filling(Struct, frozen=True):
    """What may fill a column, apart from the task's inputs."""

    by_varying_default: bool = False
    by_clock: bool = False
    by_chance: bool = False


def stable_columns(run: ScenarioRun) -> list[TableColumn]:
    """Return the stable columns of the table that a run has left, or none if it has left no table.

    They are those of `cols`, if the task has any. One run cannot show that a default is constant, so none is trusted.
    """
    task = run.files.task
    if task.loaded_columns:
        known = run.store.table().columns()
        return [known[name] for name in task.loaded_columns if name in known]
    if not (task.sql_actions or (task.imports and run.store.knows_table)):
        return []
    if run.store.database().execute("SELECT to_regclass(%s)", (quoted_table(task),)).fetchall() == [(None,)]:
        return []
    table = run.store.table()
    columns = table.columns().values()
    fillings = {column.name: Filling(by_varying_default=column.has_default, by_clock=True) for column in columns}
    return _stable(fillings, [table])


def all_stable_columns(run: ScenarioRun) -> list[TableColumn]:
    """Do as `stable_columns`, but also return the columns outside `cols`, and those whose default is a constant."""
    if not run.store.in_postgres:
        return stable_columns(run)
    from pytest_haulwork.database.catalog.snapshot import describe_table

    task = run.files.task
    connection = run.store.database().connection
    described = describe_table(connection, task.schema, task.table)
    if described is None:
        return []
    fillings = fillings_of([task], "", described, connection)
    sql = ";".join(script.text for script in task_scripts(task))
    varying = _set_from(sql, fillings, _volatile_words(connection) | {"current_date", "age", "today"})
    for name in fillings.keys() - task.loaded_columns:
        default = described.columns[name].default
        if name in varying or (default and not re.fullmatch(_LITERAL, default)):
            del fillings[name]
        else:
            fillings[name] = replace(fillings[name], by_clock=True)
    return _stable(fillings, [run.store.table()])


def stable_columns_of_two_runs(
    task: Task, sql: str, described: "CatalogTable", connection: "Connection", tables: Sequence[Table]
) -> list[TableColumn]:
    """Return the stable columns that the tables of two runs both have.

    `sql` is the text of the task's SQL files. `described` is the first table, in the catalog of `connection`.
    """
    fillings = fillings_of([task], sql, described, connection)
    return [column for column in _stable(fillings, tables) if column.name not in _WORKER_NUMBERS]


def fillings_of(
    tasks: Sequence[Task], sql: str, described: "CatalogTable", connection: "Connection"
) -> dict[str, Filling]:
    """Return what may fill each column of a table that these tasks write, apart from their inputs."""
    volatile = _volatile_words(connection)
    columns = [column for task in tasks for load in task.loads for column in load.columns]
    raw = [str(column.source.get("data")) for column in columns if column.origin == "const"]
    [(trigger_code,)] = connection.execute(_TRIGGER_CODE, (described.oid,)).fetchall()
    calls_volatile = not _words(sql, trigger_code, *raw).isdisjoint(volatile)
    loaded = {name for task in tasks for name in task.loaded_columns}
    loaded.update(column.name for task in tasks for action in task.imports for column in action.columns)
    fillings = {}
    for name, column in described.columns.items():
        is_timestamp = column.type.startswith("timestamp")
        if name in loaded:  # only a trigger could change it, and then to the time of day
            fillings[name] = Filling(by_clock=calls_volatile and is_timestamp)
        else:
            is_varying = not _words(column.default or "").isdisjoint({*volatile, "identity"})
            fillings[name] = Filling(by_varying_default=is_varying, by_clock=is_timestamp, by_chance=calls_volatile)
    return fillings


def _set_from(sql: str, columns: Iterable[str], words: set[str]) -> set[str]:
    """Return the columns that SQL sets to an expression with one of these words, as in `SET uid = random()`."""
    parts = re.split(rf'\b({"|".join(map(re.escape, columns))})"?\s*=', sql.lower())
    assignments = zip(parts[1::2], parts[2::2], strict=True)
    return {name for name, value in assignments if not words.isdisjoint(_words(value.partition(";")[0]))}


def _volatile_words(connection: "Connection") -> set[str]:
    return _CLOCK | {name for (name,) in connection.execute(_VOLATILE)}


def _stable(fillings: dict[str, Filling], tables: Sequence[Table]) -> list[TableColumn]:
    """Read the values of the columns that are in doubt, and return those that do not vary."""
    columns = [table.columns() for table in tables]
    names = [name for name in columns[0] if name in fillings and all(name in known for known in columns)]
    names = [name for name in names if not fillings[name].by_varying_default]
    doubted = [name for name in names if fillings[name].by_clock or fillings[name].by_chance]
    runs = [table.rows(doubted) for table in tables] if doubted else []
    for index, name in enumerate(doubted):
        if varies(fillings[name], [[row[index] for row in rows] for rows in runs]):
            names.remove(name)
    return [columns[0][name] for name in names]


def varies(filling: Filling, runs: list[list[object]]) -> bool:
    """Whether a column's values in one run, or in each of two, come from the clock or from chance."""
    if len(runs) == 1:
        return filling.by_clock and any(map(_is_now, runs[0]))
    first, second = ({repr(value): value for value in values} for values in runs)  # JSON values cannot be hashed
    only_first = [value for text, value in first.items() if text not in second]
    only_second = [value for text, value in second.items() if text not in first]
    if not (only_first and only_second):  # a run lacks some rows, which neither the clock nor chance explains
        return False
    unshared = only_first + only_second
    if filling.by_clock and all(map(_is_now, unshared)):
        return True
    return filling.by_chance and all(value is not None for value in unshared)


def _is_now(value: object) -> bool:
    now = datetime.now(UTC)
    if isinstance(value, datetime):
        return abs(value.replace(tzinfo=value.tzinfo or UTC) - now) < _ANY_ZONE
    return isinstance(value, date) and abs(value - now.date()) <= _ANY_ZONE


def _words(*texts: str) -> set[str]:
    return set(re.findall(r"\w+", " ".join(texts).lower()))
