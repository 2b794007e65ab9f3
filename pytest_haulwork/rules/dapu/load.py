"""What dapu would get wrong in a json action: in its keys, its table and its values."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any, NamedTuple

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.core.masking import show
from pytest_haulwork.definitions.actions import Column, JsonLoad
from pytest_haulwork.definitions.columns.kind import Kind, Target
from pytest_haulwork.definitions.columns.numbers import BOOL, DECIMAL, INT, not_finite
from pytest_haulwork.definitions.columns.texts import JSON, TEXT
from pytest_haulwork.definitions.expressions.paths import PathError, json_path
from pytest_haulwork.definitions.sqlnames import sql_name
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.rules.codes import LOADS_NOTHING, OR_SWITCH, rule, unsupported

ARRAY_TYPES = {"text", "varchar", "int", "integer", "dec", "decimal", "numeric", "float", "bool", "boolean"}
# With what dapu would do instead.
_IGNORED_KEYS = {
    "strategy": "merge the rows",
    "within": "merge the rows",
    "deleted": "merge such a record as data",
    "newest": "let the last record win",
}

_PLAIN = re.compile(r"[^\W\d][\w$]*")
# PostgreSQL's reserved key words, which no unquoted column can be named.
_RESERVED_WORDS = """
    all analyse analyze and any array as asc asymmetric authorization binary both case cast check collate collation
    column concurrently constraint create cross current_catalog current_date current_role current_schema current_time
    current_timestamp current_user default deferrable desc distinct do else end except false fetch for foreign freeze
    from full grant group having ilike in initially inner intersect into is isnull join lateral leading left like
    limit localtime localtimestamp natural not notnull null offset on only or order outer overlaps placing primary
    references returning right select session_user similar some symmetric table tablesample then to trailing true
    union unique user using variadic verbose when where window with
"""
_RESERVED = frozenset(_RESERVED_WORDS.split())

# The rules that a single odd value can set off.
ABOUT_VALUES = frozenset(["dapu-number-text", "dapu-rounding", "dapu-value-type", "dapu-differs", "dapu-may-differ"])

_FLOAT_TYPES = ("real", "double precision", "float4", "float8")
_INTEGERS = range(-(2**31), 2**31)
_AS_POSTGRESQL_ROUNDS = Context(prec=2000, rounding=ROUND_HALF_UP, traps=[])


def check_load(load: JsonLoad) -> Iterator[Finding]:
    """Yield what dapu would ignore, refuse or get wrong in a json action."""
    for key, instead in _IGNORED_KEYS.items():
        if key in load.source:
            yield unsupported(load.source.at(key), f"`{key}`", instead)
    if load.columns and all(column.name in load.keys for column in load.columns):
        yield all_keys(load.source.at("pkcols"))
    yield from _check_functions(load.extract, load.source.at("extract"), "load no row")
    for column in load.columns:
        source = column.source
        yield from check_column_name(source["name"], column.where)
        yield from _check_functions(column.path, source.at("data"), "store NULL")
        if "format" in source:
            yield unsupported(source.at("format"), "`format`", "pass the value to PostgreSQL as it is")
        if column.type.is_array and column.type.name.removesuffix("[]") not in ARRAY_TYPES:
            message = f"dapu lacks the array type `{column.type.name}`, and would fail the action"
            remedy = f"use text[], int[], decimal[] (also for bigint), bool[] or jsonb, {OR_SWITCH}"
            yield rule("dapu-array-type", source.at("type"), message, remedy)


def _check_functions(path: str | None, where: Position, instead: str) -> Iterator[Finding]:
    if isinstance(path, str) and "(" in path:
        with suppress(PathError):  # bad-jmespath reports it
            if "items" in json_path(path).functions:
                yield unsupported(where, "the function items()", instead, "do without it")


def spelled_for_sql(name: str) -> str:
    """Return a name as SQL must have it, quoted only where it needs that."""
    if name == name.lower() and not _needs_quotes(name):
        return name
    return '"' + name.replace('"', '""') + '"'


def _needs_quotes(name: str) -> bool:
    return name in _RESERVED or not _PLAIN.fullmatch(name)


def check_column_name(written: str, where: Position) -> Iterator[Finding]:
    """Yield `dapu-sql-name` if a column's name needs quotes and is written without them."""
    written = written.strip()
    if not written.startswith('"') and _needs_quotes(sql_name(written)):
        message = f"dapu would put `{written}` in SQL unquoted, {LOADS_NOTHING}"
        yield rule("dapu-sql-name", where, message, f"write the name as '\"{written}\"'")


def missing_constraint(task: Task, keys: Iterable[str], where: Position) -> Finding:
    """Return the finding for a table that lacks `task.constraint`."""
    columns = ", ".join(map(spelled_for_sql, keys)) or "..."
    message = f"{task.table_name} has no constraint {task.constraint}, so dapu would {LOADS_NOTHING}"
    remedy = f"in a new ver/ file: ALTER TABLE {task.table_name} ADD CONSTRAINT {task.constraint} UNIQUE ({columns})"
    return rule("dapu-constraint", where, message, remedy)


def all_keys(where: Position) -> Finding:
    """Return the finding for a merge that has no column to update."""
    message = f"`pkcols` cover every column, so dapu would write invalid SQL, {LOADS_NOTHING}"
    return rule("dapu-all-pkcols", where, message, "remove `pkcols`: dapu merges on the table's constraint either way")


