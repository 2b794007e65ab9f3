"""The table of a task that has no SQL: held in the process, typed by `cols`."""

import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.actions.jsonload import Column, JsonLoad
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.tables.isotime import MOMENT_KINDS, parse_moment
from pytest_haulwork.tables.table import Batch, Row, TableColumn, refusal, unconverted
from pytest_haulwork.tables.values import BadValue, each

_JUDGED_HERE = re.compile(
    r"(?P<base>text|bigint|smallint|numeric|boolean|jsonb?|date|time|timestamp(?:tz| with(?:out)? time zone)?)(\[\])?"
    r"|(?P<text>varchar|character varying)(?: ?\((?P<length>[1-9][0-9]{0,5})\))?(\[\])?"
)
_NUL_ESCAPE = re.compile(r"(?<!\\)(?:\\\\)*\\u0000")
_READERS: dict[str, Callable[[Any], Any]] = {"json": jsontext.loads, "decimal": Decimal}


def key_of(task: Task) -> tuple[str, ...]:
    """The unique key of a table that is made from `cols` and `pkcols`."""
    return next((load.keys for load in task.loads if load.keys and load.strategy != "append"), ())


def fits_in_memory(task: Task) -> bool:
    """Whether PostgreSQL is sure to give the same verdicts."""
    key = key_of(task)
    types: dict[str, str] = {}
    for load in task.loads:
        names = {column.name for column in load.columns}
        if key and (load.strategy == "append" or load.keys != key or not names.issuperset(key)):
            return False
        for column in load.columns:
            kind = column.type
            if kind.conversion == "raw" or not _JUDGED_HERE.fullmatch(kind.sql):
                return False
            if types.setdefault(column.name, kind.sql) != kind.sql:
                return False
            if column.name in key and (kind.is_array or kind.conversion == "json"):
                return False
    return True


class MemoryTable:
    def __init__(self, task: Task) -> None:
        self._columns = {column.name: _described(column) for load in task.loads for column in load.columns}
        self._key, self._constraint = key_of(task), task.constraint
        self._values: dict[str, list[Any]] = {name: [] for name in self._columns}
        self._row_of: dict[Row, int] = {}
        self._count = 0

    def columns(self) -> dict[str, TableColumn]:
        return self._columns

    def has_constraint(self, name: str) -> bool:
        return name == self._constraint and bool(self._key)

    def limits(self) -> dict[str, str]:
        return {}

    def is_empty(self) -> bool:
        return not self._count

    def count(self) -> int:
        return self._count

    def rows(self, names: Sequence[str], limit: int | None = None) -> list[Row]:
        return list(zip(*(self._read(name, limit) for name in names), strict=True))

    def stored(self) -> dict[str, list[Any]]:
        """The values by column, in forms that PostgreSQL takes as parameters."""
        return self._values

    def load(self, load: JsonLoad, batches: Iterable[Batch], verify: Callable[[], None] = lambda: None) -> None:
        incoming: dict[str, list[Any]] = {column.name: [] for column in load.columns}
        for batch in batches:
            for column, values in zip(load.columns, batch.columns, strict=True):
                try:
                    incoming[column.name] += _stored(self._columns[column.name], values)
                except BadValue as error:
                    origin = batch.origins.describe(batch.first_row + error.index)
                    raise refusal(column, unconverted(column, values[error.index]), error, origin) from None
        if load.strategy == "replace":
            self._values, self._row_of, self._count = {name: [] for name in self._columns}, {}, 0
        self._merge(incoming, len(incoming[load.columns[0].name]))
        verify()

    def _merge(self, incoming: dict[str, list[Any]], size: int) -> None:
        added = [] if self._key else list(range(size))
        updates: list[tuple[int, int]] = []
        for index, key in enumerate(zip(*(incoming[name] for name in self._key), strict=True)):
            new_row = self._count + len(added)
            row = new_row if None in key else self._row_of.setdefault(key, new_row)
            if row == new_row:
                added.append(index)
            else:
                updates.append((row, index))
        for name, stored in self._values.items():
            values = incoming.get(name)
            if values is None:
                stored += [None] * len(added)
                continue
            stored += [values[index] for index in added] if updates else values
            for row, index in updates if name not in self._key else ():
                stored[row] = values[index]
        self._count += len(added)

    def _read(self, name: str, limit: int | None) -> list[Any]:
        column, values = self._columns[name], self._values[name][:limit]
        if column.kind == "json" and not column.is_array:
            return jsontext.loads_each(values)
        convert = _READERS.get(column.kind)
        return each(_for_items(convert) if column.is_array else convert, values) if convert else values


def _described(column: Column) -> TableColumn:
    match = _JUDGED_HERE.fullmatch(column.type.sql)
    assert match, "fits_in_memory was not asked"
    length = int(match["length"]) if match["length"] else None
    return TableColumn(column.name, column.type.sql, match["base"] or match["text"], column.type.is_array, length)


def _for_items(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda items: each(convert, items)


def _stored(column: TableColumn, values: list[Any]) -> list[Any]:
    judge = _judge(column)
    return each(_for_items(judge) if column.is_array else judge, values) if judge else values


def _judge(column: TableColumn) -> Callable[[Any], Any] | None:
    kind = column.kind
    if bounds := column.bounds:
        return lambda value: _whole_number(value, bounds, column.base)
    if length := column.length:
        return lambda value: _short_text(value, length)
    if kind in MOMENT_KINDS:
        return lambda value: _moment(value, kind)
    return _numeric if column.base == "numeric" else _jsonb if column.base == "jsonb" else None


def _whole_number(value: int | str, bounds: tuple[int, int], name: str) -> int:
    if isinstance(value, str) and not re.fullmatch(r"\s*[-+]?[0-9]{1,100}\s*", value, re.ASCII):
        raise BadValue("it is not a whole number", "correct the path, or use `type: text`")
    if not bounds[0] <= (number := int(value)) <= bounds[1]:
        raise BadValue(f"it is out of range for {name}", "use `type: decimal`", "22003")
    return number


def _numeric(value: int | Decimal) -> int | Decimal:
    if isinstance(value, Decimal) and not -16_383 <= value.adjusted() < 131_072:
        raise BadValue("it overflows PostgreSQL's numeric", "use `type: text`", "22003")
    return value


def _short_text(value: str, length: int) -> str:
    if len(value.rstrip(" ")) > length:
        raise BadValue(f"it is longer than {length} characters", "use a longer type, or `type: text`", "22001")
    return value[:length]


def _jsonb(value: str) -> str:
    if "\\u0000" in value and _NUL_ESCAPE.search(value):
        raise BadValue("it holds a NUL character, which jsonb cannot store", "use `type: json`")
    return value


def _moment(value: str, kind: str) -> Any:
    if (moment := parse_moment(kind, value)) is None:
        remedy = "add the table's DDL in ver/ for PostgreSQL to judge it, or use `type: text`"
        raise BadValue(
            f"it is no {kind} in ISO 8601", remedy if value else 'read "" as NULL: add || `null` to the path'
        )
    return moment
