"""The portability rules for json actions."""

from collections.abc import Iterator
from contextlib import suppress

from pytest_haulwork.core.findings import Finding, Position
from pytest_haulwork.definitions.actions import JsonLoad
from pytest_haulwork.definitions.expressions.paths import PathError, json_path
from pytest_haulwork.rules.codes import OR_SWITCH, rule, unsupported
from pytest_haulwork.rules.dapu.names import check_column_name
from pytest_haulwork.rules.dapu.table import all_keys

ARRAY_TYPES = {"text", "varchar", "int", "integer", "dec", "decimal", "numeric", "float", "bool", "boolean"}
# With what dapu would do instead.
_IGNORED_KEYS = {
    "strategy": "merge the rows",
    "within": "merge the rows",
    "deleted": "merge such a record as data",
    "newest": "let the last record win",
}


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
    with suppress(PathError):  # bad-jmespath reports it
        if isinstance(path, str) and "(" in path and "items" in json_path(path).functions:
            yield unsupported(where, "the function items()", instead, "do without it")
