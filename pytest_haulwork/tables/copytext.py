"""Converted values in COPY's text format, a column at a time."""

from collections.abc import Sequence
from typing import Any

from pytest_haulwork.columns.types import ColumnType
from pytest_haulwork.core import jsontext

NULL = "\\N"

_ESCAPES = (("\\", "\\\\"), ("\t", "\\t"), ("\n", "\\n"), ("\r", "\\r"))


def copy_fields(values: list[Any], source: ColumnType) -> list[str]:
    spell = _array if source.is_array else jsontext.as_text
    return _escaped([None if value is None else spell(value) for value in values])


def copy_data(columns: Sequence[Sequence[str]]) -> bytes:
    return ("\n".join(map("\t".join, zip(*columns, strict=True))) + "\n").encode()


def _array(items: list[Any]) -> str:
    texts = (None if item is None else jsontext.as_text(item) for item in items)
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
