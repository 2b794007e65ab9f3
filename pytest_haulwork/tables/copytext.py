"""Converted values in COPY's text format, a column at a time."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from pytest_haulwork.core import jsontext
from pytest_haulwork.definitions.coltypes import ColumnType
from pytest_haulwork.tables.table import TableColumn

NULL = "\\N"

_TRUTH = {True: "true", False: "false", None: NULL}
_ESCAPES = (("\\", "\\\\"), ("\t", "\\t"), ("\n", "\\n"), ("\r", "\\r"))


def copy_fields(values: list[Any], source: ColumnType, target: TableColumn) -> list[str]:
    if source.is_array:
        return _escaped([None if items is None else _array(items, target) for items in values])
    if source.conversion == "bool":
        return list(map(_TRUTH.__getitem__, values))
    if source.conversion == "int" or (source.conversion == "decimal" and target.kind == "decimal"):
        return [NULL if value is None else str(value) for value in values]
    if source.conversion == "decimal":
        return [NULL if value is None else _scalar(value, target) for value in values]
    if source.sql == "jsonb" and target.base != "jsonb":
        values = [text and jsontext.spaced(jsontext.loads(text)) for text in values]
    return _escaped(values)


def copy_data(columns: Sequence[Sequence[str]]) -> bytes:
    return ("\n".join(map("\t".join, zip(*columns, strict=True))) + "\n").encode()


def _scalar(value: Any, target: TableColumn) -> str:
    if isinstance(value, Decimal) and target.kind == "int" and value == value.to_integral_value():
        value = value.to_integral_value()  # 3.0 fits an integer; 3.5 is left for PostgreSQL to refuse
    return jsontext.as_text(value)


def _array(items: list[Any], target: TableColumn) -> str:
    texts = (item if item is None or type(item) is str else _scalar(item, target) for item in items)
    elements = [
        "NULL" if text is None else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"' for text in texts
    ]
    return "{" + ",".join(elements) + "}"


def _escaped(texts: list[Any]) -> list[str]:
    has_null = None in texts
    joined = "\0".join([text or "" for text in texts] if has_null else texts)  # no value holds a NUL
    fields = texts
    if any(special in joined for special, _ in _ESCAPES):
        for special, escape in _ESCAPES:
            joined = joined.replace(special, escape)
        fields = joined.split("\0")
    return [NULL if text is None else field for text, field in zip(texts, fields, strict=True)] if has_null else fields
