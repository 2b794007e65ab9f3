"""CSV as servers and spreadsheets write it, for replies and for files of expected rows."""

import csv
import io
import re
import threading
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from typing import Any

from pytest_haulwork.core.findings import counted
from pytest_haulwork.http.decoding.errors import Undecodable

_SEPARATORS = "\t;,|"  # in a tie, the one wins that is least likely to stand in a name
_EXCEL_HINT = re.compile(rb"\Asep=.(?=[\r\n])")
_QUOTED = re.compile(r'(?<![^\r\n\t;,| ])(?:"[^"]*")+')
_LONGEST_HEADER = 100_000
_ROWS_A_PART = 1000
_field_limit_lock = threading.Lock()


class CsvText:
    """The column names and rows of UTF-8 text without a BOM. Raises Undecodable, also while the rows are read."""

    def __init__(self, data: bytes) -> None:
        self._data = _EXCEL_HINT.sub(b"", data)
        start = _QUOTED.sub("name", self._data[:_LONGEST_HEADER].decode(errors="replace"))
        header = next((line for line in start.splitlines() if line.strip()), "")
        commonest = max(_SEPARATORS, key=header.count)  # column names seldom hold one
        self.separator = commonest if commonest in header else ","
        self._is_spaced = f"{self.separator} " in header
        self._rows_before = 0  # the header, and the empty rows above it
        reader = self._reader()
        cells: list[str] = []
        while not "".join(cells).strip() and (rows := self._take(reader, 1)):
            cells = rows[0]
            self._rows_before += 1
        self._header_line = reader.line_num or 1
        self.names = [name.strip() for name in cells]
        while self.names and not self.names[-1]:
            self.names.pop()
        if not self.names or "" in self.names or len(set(self.names)) < len(self.names):
            reason = "the first row does not name each column once"
            raise Undecodable(reason, "start with the columns' names", self._header_line)

    def parts(self) -> Iterator[list[list[str]]]:
        """Yield the rows, some at a time. Each has one cell for each name."""
        reader = self._reader()
        done = len(self._take(reader, self._rows_before))
        blank_lines = 0
        while rows := self._take(reader, _ROWS_A_PART):
            if len(self.names) == 1:
                # An empty line is a row with an empty cell, but not after the last row.
                rows = [[]] * blank_lines + rows
                filled = len(rows)
                while filled and not rows[filled - 1]:
                    filled -= 1
                blank_lines = len(rows) - filled
                del rows[filled:]
            are_regular = set(map(len, rows)) == {len(self.names)} and all(map(str.strip, map(itemgetter(0), rows)))
            yield rows if are_regular else list(self._cut_to_width(rows, done))
            done += len(rows)

    def line_of(self, index: int) -> int:
        """Return the line on which a row of `parts` starts. The first row has index 0."""
        reader = self._reader()
        self._take(reader, self._rows_before)
        while True:
            line = int(reader.line_num) + 1
            (cells,) = self._take(reader, 1)
            if len(self.names) == 1 or "".join(cells).strip():
                if index == 0:
                    return line
                index -= 1

    def _cut_to_width(self, rows: list[list[str]], rows_before: int) -> Iterator[list[str]]:
        width = len(self.names)
        for number, cells in enumerate(rows, rows_before + 1):
            cells = cells or [""]
            if width > 1 and not "".join(cells).strip():  # spreadsheets leave such rows
                continue
            if len(cells) < width or any(cells[width:]):
                reason = f"the row has {counted(len(cells), 'cell')}, but line {self._header_line} names {width}"
                remedy = f"start with the columns' names, and put quotes around a value that holds {self.separator!r}"
                reader = self._reader()  # another, which stops at this row's line
                for _ in range(number):
                    self._take(reader, 1)
                raise Undecodable(reason, remedy, reader.line_num)
            yield cells[:width]

    def _reader(self) -> Any:
        lines = io.TextIOWrapper(io.BytesIO(self._data), encoding="utf-8", newline="")
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=self._is_spaced, strict=True)

    def _take(self, reader: Any, rows: int) -> list[list[str]]:
        # The limit on a cell's size is one for the whole process.
        with _field_limit_lock:
            limit = csv.field_size_limit(len(self._data) + 1)
            try:
                return list(islice(reader, rows))
            except csv.Error as error:
                raise Undecodable(f"invalid CSV: {error}", "check the quotes", reader.line_num) from None
            finally:
                csv.field_size_limit(limit)
