"""The check `contract.fresh`, which applies only to production's table."""

from pytest_haulwork.contracts.rows.cells import named_column
from pytest_haulwork.core.findings import Fault, Finding
from pytest_haulwork.core.masking import hide_value
from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.database.sql.names import quoted, quoted_table
from pytest_haulwork.database.tables.table import TableColumn
from pytest_haulwork.definitions.columns.moments import DATE, Moment
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.contract import Freshness

_REMEDY = "find out why the task loads nothing new, or allow a longer time"


def fresh_column(columns: dict[str, TableColumn], fresh: Freshness) -> TableColumn:
    """Return the column that `fresh` names. Raises Fault unless the table has it, and it holds dates."""
    column = named_column(columns, fresh.column, fresh.where)
    kind = column.kind
    if column.is_array or not (isinstance(kind, Moment) and kind.has_day):
        message = f"`{column.name}` is {column.declared}, so it cannot show how fresh the table is"
        raise Fault(fresh.where, message, "name a date or timestamp column")
    return column


def staleness(database: Database, task: Task, columns: dict[str, TableColumn], fresh: Freshness) -> Finding | None:
    """Return a finding if the table's newest row is too old, by the database's clock and time zone.

    A date counts until its day ends, and `infinity` is no date.
    """
    column = fresh_column(columns, fresh)
    name = quoted(column.name)
    oldest_allowed = "(now() - %s::interval)::date" if column.kind is DATE else "now() - %s::interval"
    newest = f"SELECT max({name}) FROM {quoted_table(task)} WHERE {name} < 'infinity'".replace("%", "%%")
    query = f"SELECT newest::text, newest >= {oldest_allowed} FROM ({newest}) AS found (newest)"
    with database.trial():
        ((shown, is_fresh),) = database.execute(query, (fresh.within,))
    if is_fresh:
        return None
    if shown is None:
        return Finding(fresh.where, f"the table is stale: no row has a value in `{column.name}`", _REMEDY)
    shown = hide_value(shown, column.name)
    message = f"the table is stale: its newest `{column.name}` is {shown}, more than {fresh.within} ago"
    return Finding(fresh.where, message, _REMEDY)