def child_before_parent(where: Position, constraint: str, *details: str) -> Finding:
    """Return the finding for a row whose parent, in the same table, comes later in the load."""
    message = f"a row comes before the parent that {constraint} needs, so dapu would drop it and report success"
    remedy = f"have the API send parents first, or drop the foreign key, {OR_SWITCH}"
    return rule("dapu-row-order", where, message, remedy, *details)


def file_with_bom(load: JsonLoad, name: str) -> Finding:
    """Return the finding for a JSON file that starts with a BOM."""
    message = f"{name} starts with a BOM, so dapu would refuse it as not JSON"
    return rule("dapu-bom", load.source.at("origin"), message, "save it without a BOM")


class _Problem(NamedTuple):
    """What dapu would do wrong with one value."""

    code: str
    effect: str  # what dapu would do
    remedy: str


def check_values(
    column: Column, target: Target, values: list[Any], may_round: bool, origin: Callable[[int], str]
) -> Iterator[Finding]:
    """Yield a finding for the first value that breaks each rule.

    `may_round` says that some number has more digits than a float keeps.
    """
    may_round = may_round and target.base not in _FLOAT_TYPES
    is_plain = column.type.converter in (JSON, BOOL, DECIMAL) and column.type.name != "float"
    if is_plain and not (may_round or column.type.is_array):
        return
    reported = set()
    for index, value in enumerate(values):
        for problem in _problems(column, target, value, may_round=may_round):
            if problem.code not in reported:
                reported.add(problem.code)
                message = f"for column `{column.name}`, dapu would {problem.effect}"
                yield rule(problem.code, column.where, message, problem.remedy, f"in {origin(index)}")


def _problems(column: Column, target: Target, value: Any, *, may_round: bool) -> Iterator[_Problem]:
    converter = column.type.converter
    if column.type.is_array:
        for item in value or ():
            yield from _item_problems(converter, item)
    elif converter is INT and isinstance(value, str) and value.lower() not in ("", "none"):
        yield from _number_text_problems(value, int)
    elif converter is DECIMAL:
        yield from _not_finite_problems(value)
    elif converter is TEXT and isinstance(value, int | Decimal):  # booleans too
        yield from _unquoted_problems(target, value)
    if may_round:
        yield from _rounding_problems(target, value)


def _unquoted_problems(target: Target, value: int | Decimal) -> Iterator[_Problem]:
    kinds = (TEXT, BOOL) if isinstance(value, bool) else (TEXT, INT, DECIMAL)
    if target.kind not in kinds and target.base not in ("citext", "money"):
        effect = f"write {show(value)} without quotes, which {target.base} refuses, and drop the row"
        remedy = f"use `type: bool` or `type: jsonb`, or to_string() in `data`, {OR_SWITCH}"
        yield _Problem("dapu-value-type", effect, remedy)
    elif target.kind is TEXT and isinstance(value, Decimal):
        as_float = Decimal(repr(float(value)))
        spelling = jsontext.as_text(as_float)
        if as_float == value and spelling != jsontext.as_text(value):  # where they are unequal, it is rounding
            effect = f"store {show(value)} as the text {spelling}"
            yield _Problem("dapu-may-differ", effect, "use a numeric column, or have the API send it as text")


def _item_problems(converter: Kind, item: Any) -> Iterator[_Problem]:
    if converter is INT and isinstance(item, str):
        yield from _number_text_problems(item, int)
    elif converter is DECIMAL and isinstance(item, str) and item.lower() != "null":
        yield from _number_text_problems(item, float)
        yield from _not_finite_problems(item)
    elif converter is INT and item is not None and int(item) not in _INTEGERS:
        yield _Problem("dapu-value-type", f"cast {show(item)} to integer, and drop the row", "use `type: decimal[]`")
    elif converter is TEXT and isinstance(item, bool | dict | list):
        yield _Problem("dapu-differs", f"store {show(item)} as Python spells it", f"use `type: jsonb`, {OR_SWITCH}")


def _number_text_problems(text: str, read: Callable[[str], object]) -> Iterator[_Problem]:
    try:
        read(text)
    except ValueError:
        remedy = "use `type: decimal`, or to_number() in `data`"
        yield _Problem("dapu-number-text", f"not read {show(text)} as a number", remedy)


def _not_finite_problems(value: Any) -> Iterator[_Problem]:
    if spelling := not_finite(value):
        remedy = f"use `type: float8`, {OR_SWITCH}"
        yield _Problem("dapu-number-text", f"write {spelling} without quotes, and drop the row", remedy)


def _rounding_problems(target: Target, value: Any) -> Iterator[_Problem]:
    for _, leaf in jsontext.leaves(value):
        if not isinstance(leaf, Decimal):
            continue
        as_float = repr(float(leaf))
        if _as_stored(target, Decimal(as_float)) != _as_stored(target, leaf):
            remedy = f"have the API send it as text, or give the column a scale or a floating type, {OR_SWITCH}"
            yield _Problem("dapu-rounding", f"round {leaf} to {as_float}", remedy)


def _as_stored(target: Target, number: Decimal) -> Decimal:
    if target.scale is None:
        return number
    return number.quantize(Decimal(1).scaleb(-target.scale), context=_AS_POSTGRESQL_ROUNDS)
