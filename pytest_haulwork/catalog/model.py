"""A database's tables and other objects, in words that compare equal between databases.

Within one database an `oid` or a column's `number` stays the same through a rename, and a `stamp` stays the same
until the thing is defined anew.
"""

from collections.abc import Collection

from msgspec import Struct

TableName = tuple[str, str]  # schema and table
ObjectName = tuple[str, str]  # kind and full name


class CatalogColumn(Struct, frozen=True):
    """A column of a table or view."""

    name: str
    number: int
    type: str  # as in `character varying(8)`
    nullable: bool
    default: str | None  # `identity`, or the expression of a default or a generated column
    is_generated: bool
    comment: str | None
    labels: list[str]  # of an enum
    base_type: str | None  # of a domain
    collation: str | None  # where it is not its type's

    @property
    def full_type(self) -> str:
        """The type, with all that decides which values it takes and how they sort."""
        words = f"{self.type} COLLATE {self.collation}" if self.collation else self.type
        return f"{words}, a domain over {self.base_type}" if self.base_type else words


class CatalogConstraint(Struct, frozen=True):
    """A constraint, an index that belongs to none, a trigger, a rule or a policy."""

    name: str
    kind: str  # primary key, unique, foreign key, check, exclusion, unique index, index, trigger, rule or policy
    definition: str  # as in `UNIQUE (id)`, or for an index `USING btree (id)`
    stamp: str
    columns: tuple[str, ...] = ()  # "" stands for an expression
    parent: int = 0  # the oid of the table that a foreign key refers to

    @property
    def part(self) -> str:
        """Its noun: constraint, index, trigger, rule or policy."""
        if self.kind in ("trigger", "rule", "policy"):
            return self.kind
        return "index" if self.kind.endswith("index") else "constraint"

    @property
    def is_unique(self) -> bool:
        return self.kind in ("primary key", "unique", "unique index")

    @property
    def is_partial(self) -> bool:
        """Whether it is an index of only some rows."""
        return self.kind != "check" and " WHERE " in self.definition


class Grant(Struct, frozen=True, order=True):
    """A right of a role other than the owner."""

    role: str
    right: str
    column: str = ""

    @property
    def name(self) -> str:
        right = f"{self.right} ({self.column})" if self.column else self.right
        return f"{right} to {self.role}"


class CatalogTable(Struct, frozen=True):
    """A table or view."""

    oid: int
    schema: str
    name: str
    kind: str  # table, view or materialized view
    owner: str
    comment: str | None
    file: int  # another one after the table was rewritten or truncated
    query: str | None  # of a view
    stamp: str | None  # of the query
    is_partition: bool
    is_partitioned: bool
    has_children: bool  # partitions, or tables that inherit from it
    columns: dict[str, CatalogColumn]
    constraints: dict[str, CatalogConstraint]
    indexes: dict[str, CatalogConstraint]
    triggers: dict[str, CatalogConstraint]  # rules and policies too, by kind and name
    grants: list[Grant]

    @property
    def full_name(self) -> str:
        return f"{self.schema}.{self.name}"

    @property
    def unique_keys(self) -> list[CatalogConstraint]:
        """The constraints and indexes that keep plain columns unique in all rows, a primary key first."""
        keys = []
        for key in (*self.constraints.values(), *self.indexes.values()):
            if key.is_unique and not key.is_partial and all(key.columns):
                keys.append(key)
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
        """These tables, and no other object."""
        return Snapshot({name: self.tables[name] for name in names if name in self.tables}, {}, self.owner)

    def without(self, names: Collection[TableName]) -> "Snapshot":
        """All but these tables."""
        tables = {name: table for name, table in self.tables.items() if name not in names}
        return Snapshot(tables, self.objects, self.owner)
