"""Reading a reply as JSON, NDJSON or CSV. Whatever its format, it gives a JSON value."""

import csv
import io
import re
import threading
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import islice, starmap
from operator import itemgetter
from typing import Any

import msgspec

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import counted

_NOT_OUTLINED = 2**13
_OUTLINE_DEPTH = 6
_OUTLINED_ITEMS = 20
_OUTLINED_FIELDS = 1000
_NDJSON_PART = 2**18
_UTF16_BOMS = (b"\xff\xfe", b"\xfe\xff")
_NOT_READ = "ask the API for JSON, NDJSON or CSV, as with the header `Accept: application/json`"
# What no format reads, by how it starts. A CSV header such as `<DATE>,<OPEN>` is no XML.
_OTHER_FORMATS = {
    rb"(?i)\s*<(?:!doctype html|html|head|body)\b": "it is an HTML page",
    rb"\s*<(?:[?!]|[\w:.-]+(?:\s[^>]*)?/?>(?! *[,;\t|]))": "it is XML, which cannot be read",
    rb"PK\x03\x04": "it is a ZIP archive or a workbook, which cannot be read",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|(?s:.{257})ustar[\0 ]": (
        "it is an archive, which cannot be read"
    ),
}

_SEPARATORS = "\t;,|"  # in a tie, the one wins that is least likely to stand in a name
_EXCEL_HINT = re.compile(rb"\Asep=.(?=[\r\n])")
_QUOTED = re.compile(r'(?<![^\r\n\t;,| ])(?:"[^"]*")+')
_LONGEST_HEADER = 100_000
_ROWS_A_PART = 1000
_field_limit_lock = threading.Lock()


class Undecodable(jsontext.NotJson):
    """A reply cannot be read in its format. `remedy` is empty where no special one is known."""

    def __init__(self, reason: str, remedy: str = "", line: int = 1) -> None:
        super().__init__(reason)
        self.remedy = remedy
        self.line = line


class ListStart(list[Any]):
    """The first items of a large list, in an outline."""

    whole_length = 0


class Content:
    """A reply's body, as one JSON value. Subclasses read the other formats.

    It is read when it is first asked for, and each member may then raise Undecodable.
    """

    format = "json"  # as `api_source` names it
    title = "JSON"
    media_type = "application/json"

    def __init__(self, body: bytes, charset: str | None = None) -> None:
        self._body = body
        self._charset = charset

    @cached_property
    def utf8(self) -> bytes:
        """The body without a BOM. A declared charset counts only for bytes that are not UTF-8."""
        body = self._body.removeprefix(jsontext.BOM)
        if body.isascii():
            return body
        for charset in ("utf-8", self._charset or "utf-8"):
            try:
                text = body.decode(charset)
            except (ValueError, LookupError):
                continue
            return body if charset == "utf-8" else text.removeprefix("\ufeff").encode(errors="replace")
        self._refuse_other_formats()
        raise Undecodable("it is not UTF-8, and Content-Type names no charset that fits")

    @cached_property
    def value(self) -> Any:
        """The whole body as a JSON value. For NDJSON and CSV, that is the list of the records."""
        return self._parse(jsontext.loads)

    @property
    def outline(self) -> Any:
        """The value, in which a large list may have only its first items. It takes little memory."""
        return self.value if len(self._body) < _NOT_OUTLINED else self._parse(_outline)

    def encode(self, value: Any) -> bytes:
        """Return a body in this format that holds another value."""
        return jsontext.dumps(value)

    def _parse(self, parse: Callable[[bytes], Any]) -> Any:
        data = self.utf8
        try:
            return parse(data)
        except jsontext.NotJson as error:
            self._refuse_other_formats()
            remedy = ""
            if re.match(rb"\s*\{.*\}\s*\n\s*\{", data[:100_000]):
                remedy = "it has a record on each line, so add `format: ndjson` to `api_source`"
            elif re.match(rb"[^{\[\n]*[,;\t|].*\n.", data[:100_000]):
                remedy = "if it is CSV, add `format: csv` to `api_source`"
            raise Undecodable(str(error), remedy, error.line) from None

    def _refuse_other_formats(self) -> None:
        start = self._body[:1000].removeprefix(jsontext.BOM)
        for pattern, reason in _OTHER_FORMATS.items():
            if re.match(pattern, start):
                raise Undecodable(reason, "" if "HTML" in reason else _NOT_READ)


class Records(Content):
    """A format that holds nothing but a list of records."""

    def json_parts(self) -> Iterator[bytes]:
        """Yield the records, some at a time: as JSON on one line, with commas between them and no brackets."""
        raise NotImplementedError

    @cached_property
    def value(self) -> list[Any]:
        records: list[Any] = []
        for part in self.json_parts():
            records += jsontext.loads(b"[%b]" % part)
        return records

    @property
    def outline(self) -> list[Any]:
        first: list[Any] = jsontext.loads(b"[%b]" % next(self.json_parts(), b""))
        return first


class Ndjson(Records):
    """A body with one JSON record on each line."""

    format = "ndjson"
    title = "NDJSON"
    media_type = "application/x-ndjson"

    def json_parts(self) -> Iterator[bytes]:
        data = self.utf8
        start = 0
        while start < len(data):
            end = data.find(b"\n", start + _NDJSON_PART) + 1 or len(data)
            try:
                records = jsontext.split_lines(data[start:end])
            except jsontext.NotJson as error:
                self._refuse_other_formats()
                raise Undecodable(str(error), "", data.count(b"\n", 0, start) + error.line) from None
            if records:
                yield b",".join(records).replace(b"\n", b" ")
            start = end

    def encode(self, value: Any) -> bytes:
        return jsontext.dump_lines(value if isinstance(value, list) else [value])


