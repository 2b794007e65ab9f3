"""What can be wrong with a table's rows, and counting the rows where it is so.

Each condition and each count has a form for Python and one for SQL. PostgreSQL sends back only a sample.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import date, time
from decimal import Decimal
from fractions import Fraction
from itertools import compress
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_haulwork.contracts.rows.cells import SAMPLE, comparable_rows, comparable_stored, comparable_written
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Finding, Position, suggest
from pytest_haulwork.core.masking import excerpt, show
from pytest_haulwork.core.patterns import compile_portable
from pytest_haulwork.database.sql.names import quoted, quoted_table, text_literal
from pytest_haulwork.database.tables.table import Row, Table, TableColumn, find_column
from pytest_haulwork.definitions.columns import moments
from pytest_haulwork.definitions.columns.kind import Kind
from pytest_haulwork.definitions.columns.moments import Moment
from pytest_haulwork.definitions.columns.numbers import BOOL, DECIMAL, INT
from pytest_haulwork.definitions.columns.texts import JSON, OTHER, TEXT, UUID
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.contract import Reference, Requirement

if TYPE_CHECKING:
    from pytest_haulwork.database.sql.database import Database

_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBERS = (INT, DECIMAL)
_ORDERED = (*_NUMBERS, *moments.KINDS)
_TEXTS = (TEXT, UUID, OTHER)

_COMPARED_AS: dict[Kind, str] = {INT: "numeric", DECIMAL: "numeric", BOOL: "boolean", JSON: "jsonb"}
_SPECIAL_NUMBERS = ("NaN", "Infinity", "-Infinity")
_SPECIAL_DAYS = ("infinity", "-infinity")
_BIGINT = range(-(2**63), 2**63)

_COUNTS_IN_A_SCAN = 1000  # a query has at most 1,664 columns

# Rows of a table that inherits from this one are outside its indexes.
_HAS_UNIQUE_INDEX = """SELECT FROM pg_catalog.pg_index JOIN pg_catalog.pg_class c ON c.oid = indrelid
    WHERE indrelid = to_regclass(%s) AND indisunique AND indisvalid AND indimmediate
        AND indpred IS NULL AND indexprs IS NULL AND (relkind = 'p' OR NOT relhassubclass)
        AND indkey::int2[] <@ ARRAY(
            SELECT attnum FROM pg_catalog.pg_attribute WHERE attrelid = indrelid AND attname = ANY(%s::name[]))"""


class WrongColumnType(Exception):
    """A condition means nothing for the column's type. The message says which type it needs."""


class Condition(Struct, frozen=True):
    """A rule for each value of one column."""

    column: TableColumn
    is_broken_by: Callable[[Any], bool]  # takes a stored value in its comparable form, and never None
    sql: Callable[[], str]  # returns an expression that is true in the rows that break it
    words: str = ""  # what follows the column's name in a message, unless the requirement says it
    refuses_null: bool = False

    def breaches(self, values: Iterable[Any]) -> list[bool]:
        keys = comparable_stored(self.column, values)
        return [self.refuses_null if key is None else self.is_broken_by(key) for key in keys]


def _missing_value(column: TableColumn, requirement: Requirement) -> Condition:
    """The value is NULL, or one of the values that the contract counts as missing."""
    listed = [value for value in requirement.argument or () if value is not None]
    return Condition(
        column,
        set(comparable_written(column, listed)).__contains__,
        lambda: f"{quoted(column.name)} IS NULL OR {_is_among_sql(column, listed)}",
        words=f"is NULL or one of {show(listed)}" if listed else "is NULL",
        refuses_null=True,
    )


def _invalid_value(column: TableColumn, requirement: Requirement) -> Condition:
    """The value is not among the listed ones, or does not match the pattern."""
    listed = requirement.argument
    valid = None if listed is None else set(comparable_written(column, listed))
    words = [] if listed is None else [f"is outside {show(listed)}"]
    regex = None
    if requirement.pattern is not None:
        _require_kind(column, (*_TEXTS, INT), "text")
        regex = compile_portable(requirement.pattern)
        words.append(f"does not match {excerpt(requirement.pattern)}")

    def is_broken_by(key: Any) -> bool:
        return (valid is not None and key not in valid) or (regex is not None and not regex.search(str(key)))

    def sql() -> str:
        name = quoted(column.name)
        tests = [] if listed is None else [_is_among_sql(column, listed)]
        if regex is not None:
            tests.append(f'{name}::text COLLATE "C" ~ {text_literal(regex.pattern)}')
        return f"{name} IS NOT NULL AND NOT ({' AND '.join(tests)})"

    return Condition(column, is_broken_by, sql, " or ".join(words))


