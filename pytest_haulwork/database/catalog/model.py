"""A database's tables and other objects, in words that compare equal between databases.

Within one database an `oid` or a column's `number` stays the same through a rename, and a `stamp` stays the same
until the thing is defined anew.

A load needs only a table's outline, which is read several times as fast. There, the fields under "in full" are empty.
"""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import force_setattr

TableName = tuple[str, str]  # schema and table
ObjectName = tuple[str, str]  # kind and full name


class CatalogColumn(Struct, frozen=True):
    """A column of a table or view."""

    name: str
    number: int
    type: str  # as in `character varying(8)`
    type_oid: int
    not_null: bool
    has_default: bool
    # In full:
    default: str | None = None  # `identity`, or the expression of a default or a generated column
    is_generated: bool = False
    comment: str | None = None
    labels: list[str] = []  # of an enum
    base_type: str | None = None  # of a domain
    is_type_not_null: bool = False
    collation: str | None = None  # where it is not its type's

    @property
    def nullable(self) -> bool:
        return not (self.not_null or self.is_type_not_null)

    @property
    def full_type(self) -> str:
        """The type, with all that decides which values it takes and how they sort."""
        words = f"{self.type} COLLATE {self.collation}" if self.collation else self.type
        return f"{words}, a domain over {self.base_type}" if self.base_type else words


class CatalogConstraint(Struct, frozen=True):
    """A constraint, an index that belongs to none, a trigger, a rule or a policy."""

    name: str
    kind: str  # primary key, unique, foreign key, check, exclusion, unique index, index, trigger, rule or policy
    numbers: tuple[int, ...] = ()  # of its columns
    columns: tuple[str, ...] = ()  # "" stands for an expression
    parent: int = 0  # the oid of the table that a foreign key refers to
    is_deferrable: bool = False
    is_partial: bool = False  # an index of only some rows
    merges_nulls: bool = False  # NULLS NOT DISTINCT
    fires_for: str = ""  # `row` or `statement`, for a trigger that an INSERT or UPDATE sets off
    # In full:
    definition: str = ""  # as in `UNIQUE (id)`, or for an index `USING btree (id)`
    stamp: str = ""

    @property
    def part(self) -> str:
        """The noun for it in messages: constraint, index, trigger, rule or policy."""
        if self.kind in ("trigger", "rule", "policy"):
            return self.kind
        return "index" if self.kind.endswith("index") else "constraint"

    @property
    def has_index(self) -> bool:
        """Whether it is an index, or a constraint that an index enforces."""
        return self.is_unique or self.kind in ("index", "exclusion")

    @property
    def is_unique(self) -> bool:
        return self.kind in ("primary key", "unique", "unique index")


class Grant(Struct, frozen=True, order=True):
    """A right of a role other than the owner."""

    role: str
    right: str
    column: str = ""

    @property
    def name(self) -> str:
        """The grant in words, as in `UPDATE (name) to reader`."""
        right = f"{self.right} ({self.column})" if self.column else self.right
        return f"{right} to {self.role}"


class CatalogTable(Struct, frozen=True):
    """A table or view."""

    oid: int
    name: str
    kind: str  # table, view or materialized view
    is_foreign: bool
    is_partition: bool
    is_partitioned: bool
    has_children: bool  # partitions, or tables that inherit from it
    has_rules: bool
    has_row_security: bool
    columns: dict[str, CatalogColumn]
    constraints: dict[str, CatalogConstraint]
    indexes: dict[str, CatalogConstraint]
    triggers: dict[str, CatalogConstraint]  # by kind and name; in full, rules and policies too
    # In full:
    schema: str = ""
    owner: str = ""
    comment: str | None = None
    forces_row_security: bool = False  # on its owner too
    file: int = 0  # another one after the table was rewritten or truncated
    query: str | None = None  # of a view
    stamp: str | None = None  # of the query
    grants: list[Grant] = []

    def __post_init__(self) -> None:
        for constraint in self.constraints.values():
            if constraint.has_index:  # which bears its name
                self.indexes.pop(constraint.name, None)
        names = {column.number: column.name for column in self.columns.values()}
        for rule in (*self.constraints.values(), *self.indexes.values()):
            force_setattr(rule, "columns", tuple(names.get(number, "") for number in rule.numbers))

    @property
    def full_name(self) -> str:
        return f"{self.schema}.{self.name}"

    @property
    def rules(self) -> list[CatalogConstraint]:
        return [*self.constraints.values(), *self.indexes.values(), *self.triggers.values()]

    @property
    def row_security(self) -> str:
        """Whether policies decide which rows can be seen: `off`, `on`, or `forced` on the owner too."""
        if not self.has_row_security:
            return "off"
        return "forced" if self.forces_row_security else "on"

    @property
    def unique_keys(self) -> list[CatalogConstraint]:
        """The constraints and indexes that keep plain columns unique in all rows, a primary key first."""
        keys = [key for key in self.rules if key.is_unique and not key.is_partial and all(key.columns)]
        return sorted(keys, key=lambda key: key.kind != "primary key")

    @property
    def key(self) -> tuple[str, ...]:
        """Columns that tell any two rows apart, if the table has such."""
        if self.has_children and not self.is_partitioned:  # inherited rows are outside its indexes
            return ()
        for key in self.unique_keys:
            if not any(self.columns[name].nullable for name in key.columns):
                return key.columns
        return ()


class CatalogObject(Struct, frozen=True):
    """A function, sequence, type or schema."""

    oid: int
    schema: str  # empty for a schema
    name: str
    kind: str
    owner: str
    arguments: str  # of a function, in parentheses
    definition: str | None  # of a function
    stamp: str
    grants: list[Grant]

    @property
    def full_name(self) -> str:
        return f"{self.schema}.{self.name}{self.arguments}" if self.schema else self.name


class Snapshot(Struct, frozen=True):
    """What the catalog said at one moment."""

    tables: dict[TableName, CatalogTable] = {}
    objects: dict[ObjectName, CatalogObject] = {}
    owner: str = ""  # of the database

    def only(self, names: Collection[TableName]) -> "Snapshot":
        """Return a snapshot of these tables, with no other object."""
        return Snapshot({name: self.tables[name] for name in names if name in self.tables}, {}, self.owner)

    def without(self, names: Collection[TableName]) -> "Snapshot":
        tables = {name: table for name, table in self.tables.items() if name not in names}
        return Snapshot(tables, self.objects, self.owner)
