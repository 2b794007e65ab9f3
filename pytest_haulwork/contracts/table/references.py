"""Finding the rows whose values another table lacks, in PostgreSQL."""

from pytest_haulwork.contracts.rows.cells import SAMPLE
from pytest_haulwork.contracts.table.sqlcounting import select_as_json
from pytest_haulwork.core.findings import Fault, Finding, suggest
from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.tables.table import Row, TableColumn, find_column
from pytest_haulwork.database.tables.traits import read_columns
from pytest_haulwork.definitions.columns.numbers import DECIMAL, INT
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.contract import Reference


def target_columns(database: Database, reference: Reference, target: Task) -> list[TableColumn]:
    """Return the columns that a reference names in the target's table. Raises Fault if one is missing."""
    known = read_columns(database, quoted_table(target))
    if not known:
        message = f"the reference needs the table {target.table_name}, and there is no such table"
        raise Fault(reference.where, message, f"run {target.id} first, or correct the reference")
    found = []
    for name in reference.target_columns:
        if (column := find_column(known, name)) is None:
            message = f"{target.id} has no column `{name}`"
            raise Fault.of([Finding(reference.where, message, suggest(name, known), structural=True)])
        found.append(column)
    return found


def count_orphans(
    database: Database, task: Task, own: list[TableColumn], target: Task, theirs: list[TableColumn], shown: list[str]
) -> tuple[int, list[Row]]:
    """Return how many rows have values that the target lacks, and some of them. As in a foreign key, NULLs pass."""
    is_list = len(own) == 1 and own[0].is_array and not theirs[0].is_array
    values = ["listed.item"] if is_list else [f"own.{quoted(column.name)}" for column in own]
    is_same = " AND ".join(map(_equality, values, own, theirs))
    tests = [f"{value} IS NOT NULL" for value in values]
    is_orphan = " AND ".join([*tests, f"NOT EXISTS (SELECT FROM {quoted_table(target)} AS other WHERE {is_same})"])
    if is_list:
        is_orphan = f"EXISTS (SELECT FROM unnest(own.{quoted(own[0].name)}) AS listed (item) WHERE {is_orphan})"
    query = f"SELECT count(*) OVER (), {select_as_json(shown)} FROM {quoted_table(task)} AS own WHERE {is_orphan}"
    with database.trial():
        rows = database.execute(f"{query} LIMIT {SAMPLE}").fetchall()
    return rows[0][0] if rows else 0, [row[1:] for row in rows]


def _equality(value: str, own: TableColumn, theirs: TableColumn) -> str:
    """Return SQL that compares a value with the other table's. An API may give one id as a number and as text."""
    is_comparable = own.base == theirs.base or {own.kind, theirs.kind} <= {INT, DECIMAL}
    cast = "" if is_comparable else "::text"
    return f"other.{quoted(theirs.name)}{cast} = {value}{cast}"
