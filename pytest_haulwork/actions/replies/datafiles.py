"""Writing and reading reply files a part at a time, so that memory follows the part and not the file."""

import os
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any, BinaryIO

import msgspec

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import Fault, Position, short_path
from pytest_haulwork.core.textfiles import MAX_DATA_BYTES, MEGABYTE

PART_SIZE = 1000  # so that a batch fits in a socket's buffer, and sending it does not wait for the server

# A file with this odd first line has a page on each further line. It is still ordinary JSON.
_PAGED = b"[ \t \n"
_FIRST_READ = 2**16
_EXACT_IN_A_FLOAT = 15  # digits


def write_pages(file: BinaryIO, pages: Iterable[list[Any]]) -> None:
    """Write the records of all pages as one JSON list."""
    write_parts(file, (jsontext.dumps(records)[1:-1] for records in pages if records))


def write_parts(file: BinaryIO, parts: Iterable[bytes]) -> None:
    """Write parts that are JSON already as one list. Each part is one line of records, with commas between them."""
    file.write(_PAGED)
    separator = b""
    for part in parts:
        file.write(b"%b%b\n" % (separator, part))
        separator = b","
    file.write(b"]\n")


class DataReader:
    """Decodes reply files, and notes what dapu would read differently: long fractions and a byte order mark."""

    def __init__(self, start_page: Callable[[], None] = lambda: None) -> None:
        """`start_page` is called before each reply or page. A large one comes in several parts."""
        self._start_page = start_page
        self.has_long_fraction = False
        self.has_bom = False
        # Between parts, a load may put in a decoder that skips the fields which no column reads.
        self.decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(float_hook=self.fraction)

    def parts(self, file: BinaryIO) -> Iterator[Any]:
        """Yield a file's list as several shorter lists, or any other value whole. Raises NotJson."""
        data = file.read(_FIRST_READ)
        if data.startswith(_PAGED):
            file.seek(len(_PAGED))
            for line in file:
                if line.rstrip() == b"]":
                    return
                yield from self._decode_page(b"[%b]" % line.removeprefix(b","))
            raise jsontext.NotJson("it is cut off")
        if len(data) == _FIRST_READ:
            if file.seek(0, os.SEEK_END) > MAX_DATA_BYTES:
                message = f"{short_path(file.name)} is larger than the limit of {MAX_DATA_BYTES // MEGABYTE} MB"
                raise Fault(Position(file.name), message, "split it")
            file.seek(0)
            data = file.read()
        self.has_bom |= data.startswith(jsontext.BOM)
        yield from self._decode_page(data.removeprefix(jsontext.BOM))

    def _decode_page(self, data: bytes) -> Iterator[Any]:
        self._start_page()
        if len(data) > MEGABYTE and data[:100].lstrip().startswith(b"["):
            items = jsontext.split_list(data)
            for start in range(0, len(items), PART_SIZE):
                yield jsontext.loads(b"[%b]" % b",".join(items[start : start + PART_SIZE]), self.decoder.decode)
        else:
            yield jsontext.loads(data, self.decoder.decode)

    def fraction(self, text: str) -> Decimal:
        """Return a fraction with all its digits, and note if a float might lose some of them."""
        if len(text) > _EXACT_IN_A_FLOAT:
            self.has_long_fraction = True
        return Decimal(text)
