"""Expected rows in a .json, .yaml or .csv file: reading them, and bringing them up to date by the fewest changes."""

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from pytest_haulwork.contracts.rows.cells import UNLISTED, Cell, as_json_value
from pytest_haulwork.contracts.rows.diff import RowDiff
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position
from pytest_haulwork.core.textfiles import MAX_DATA_BYTES, read_bytes, read_json, read_text
from pytest_haulwork.definitions.yamledit import ListEdit
from pytest_haulwork.definitions.yamlfile import Seq, load_yaml
from pytest_haulwork.http.decoding import CsvText, Undecodable

Written = dict[str, Any]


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
    """Return the rows of a file. Raises Fault unless the whole file is a list of rows."""
    suffix = path.suffix.lower()
    if suffix == ".csv":
        return _csv_rows(path, read_text(path, named_at, MAX_DATA_BYTES)) or []
    if suffix == ".json":
        with suppress(jsontext.NotJson):
            packed = jsontext.split_list(read_bytes(path, named_at).removeprefix(jsontext.BOM))
            if packed and all(isinstance(jsontext.loads(row), dict) for row in packed):
                return _PackedRows(packed, jsontext.loads)
        rows = read_json(path, named_at)  # which says what is wrong, and where
    else:
        rows = load_yaml(path, named_at=named_at).value
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise Fault(Position(str(path)), "the file is not a list of rows", "write a list of mappings, or [] for none")
    return rows


def position_of_row(written: Sequence[Written] | Path, index: int) -> Position:
    """Return where a row stands, in a YAML list or in a file that `read_rows` has accepted."""
    if not isinstance(written, Path):
        assert isinstance(written, Seq)
        return written.at(index)
    if written.suffix.lower() == ".csv":
        return Position(str(written), CsvText(read_text(written, None, MAX_DATA_BYTES).encode()).line_of(index))
    if written.suffix.lower() != ".json":
        return position_of_row(load_yaml(written).value, index)
    data = read_bytes(written).removeprefix(jsontext.BOM)
    start = end = 0
    for row in jsontext.split_list(data)[: index + 1]:
        start = data.index(row, end)
        end = start + len(row)
    return Position(str(written), data.count(b"\n", 0, start) + 1)


def _csv_rows(path: Path, text: str) -> _PackedRows:
    try:
        table = CsvText(text.encode())
        packed = ["\0".join(cells) for rows in table.parts() for cells in rows]  # a text file holds no NUL
    except Undecodable as error:
        raise Fault(Position(str(path), error.line), str(error), error.remedy) from None
    names = table.names

    def unpack(row: str) -> Written:
        return {name: Cell(cell) if cell else None for name, cell in zip(names, row.split("\0"), strict=False)}

    return _PackedRows(packed, unpack)


def edit_for(expected: Sequence[Written], diff: RowDiff, new_columns: list[str]) -> ListEdit:
    """Return the changes that make the expected rows equal the table.

    A new row gets the columns that the others list, or `new_columns` if they list none.
    """
    listed = list(dict.fromkeys(name for row in expected for name in row))
    names = listed or diff.names  # in the order of the diff's columns
    indexes: dict[str, deque[int]] = {}
    for index, row in enumerate(expected):
        indexes.setdefault(repr([row.get(name, UNLISTED) for name in names]), deque()).append(index)
    edit = ListEdit()
    for (old, new), columns in zip(diff.changed_rows, diff.differing, strict=True):
        if same := indexes[repr(list(old))]:
            edit.changed[same.popleft()] = {names[column]: as_json_value(new[column]) for column in columns}
    for old in diff.removed_rows:
        if same := indexes[repr(list(old))]:
            edit.removed.add(same.pop())
    for new in diff.added_rows:
        cells = dict(zip(names, new, strict=True))
        edit.added.append({name: as_json_value(cells[name]) for name in listed or new_columns if name in cells})
    return edit


def as_json_file(old_text: str, rows: list[Written]) -> str:
    """Return rows as JSON: a value to a line if the old text was so, and else a row to a line."""
    if re.search(r"(?m)^\s*\{\s*$", old_text) or not rows:
        return msgspec.json.format(jsontext.dumps(rows), indent=2).decode() + "\n"
    return "[\n" + ",\n".join(f"  {jsontext.one_line(row)}" for row in rows) + "\n]\n"


def csv_columns(text: str) -> list[str]:
    return CsvText(text.removeprefix("\ufeff").encode()).names


def as_csv_file(old_text: str, rows: list[Written]) -> str:
    """Return rows as CSV, with the old text's columns, separator and line ends."""
    old = CsvText(old_text.removeprefix("\ufeff").encode())
    output = io.StringIO()
    writer = csv.writer(output, delimiter=old.separator, lineterminator="\r\n" if "\r\n" in old_text else "\n")
    writer.writerow(old.names)
    writer.writerows([as_cell(row.get(name)) for name in old.names] for row in rows)
    return "\ufeff" * old_text.startswith("\ufeff") + output.getvalue()


def as_cell(value: Any) -> Cell | None:
    """Return a value as a CSV file gives it back."""
    return None if value is None or value == "" else Cell(jsontext.as_text(as_json_value(value)))
