"""The table checks of `contract`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_haulwork.actions.context import ActionContext
from pytest_haulwork.contracts.cells import comparable_rows, show_row, stored_keys, written_keys
from pytest_haulwork.core.findings import Fault, Finding, Position, counted, suggest
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.coltypes import sql_name
from pytest_haulwork.definitions.contract import read_contract
from pytest_haulwork.definitions.paths import json_path
from pytest_haulwork.sql.scripts import read_task_script
from pytest_haulwork.tables.table import Row, Table, TableColumn, find_column

SAMPLE = 5


def named_column(columns: dict[str, TableColumn], name: str, where: Position) -> TableColumn:
    if (column := find_column(columns, name)) is None:
        raise Fault(where, f"the table has no column `{name}`", suggest(name, columns))
    return column


def sample_lines(names: Sequence[str], rows: Sequence[Row]) -> list[str]:
    more = [f"and {len(rows) - SAMPLE:,} more"] if len(rows) > SAMPLE else []
    return [*(show_row(names, row) for row in rows[:SAMPLE]), *more]


class TableChecks:
    """Yields what the rows violate, and raises Fault where a check itself is wrong."""

    def __init__(self, context: ActionContext) -> None:
        self._context, self._contract = context, context.files.tests.source.child("contract")

    @property
    def _table(self) -> Table:
        return self._context.store.table()

    def row_counts(self, expects_none: bool) -> Iterator[Finding]:
        least, most = self._contract.get("min_rows", 0), self._contract.get("max_rows")
        if not least and most is None:
            return
        count = self._table.count()
        if count < least and not (expects_none and least == 1):
            message = f"the table has {counted(count, 'row')}, fewer than `min_rows: {least}`"
            yield Finding(self._contract.at("min_rows"), message, "find the missing rows, or lower `min_rows`")
        if most is not None and count > most:
            message = f"the table has {counted(count, 'row')}, more than `max_rows: {most}`"
            yield Finding(self._contract.at("max_rows"), message, "check `pkcols` and the request, or raise `max_rows`")

    def values(self) -> Iterator[Finding]:
        for name, where in self._contract.entries("not_null"):
            names, _, rows = self._read([name], where)
            if bad := [row for row in rows if row[0] is None]:
                message = f"`{name}` is NULL in {len(bad):,} of {counted(len(rows), 'row')}"
                yield Finding(
                    where, message, "correct its path, or drop it from `not_null`", (*sample_lines(names, bad),)
                )
        for key, where in self._contract.entries("unique"):
            yield from self._unique([key] if isinstance(key, str) else list(filter(None, key)), where)
        for name, accepted in (listed := self._contract.child("accepted_values")).items():
            if not self._is_redacted(name):
                yield from self._accepted(name, accepted, listed.at(name))
        for file in read_contract(self._contract, self._context.task.folder).sql:
            script = read_task_script(file, self._context.task.id)
            for names, rows in filter(lambda result: result[1], self._context.store.database().queries(script)):
                message = f"{file.path.name} finds {counted(len(rows), 'violation')}"
                yield Finding(file.named_at, message, "correct the load, or the check", (*sample_lines(names, rows),))

    def _is_redacted(self, name: str) -> bool:
        columns = (
            column for load in self._context.task.loads for column in load.columns if column.name == sql_name(name)
        )
        reads = (read for column in columns if column.path for read in json_path(column.path).reads)
        return any(self._context.holds_stand_in(read.steps) for read in reads)

    def _read(self, wanted: list[str], where: Position) -> tuple[list[str], list[TableColumn], list[Row]]:
        """The wanted columns first, then a few that tell the rows apart."""
        known, task = self._table.columns(), self._context.task
        columns = [named_column(known, name, where) for name in wanted]
        telling = task.keys or task.loaded_columns[:2] or list(known)[:2]
        names = [column.name for column in columns]
        names += [name for name in dict.fromkeys(telling) if name in known and name not in names]
        return names, columns, self._table.rows(names)

    def _unique(self, key: list[str], where: Position) -> Iterator[Finding]:
        names, columns, rows = self._read(key, where)
        keys = comparable_rows(columns, [row[: len(key)] for row in rows])
        repeated = {value for value, count in Counter(keys).items() if count > 1 and None not in value}
        if repeated:
            first_seen = {value: index for index, value in reversed(list(enumerate(keys))) if value in repeated}
            bad = sorted(
                (index for index, value in enumerate(keys) if value in repeated), key=lambda i: first_seen[keys[i]]
            )
            message = (
                f"`{', '.join(key)}` is not unique: {counted(len(bad), 'row')} share {counted(len(repeated), 'value')}"
            )
            details = sample_lines(names, [rows[index] for index in bad])
            yield Finding(where, message, "make it `pkcols`, or drop it from `unique`", (*details,))

    def _accepted(self, name: str, accepted: list[object], where: Position) -> Iterator[Finding]:
        names, (column,), rows = self._read([name], where)
        allowed = {None, *written_keys(column, accepted)}
        keys = stored_keys(column, (row[0] for row in rows))
        if bad := [row for row, key in zip(rows, keys, strict=True) if key not in allowed]:
            message = f"`{name}` is outside {show(accepted)} in {len(bad):,} of {counted(len(rows), 'row')}"
            yield Finding(where, message, "add the value, or correct the path", (*sample_lines(names, bad),))
