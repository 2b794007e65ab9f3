"""What a table's outline in the catalog means for putting rows into it."""

from collections.abc import Iterable

import psycopg

from pytest_haulwork.database.catalog.model import CatalogColumn, CatalogTable
from pytest_haulwork.database.catalog.snapshot import outline_columns, outline_table
from pytest_haulwork.database.sql.database import Database
from pytest_haulwork.database.tables.table import TableColumn
from pytest_haulwork.definitions.columns.types import column_type


class TableTraits:
    """What decides how rows are put into a table: its indexes, triggers and so on. A rule counts as a trigger."""

    def __init__(self, table: CatalogTable, columns: dict[str, TableColumn]) -> None:
        self.oid = table.oid
        self.columns = columns
        self.constraints = table.constraints
        rules = table.rules
        self.indexes = [rule for rule in rules if rule.has_index and not rule.is_partial]
        self.unique_indexes = [index for index in self.indexes if index.is_unique and not index.is_deferrable]
        self.has_deferrable_checks = any(rule.is_deferrable for rule in rules)
        self.refers_to_itself = any(rule.parent == table.oid for rule in rules)
        self.has_triggers = table.has_rules or any(rule.fires_for for rule in rules)
        self.has_row_triggers = table.has_rules or any(rule.fires_for == "row" for rule in rules)
        self.is_table = table.kind == "table" and not table.is_foreign
        may_send_rows_elsewhere = self.has_triggers or table.has_children or table.has_row_security
        self.stores_all = self.is_table and not may_send_rows_elsewhere


def read_columns(database: Database, table: str) -> dict[str, TableColumn]:
    """Return the columns of a table that is named as in SQL; none where it does not exist."""
    return _columns(database, table, outline_columns(database, table))


def read_traits(database: Database, table: str) -> TableTraits | None:
    """Read the traits of a table that is named as in SQL, in one round trip; None where it does not exist."""
    found = outline_table(database, table)
    if not (found and found.columns):
        return None
    return TableTraits(found, _columns(database, table, found.columns.values()))


def _columns(database: Database, table: str, attributes: Iterable[CatalogColumn]) -> dict[str, TableColumn]:
    built_in = database.connection.adapters.types
    described: list[psycopg.Column] = []
    session = database.connection.info
    columns = {}
    for index, column in enumerate(attributes):
        oid = column.type_oid
        declared = underneath = column.type
        if built_in.get(oid) is None:
            # A result's description names the type under a domain.
            described = described or database.execute(f"SELECT * FROM {table} LIMIT 0").description or []
            oid = described[index].type_code
            underneath = described[index].type_display
        known = built_in.get(oid)
        sized = column_type(underneath if known else "")
        columns[column.name] = TableColumn(
            name=column.name,
            declared=declared,
            base=known.name if known else declared.removesuffix("[]"),
            is_array=oid == known.array_oid if known else declared.endswith("[]"),
            length=sized.length,
            precision=sized.precision,
            scale=sized.scale,
            not_null=column.not_null,
            has_default=column.has_default,
            zone=session.timezone,
            reads_month_first="MDY" in (session.parameter_status("DateStyle") or ""),
        )
    return columns