class Csv(Records):
    """A body with a line of column names, and a record on each later line."""

    format = "csv"
    title = "CSV"
    media_type = "text/csv"

    def __init__(self, body: bytes, charset: str | None = None) -> None:
        super().__init__(body, "utf-16" if body.startswith(_UTF16_BOMS) else charset)

    @property
    def names(self) -> list[str]:
        """The columns in its header."""
        return self._text.names if self._text else []

    def json_parts(self) -> Iterator[bytes]:
        if self._text is None:
            return
        as_json = _record_encoder(tuple(self._text.names))
        for rows in filter(None, self._text.parts()):
            # A quote inside a text follows a backslash, so this meets only empty cells.
            yield as_json(rows)[1:-1].replace(b':""', b":null")

    def encode(self, value: Any) -> bytes:
        listed = value if isinstance(value, list) else [value]
        records = [record for record in listed if isinstance(record, dict)]
        names = list(dict.fromkeys(name for record in records for name in record)) or self.names
        text = io.StringIO()
        # A name in quotes cannot be taken for a hint at another separator.
        csv.writer(text, quoting=csv.QUOTE_ALL).writerow(names)
        writer = csv.writer(text)
        for record in records:
            writer.writerow(["" if cell is None else jsontext.as_text(cell) for cell in map(record.get, names)])
        return text.getvalue().encode()

    @cached_property
    def _text(self) -> "CsvText | None":
        """The parsed text. It is None for a blank body, which is how some servers say that there are no rows."""
        self._refuse_other_formats()
        if not self.utf8 or self.utf8.isspace():
            return None
        if b"\0" in self.utf8:
            raise Undecodable("it is binary, or UTF-16 without a BOM")
        if _is_json(self.utf8) or self.utf8.startswith(b'{"'):
            remedy = "unless the API sent an error, correct `format`; in a fake, give CSV under `text` or `file`"
            raise Undecodable("it is JSON", remedy)
        return CsvText(self.utf8)


FORMATS: dict[str, type[Content]] = {kind.format: kind for kind in (Content, Ndjson, Csv)}


def decode(body: bytes, content_type: str | None = None, declared: str | None = None) -> Content:
    """Return a reply's content, in the format that its task has `declared`, or else in that of Content-Type."""
    kind, charset = _described_by(content_type or "")
    if declared:
        kind = FORMATS[declared]
    elif kind is not Content and _is_json(body) and (kind is Csv or body[:100].lstrip().startswith(b"[")):
        kind = Content  # it is mislabelled; but a lone object is NDJSON too
    return kind(body, charset)


def format_of(content_type: str) -> str:
    """Return the format that a media type names. Any that is not known is taken for JSON."""
    return _described_by(content_type)[0].format


@lru_cache(maxsize=64)
def _described_by(content_type: str) -> tuple[type[Content], str | None]:
    media_type, _, parameters = content_type.lower().partition(";")
    found = re.search(r"charset=\"?([\w-]+)", parameters)
    charset = found[1] if found else None
    subtype = media_type.strip().rpartition("/")[2].removeprefix("x-")
    if subtype.endswith(("csv", "comma-separated-values", "tab-separated-values")):
        return Csv, charset
    if subtype.endswith(("ndjson", "jsonl", "jsonlines", "json-lines")):
        return Ndjson, charset
    return Content, charset


def _is_json(body: bytes) -> bool:
    """Whether it is one list or object."""
    if not body[:100].lstrip().startswith((b"{", b"[")):
        return False
    try:
        jsontext.check(body)
    except jsontext.NotJson:
        return False
    return True


@lru_cache(maxsize=64)
def _record_encoder(names: tuple[str, ...]) -> Any:
    """Return a function that turns rows of cells into a JSON list of records."""
    if b"\\" in jsontext.dumps(names):  # a struct's field cannot have such a name
        return lambda rows: jsontext.dumps([dict(zip(names, cells, strict=True)) for cells in rows])
    # Structs are made and encoded in a third of the time of dicts.
    fields = {f"field_{index}": name for index, name in enumerate(names)}
    record = msgspec.defstruct("Record", list(fields), rename=fields, gc=False)
    return lambda rows: jsontext.dumps(list(starmap(record, rows)))


def _outline(data: Any, depth: int = _OUTLINE_DEPTH) -> Any:
    """Return a JSON value with its large lists cut short. Raises NotJson also for a fault in what it leaves out."""
    start = bytes(memoryview(data)[:100]).lstrip()[:1]
    if len(data) < _NOT_OUTLINED or start not in (b"[", b"{"):
        return jsontext.loads(data)
    if start == b"[":
        items = jsontext.split_list(data)
        first = ListStart(_outline(item, depth - 1) for item in items[: _OUTLINED_ITEMS if depth else 0])
        first.whole_length = len(items)
        return first
    if depth == 0:  # each level is another pass over the text
        return {}
    fields = islice(jsontext.split_object(data).items(), _OUTLINED_FIELDS)
    return {name: _outline(value, depth - 1) for name, value in fields}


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
