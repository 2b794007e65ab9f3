"""What an export reads in a test."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from pytest_haulwork.core.findings import Position

if TYPE_CHECKING:
    from pytest_haulwork.database.sql.scripts import Script
    from pytest_haulwork.definitions.actions import Export


class ExportedRows(Struct, frozen=True):
    """The rows that an export's query returns, as a list for each column.

    A value is text, a number, a boolean, a list, a mapping or None.
    """

    columns: list[list[Any]]
    label: str  # what a finding calls them
    where: Position
    names: Sequence[str] = ()  # of the query's columns; none where the rows are written in a scenario
    types: Sequence[int] = ()  # PostgreSQL's OIDs, likewise

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.columns[0]) if self.columns else 0

    @property
    def is_from_query(self) -> bool:
        """Whether PostgreSQL has run the query, as opposed to the rows being written in a scenario."""
        return bool(self.types)


class ExportSource(Protocol):
    """A scenario's stand-in for the database that an export reads."""

    @property
    def exists(self) -> bool:
        """Whether the scenario has anything to read from."""

    def read(self, export: "Export", query: "Script") -> ExportedRows:
        """Return the rows of the export's query. Raises Fault."""
