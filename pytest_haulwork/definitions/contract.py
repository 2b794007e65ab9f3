"""The model of a test file's `contract`."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from pytest_haulwork.core.findings import Position
from pytest_haulwork.definitions.actions.base import SqlFile, sql_files
from pytest_haulwork.definitions.coltypes import sql_name
from pytest_haulwork.definitions.yamlfile import Map, Seq


class ColumnName(Struct, frozen=True):
    """A column, as the user wrote its name."""

    name: str
    where: Position


class RowLimit(Struct, frozen=True):
    """`min_rows` or `max_rows`."""

    rows: int
    where: Position


class UniqueKey(Struct, frozen=True):
    """An item of `unique`."""

    columns: tuple[str, ...]
    where: Position


class AcceptedValues(Struct, frozen=True):
    """An entry of `accepted_values`."""

    column: str
    values: list[Any]
    where: Position


class Freshness(Struct, frozen=True):
    """`fresh`: the newest value of `column` is at most `within` old."""

    column: str
    within: str  # a PostgreSQL interval
    where: Position


class OdcsFile(Struct, frozen=True):
    """`odcs`: a contract in the Open Data Contract Standard."""

    path: Path
    named_at: Position


class GivenSchema(Struct, frozen=True):
    """One schema of `response_schema`."""

    value: Any  # a file's name, or the schema itself
    where: Position


class ResponseSchemas(Struct, frozen=True):
    """`response_schema`: one schema for every restapi action, or a list with one for each."""

    schemas: tuple[GivenSchema | None, ...]
    is_list: bool
    where: Position

    def of_fetch(self, index: int) -> GivenSchema | None:
        """The schema of the task's restapi action with this index, counted from 0."""
        if not self.is_list:
            return self.schemas[0]
        return self.schemas[index] if index < len(self.schemas) else None


class Contract(Struct, frozen=True, kw_only=True):
    """What holds in every scenario, live and in production."""

    response_schema: ResponseSchemas | None = None
    optional: tuple[ColumnName, ...] = ()
    min_rows: RowLimit | None = None
    max_rows: RowLimit | None = None
    not_null: tuple[ColumnName, ...] = ()
    unique: tuple[UniqueKey, ...] = ()
    accepted_values: tuple[AcceptedValues, ...] = ()
    sql: tuple[SqlFile, ...] = ()
    odcs: OdcsFile | None = None
    fresh: Freshness | None = None
    source: Any = None

    def get(self, key: str) -> Any:
        return self.source.get(key) if self.source else None

    def at(self, key: str) -> Any:
        return self.source.at(key) if self.source else None

    @property
    def has_table_checks(self) -> bool:
        """Whether a scenario's table is held to anything. `fresh` holds only in production."""
        return any(
            (self.min_rows, self.max_rows, self.not_null, self.unique, self.accepted_values, self.sql, self.odcs)
        )

    @property
    def may_be_empty(self) -> bool:
        """Whether `min_rows: 0` is stated."""
        return self.min_rows is not None and self.min_rows.rows == 0

    @property
    def optional_columns(self) -> set[str]:
        """The names in `optional`, as PostgreSQL sees them."""
        return {sql_name(column.name) for column in self.optional}


_NO_CONTRACT = Contract()


def read_contract(source: Map, folder: Path) -> Contract:
    """The model of a checked `contract` mapping, whose files lie in `folder`."""
    if not source:
        return _NO_CONTRACT
    accepted = source.child("accepted_values")
    return Contract(
        response_schema=_response_schemas(source),
        optional=_column_names(source, "optional"),
        min_rows=_row_limit(source, "min_rows"),
        max_rows=_row_limit(source, "max_rows"),
        not_null=_column_names(source, "not_null"),
        unique=tuple(_unique_key(key, where) for key, where in source.entries("unique")),
        accepted_values=tuple(AcceptedValues(name, values, accepted.at(name)) for name, values in accepted.items()),
        sql=sql_files(source, "sql", folder),
        odcs=OdcsFile(folder / source["odcs"], source.at("odcs")) if "odcs" in source else None,
        fresh=_freshness(source),
        source=source,
    )


def _column_names(source: Map, key: str) -> tuple[ColumnName, ...]:
    return tuple(ColumnName(name, where) for name, where in source.entries(key))


def _row_limit(source: Map, key: str) -> RowLimit | None:
    return RowLimit(int(source[key]), source.at(key)) if key in source else None


def _unique_key(key: str | list[str | None], where: Position) -> UniqueKey:
    names = [key] if isinstance(key, str) else key
    return UniqueKey(tuple(name for name in names if name), where)


def _freshness(source: Map) -> Freshness | None:
    fresh = source.child("fresh")
    if "column" not in fresh or "within" not in fresh:
        return None
    return Freshness(fresh["column"], fresh["within"], source.at("fresh"))


def _response_schemas(source: Map) -> ResponseSchemas | None:
    given = source.get("response_schema")
    where = source.at("response_schema")
    if given is None:
        return None
    if not isinstance(given, Seq):
        return ResponseSchemas((GivenSchema(given, where),), is_list=False, where=where)
    schemas = (None if item is None else GivenSchema(item, given.at(index)) for index, item in enumerate(given))
    return ResponseSchemas(tuple(schemas), is_list=True, where=where)
