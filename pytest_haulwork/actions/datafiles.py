"""Response files, read a part at a time so that memory follows the part and not the file."""

import os
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, BinaryIO

import msgspec

from pytest_haulwork.core import jsontext
from pytest_haulwork.core.textfiles import MEGABYTE, read_bytes

PART_SIZE = 1000  # so that a batch fits in a socket's buffer, and sending it does not wait for the server

# Ordinary JSON with a page on each line. This odd first line is what says so.
_PAGED = b"[ \t \n"
_EXACT_IN_A_FLOAT = 15
_split = msgspec.json.Decoder(list[msgspec.Raw])


def write_pages(file: BinaryIO, pages: Iterable[list[Any]]) -> None:
    file.write(_PAGED)
    for number, records in enumerate(filter(None, pages)):
        file.write(b"%b%b\n" % (b"," if number else b"", jsontext.dumps(records)[1:-1]))
    file.write(b"]\n")


class DataReader:
    def __init__(self) -> None:
        self.met_long_fraction = self.met_bom = False
        self._decoder = msgspec.json.Decoder(float_hook=self._fraction)

    def parts(self, path: str) -> Iterator[Any]:
        """A list's items in several lists, or any other value whole. Raises NotJson."""
        is_large = os.path.getsize(path) > MEGABYTE
        if is_large:
            with open(path, "rb") as file:
                if file.read(len(_PAGED)) == _PAGED:
                    yield from self._pages(file)
                    return
        data = read_bytes(path)
        self.met_bom |= data.startswith(jsontext.BOM)
        data = data.removeprefix(jsontext.BOM)
        if is_large and data[:100].lstrip().startswith(b"["):
            yield from self._in_parts(data)
        else:
            yield jsontext.loads(data, self._decoder)

    def _in_parts(self, data: bytes) -> Iterator[Any]:
        items = jsontext.loads(data, _split)
        for start in range(0, len(items), PART_SIZE):
            yield jsontext.loads(b"[%b]" % b",".join(items[start : start + PART_SIZE]), self._decoder)

    def _pages(self, file: BinaryIO) -> Iterator[Any]:
        for line in file:
            if line.rstrip() == b"]":
                return
            page = b"[%b]" % line.removeprefix(b",")
            yield from self._in_parts(page) if len(page) > MEGABYTE else [jsontext.loads(page, self._decoder)]
        raise jsontext.NotJson("it is cut off")

    def _fraction(self, text: str) -> Decimal:
        if len(text) > _EXACT_IN_A_FLOAT:
            self.met_long_fraction = True
        return Decimal(text)