def _out_of_bounds(column: TableColumn, requirement: Requirement) -> Condition:
    """The number, date or time is beyond its bound. NaN is beyond every bound."""
    _require_kind(column, _ORDERED, "a number, a date or a time")
    symbol = _breaking_operator(requirement)
    (bound,) = comparable_written(column, [requirement.argument])
    if isinstance(bound, str | tuple):
        raise WrongColumnType(f"a type that has the value {show(requirement.argument)}")

    def is_broken_by(key: Any) -> bool:
        if isinstance(key, str):  # a date or time that lies beyond all of Python's
            is_early = key.startswith("-") or key.endswith("BC")
            return is_early == symbol.startswith("<")
        return bool(_OPERATORS[symbol](key, bound))

    def sql() -> str:
        value = _comparable_sql(column)
        test = f"{value} {symbol} {literal_sql(column, requirement.argument)}"
        return f"{test} OR {value} = 'NaN'" if column.kind is DECIMAL else test

    return Condition(column, is_broken_by, sql)


def _not_a_multiple(column: TableColumn, requirement: Requirement) -> Condition:
    _require_kind(column, _NUMBERS, "a number")
    return Condition(
        column,
        lambda key: Fraction(key) % Fraction(requirement.argument) != 0,
        lambda: f"mod({_comparable_sql(column)}::numeric, {literal_sql(column, requirement.argument)}) <> 0",
    )


def _wrong_length(column: TableColumn, requirement: Requirement) -> Condition:
    """The text has too few or too many characters, or the array too few or too many items."""
    if requirement.measure.endswith("Length"):
        _require_kind(column, _TEXTS, "text")
        length = f"char_length({_comparable_sql(column)})"
    elif column.is_array:
        name = quoted(column.name)
        length = f"{name} IS NOT NULL AND coalesce(array_length({name}, 1), 0)"
    else:
        raise WrongColumnType("an array")
    symbol = _breaking_operator(requirement)
    limit = requirement.argument
    return Condition(column, lambda key: _OPERATORS[symbol](len(key), limit), lambda: f"{length} {symbol} {int(limit)}")


def _repeated_item(column: TableColumn, requirement: Requirement) -> Condition:
    if not column.is_array:
        raise WrongColumnType("an array")
    repeated = f"SELECT FROM unnest({_comparable_sql(column)}) AS items (item) GROUP BY item HAVING count(*) > 1"
    return Condition(column, lambda key: len(set(key)) < len(key), lambda: f"EXISTS ({repeated})")


# By a requirement's measure, what makes its condition for a column. Each raises WrongColumnType.
CONDITIONS: dict[str, Callable[[TableColumn, Requirement], Condition]] = {
    **dict.fromkeys(["nullValues", "missingValues"], _missing_value),
    "invalidValues": _invalid_value,
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], _out_of_bounds),
    "multipleOf": _not_a_multiple,
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], _wrong_length),
    "uniqueItems": _repeated_item,
}


def _require_kind(column: TableColumn, kinds: tuple[Kind, ...], needed: str) -> None:
    if column.is_array or column.kind not in kinds:
        raise WrongColumnType(needed)


def _breaking_operator(limit: Requirement) -> str:
    """Return how a value that breaks a minimum or a maximum compares with it."""
    direction = "<" if "min" in limit.measure.lower() else ">"
    return f"{direction}=" if limit.measure.startswith("exclusive") else direction


def _is_among_sql(column: TableColumn, values: list[Any]) -> str:
    constants = [text for value in values if value is not None and (text := literal_sql(column, value))]
    return f"{_comparable_sql(column)} IN ({', '.join(constants)})" if constants else "false"


def _comparable_sql(column: TableColumn) -> str:
    """Return SQL for a column that compares as it does in the process. An unknown type compares as its text."""
    name = quoted(column.name)
    if column.kind is INT and not column.is_array:
        return name
    if column.kind is DECIMAL and column.base != "numeric":
        name += "::text[]" if column.is_array else "::text"  # a direct cast would round a float
    sql_type = _compared_as(column)
    collation = ' COLLATE "C"' if sql_type.startswith("text") else ""  # by bytes, as in the process, and the quickest
    return f"{name}::{sql_type}{collation}"


