"""Expected rows from a .json, .yaml or .csv file."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from pytest_haulwork.contracts.cells import Cell
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position, counted
from pytest_haulwork.core.textfiles import MAX_DATA_BYTES, read_bytes, read_json, read_text
from pytest_haulwork.definitions.yamlfile import load_yaml

Written = dict[str, Any]

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_SEPARATORS = ",;\t|"
_split = msgspec.json.Decoder(list[msgspec.Raw])


class _PackedRows(Sequence[Written]):
    """Rows that are kept as text until they are asked for, in a fifth of the memory."""

    def __init__(self, packed: list[Any], unpack: Callable[[Any], Written]) -> None:
        self._packed = packed
        self._unpack = unpack

    def __len__(self) -> int:
        return len(self._packed)

    def __iter__(self) -> Iterator[Written]:
        return map(self._unpack, self._packed)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _PackedRows(self._packed[index], self._unpack)
        return self._unpack(self._packed[index])


def read_rows(path: Path, named_at: Position) -> Sequence[Written]:
    """Raises Fault unless the whole file is a list of rows."""
    suffix = path.suffix.lower()
    if suffix == ".csv":
        return _csv_rows(path, read_text(path, named_at, MAX_DATA_BYTES)) or []
    if suffix != ".json":
        rows = load_yaml(path, named_at=named_at).value
    elif packed := _json_rows(read_bytes(path, named_at)):
        return packed
    else:
        rows = read_json(path, named_at)  # which says what is wrong, and where
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise Fault(Position(str(path)), "the file is not a list of rows", "write a list of mappings, or [] for none")
    return rows


def _json_rows(data: bytes) -> _PackedRows | None:
    """None unless it is a list of objects."""
    with suppress(jsontext.NotJson):
        packed = jsontext.loads(data.removeprefix(jsontext.BOM), _split)
        if all(isinstance(jsontext.loads(row), dict) for row in packed):
            return _PackedRows(packed, jsontext.loads)
    return None


def _csv_rows(path: Path, text: str) -> _PackedRows:
    text = re.sub(r"\Asep=.", "", text).rstrip("\r\n")  # the start is Excel's hint
    # Column names hold no separator, so the header tells which one a spreadsheet used.
    header = next((line for line in islice(_lines(text), 100) if line.strip()), "")
    separator = max(_SEPARATORS, key=header.count)
    is_spaced = f"{separator} " in header
    reader = csv.reader(_lines(text), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    limit = csv.field_size_limit(MAX_DATA_BYTES)
    try:
        first = next((cells for cells in reader if any(cells)), [])
        header_at = Position(str(path), reader.line_num or 1)
        names = _column_names(first, header_at)
        packed = []
        for cells in reader:
            cells = cells or [""]
            if len(names) > 1 and not "".join(cells).strip():  # spreadsheets leave such rows
                continue
            if len(cells) < len(names) or any(cells[len(names) :]):
                message = f"the row has {counted(len(cells), 'cell')}, but line {header_at.line} names {len(names)}"
                remedy = f"start with the columns' names, and put quotes around a value that holds {separator!r}"
                raise Fault(Position(str(path), reader.line_num), message, remedy)
            packed.append("\0".join(cells))  # a text file holds no NUL
    except csv.Error as error:
        raise Fault(Position(str(path), reader.line_num), f"invalid CSV: {error}", "check the quotes") from None
    finally:
        csv.field_size_limit(limit)
    return _PackedRows(packed, partial(_csv_row, names))


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in _LINE.finditer(text))


def _column_names(cells: list[str], where: Position) -> list[str]:
    names = [name.strip() for name in cells]
    while names and not names[-1]:
        names.pop()
    if not names or "" in names or len(set(names)) < len(names):
        raise Fault(where, "the first row does not name each column once", "start the file with the columns' names")
    return names


def _csv_row(names: list[str], packed: str) -> Written:
    cells = zip(names, packed.split("\0"), strict=False)
    return {name: Cell(cell) if cell else None for name, cell in cells}
