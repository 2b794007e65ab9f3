"""Names of tables and columns that an action puts in SQL as the user wrote them."""

from msgspec import Struct

from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.coltypes import sql_name
from pytest_haulwork.definitions.yamlfile import Map


class WrittenName(Struct, frozen=True):
    text: str
    where: Position

    @property
    def name(self) -> str:
        """A column's name as the catalog has it."""
        return sql_name(self.text)


def written_names(source: Map, key: str) -> tuple[WrittenName, ...]:
    return tuple(WrittenName(text.strip(), where) for text, where in source.entries(key))