def literal_sql(column: TableColumn, value: Any) -> str | None:
    """Return a written value as a constant to compare with `_comparable_sql`, or None if the column cannot hold it."""
    if column.is_array:
        return _array_literal(column, value)
    text = _stored_text(column, value)
    if text is None:
        return None
    if column.kind is INT and text.lstrip("-").isdecimal() and len(text) < 21 and int(text) in _BIGINT:
        return text  # so that the column need not be cast in every row
    return f"{text_literal(text)}::{_compared_as(column)}"


def _stored_text(column: TableColumn, value: Any) -> str | None:
    """Return a written value as PostgreSQL reads it for a column that is no array, or None if it does not fit."""
    if column.kind is JSON:
        text = jsontext.one_line(value)
        return None if "\\u0000" in text else text
    (key,) = comparable_written(column, [value])
    if not isinstance(key, str):
        return str(key) if isinstance(key, bool | int | Decimal | date | time) else None
    if _compared_as(column) == "text":
        return None if "\0" in key else key
    kind = column.kind
    if isinstance(kind, Moment) and kind.has_day:
        return key if key in _SPECIAL_DAYS else None
    return key if kind is DECIMAL and key in _SPECIAL_NUMBERS else None


def _compared_as(column: TableColumn) -> str:
    name = column.kind.name if isinstance(column.kind, Moment) else _COMPARED_AS.get(column.kind, "text")
    return f"{name}[]" if column.is_array else name


def _array_literal(column: TableColumn, value: Any) -> str | None:
    if not isinstance(value, list):
        return None
    scalar = replace(column, is_array=False)
    items = []
    for item in value:
        is_nested = isinstance(item, list) and column.kind is not JSON
        text = "NULL" if item is None else literal_sql(column if is_nested else scalar, item)
        if text is None:
            return None
        items.append(text)
    return f"ARRAY[{', '.join(items)}]::{_compared_as(column)}"


class MemoryRowCounter(Struct, frozen=True):
    """Counts and samples the rows that break a check. A sample has at most SAMPLE rows, with the named columns."""

    table: Table

    def count(self, conditions: list[Condition]) -> tuple[int, list[int]]:
        """Return the number of rows, and for each condition the number that break it."""
        return self.table.count(), [sum(self._breaches(condition)) for condition in conditions]

    def sample(self, condition: Condition, names: list[str]) -> list[Row]:
        return list(compress(self.table.rows(names), self._breaches(condition)))[:SAMPLE]

    def count_duplicates(self, key: list[TableColumn]) -> tuple[int, int]:
        """Return how many values of a key are repeated, and in how many rows. A key with a NULL is no value."""
        repeated = _repeated(self._values_of(key))
        return len(repeated), sum(repeated.values())

    def sample_duplicates(self, key: list[TableColumn], names: list[str]) -> list[Row]:
        """Return some rows whose key is repeated. Rows that share a value are next to each other."""
        values = self._values_of(key)
        groups: dict[Row, list[Row]] = {value: [] for value in _repeated(values)}
        for value, row in zip(values, self.table.rows(names), strict=True):
            if value in groups:
                groups[value].append(row)
        return [row for group in groups.values() for row in group][:SAMPLE]

    def _breaches(self, condition: Condition) -> list[bool]:
        return condition.breaches([value for (value,) in self.table.rows([condition.column.name])])

    def _values_of(self, key: list[TableColumn]) -> list[Row]:
        return comparable_rows(key, self.table.rows([column.name for column in key]))


def _repeated(values: list[Row]) -> dict[Row, int]:
    return {value: times for value, times in Counter(values).items() if times > 1 and None not in value}


