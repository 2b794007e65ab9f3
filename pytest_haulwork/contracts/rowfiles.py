"""Expected rows from a .json, .yaml or .csv file."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from pytest_haulwork.contracts.cells import Cell
from pytest_haulwork.core.findings import Fault, Position, counted
from pytest_haulwork.core.textfiles import MAX_DATA_BYTES, read_json, read_text
from pytest_haulwork.definitions.yamlfile import load_yaml


def read_rows(path: Path, named_at: Position) -> list[dict[str, Any]]:
    suffix = path.suffix.lower()
    if suffix == ".csv":
        return _csv_rows(path, read_text(path, named_at, MAX_DATA_BYTES))
    rows = read_json(path, named_at) if suffix == ".json" else load_yaml(path, named_at=named_at).value
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise Fault(Position(str(path)), "the file is not a list of rows", "write a list of mappings, or [] for none")
    return rows


def _csv_rows(path: Path, text: str) -> list[dict[str, Any]]:
    """Column names hold no separator, so the header tells which one a spreadsheet used."""
    text = re.sub(r"\Asep=.", "", text)  # Excel's hint
    header = next((line for line in text.splitlines()[:100] if line.strip()), "")
    separator = max(",;\t|", key=header.count)
    is_spaced = f"{separator} " in header
    reader = csv.reader(
        io.StringIO(text.rstrip("\r\n"), newline=""), delimiter=separator, skipinitialspace=is_spaced, strict=True
    )
    limit = csv.field_size_limit(MAX_DATA_BYTES)
    try:
        names = [name.strip() for name in next((cells for cells in reader if any(cells)), [])]
        where = Position(str(path), reader.line_num or 1)
        while names and not names[-1]:
            names.pop()
        if not names or "" in names or len(set(names)) < len(names):
            raise Fault(where, "the first row does not name each column once", "start the file with the columns' names")
        rows = []
        for cells in (cells or [""] for cells in reader):
            if len(names) > 1 and not "".join(cells).strip():  # spreadsheets leave such rows
                continue
            if len(cells) < len(names) or any(cells[len(names) :]):
                message = f"the row has {counted(len(cells), 'cell')}, but line {where.line} names {len(names)}"
                remedy = f"start with the columns' names, and put quotes around a value that holds {separator!r}"
                raise Fault(Position(str(path), reader.line_num), message, remedy)
            rows.append({name: Cell(cell) if cell else None for name, cell in zip(names, cells, strict=False)})
        return rows
    except csv.Error as error:
        raise Fault(Position(str(path), reader.line_num), f"invalid CSV: {error}", "check the quotes") from None
    finally:
        csv.field_size_limit(limit)