class SqlRowCounter(Struct, frozen=True):
    """Answers as MemoryRowCounter does, by queries. It raises Fault at `where` for what PostgreSQL refuses."""

    database: "Database"
    task: Task
    where: Position
    relation: str  # SQL for the rows to count

    def count(self, conditions: list[Condition]) -> tuple[int, list[int]]:
        counters = ["count(*)", *(f"count(*) FILTER (WHERE {condition.sql()})" for condition in conditions)]
        counts: list[int] = []
        for start in range(0, len(counters), _COUNTS_IN_A_SCAN):
            listed = ", ".join(counters[start : start + _COUNTS_IN_A_SCAN])
            counts += self._fetch(f"SELECT {listed} FROM {self.relation}")[0]
        return counts[0], counts[1:]

    def sample(self, condition: Condition, names: list[str]) -> list[Row]:
        return self._sample(names, condition.sql())

    def count_duplicates(self, key: list[TableColumn]) -> tuple[int, int]:
        if self._is_surely_unique(key):
            return 0, 0
        groups = repeated_values(self.relation, key, "count(*)")
        ((values, rows),) = self._fetch(f"SELECT count(*), coalesce(sum(size), 0) FROM ({groups}) AS groups (size)")
        return values, int(rows)

    def sample_duplicates(self, key: list[TableColumn], names: list[str]) -> list[Row]:
        value = ", ".join(map(_comparable_sql, key))
        is_repeated = f"({value}) IN ({repeated_values(self.relation, key, value)} LIMIT {SAMPLE})"
        return self._sample(names, f"{is_repeated} ORDER BY {value}")

    def _sample(self, names: list[str], clause: str) -> list[Row]:
        return self._fetch(f"SELECT {_as_json(names)} FROM {self.relation} WHERE {clause} LIMIT {SAMPLE}")

    def _is_surely_unique(self, key: list[TableColumn]) -> bool:
        """Whether an index, or a count of one column's values, shows that a key is unique. Grouping is slower."""
        if self._fetch(_HAS_UNIQUE_INDEX, (self.relation, [column.name for column in key])):
            return True
        if len(key) > 1:
            return False
        value = _comparable_sql(key[0])
        if key[0].kind is TEXT and not key[0].is_array:  # texts differ where their hashes do, and those sort faster
            value = f"pg_catalog.hashtextextended({value}, 0)"
        query = f"SELECT count({quoted(key[0].name)}) = count(DISTINCT {value}) FROM {self.relation}"
        return self._fetch(query) == [(True,)]

    def _fetch(self, query: str, params: tuple[object, ...] | None = None) -> list[Row]:
        import psycopg

        from pytest_haulwork.database.sql.database import fault_from, remedy_for

        try:
            with self.database.trial():
                return self.database.execute(query, params).fetchall()
        except psycopg.Error as error:
            lead = f"{self.task.table_name} cannot be checked"
            raise fault_from(error, self.where, lead, remedy_for(error)) from None


def repeated_values(table: str, key: list[TableColumn], selected: str) -> str:
    """Return a query with a row for each value of the key that occurs more than once."""
    is_whole = " AND ".join(f"{quoted(column.name)} IS NOT NULL" for column in key)
    value = ", ".join(map(_comparable_sql, key))
    return f"SELECT {selected} FROM {table} WHERE {is_whole} GROUP BY {value} HAVING count(*) > 1"


def _as_json(names: list[str]) -> str:
    """Return a select list with each column as JSON, which every type can be shown in."""
    return ", ".join(f"to_json({quoted(name)}) AS shown_{number}" for number, name in enumerate(names))


def target_columns(database: "Database", reference: Reference, target: Task) -> list[TableColumn]:
    """Return the columns that a reference names in the target's table. Raises Fault if one is missing."""
    from pytest_haulwork.database.tables.postgres import read_columns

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
    database: "Database", task: Task, own: list[TableColumn], target: Task, theirs: list[TableColumn], shown: list[str]
) -> tuple[int, list[Row]]:
    """Return how many rows have values that the target lacks, and some of them. As in a foreign key, NULLs pass."""
    is_list = len(own) == 1 and own[0].is_array and not theirs[0].is_array
    values = ["listed.item"] if is_list else [f"own.{quoted(column.name)}" for column in own]
    is_same = " AND ".join(map(_equality, values, own, theirs))
    tests = [f"{value} IS NOT NULL" for value in values]
    is_orphan = " AND ".join([*tests, f"NOT EXISTS (SELECT FROM {quoted_table(target)} AS other WHERE {is_same})"])
    if is_list:
        is_orphan = f"EXISTS (SELECT FROM unnest(own.{quoted(own[0].name)}) AS listed (item) WHERE {is_orphan})"
    query = f"SELECT count(*) OVER (), {_as_json(shown)} FROM {quoted_table(task)} AS own WHERE {is_orphan}"
    with database.trial():
        rows = database.execute(f"{query} LIMIT {SAMPLE}").fetchall()
    return rows[0][0] if rows else 0, [row[1:] for row in rows]


def _equality(value: str, own: TableColumn, theirs: TableColumn) -> str:
    """Return SQL that compares a value with the other table's. An API may give one id as a number and as text."""
    is_comparable = own.base == theirs.base or {own.kind, theirs.kind} <= {INT, DECIMAL}
    cast = "" if is_comparable else "::text"
    return f"other.{quoted(theirs.name)}{cast} = {value}{cast}"
