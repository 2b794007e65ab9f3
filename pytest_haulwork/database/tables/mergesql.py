"""The SQL that merges incoming rows into a table."""

from pytest_haulwork.database.sql.names import quoted, quoted_table, text_literal
from pytest_haulwork.database.tables.incoming import ALIAS, NUMBER, field_of
from pytest_haulwork.database.tables.table import Layout, Load, LoadColumn
from pytest_haulwork.database.tables.traits import TableTraits
from pytest_haulwork.definitions.columns.texts import OTHER
from pytest_haulwork.definitions.task import Task

# One row at a time, without a round trip for each. A DO block gives no result, so it leaves one in a setting.
_LOOP = """
#variable_conflict use_column
DECLARE
    {alias} record;
    haulwork_key text;
    haulwork_written boolean;
    haulwork_count int := 0;
    haulwork_rows int[];
    haulwork_keys text[];
BEGIN
    FOR {alias} IN SELECT * FROM {source} WHERE {where} ORDER BY {number} LOOP
        {update};
        haulwork_written := FOUND;
        {insert};
        IF FOUND OR haulwork_written THEN
            haulwork_count := haulwork_count + 1;
            haulwork_rows[haulwork_count] := {alias}.{number};
            haulwork_keys[haulwork_count] := haulwork_key;
        END IF;
    END LOOP;
    PERFORM set_config('haulwork.written', json_build_array(haulwork_count, ARRAY(
        SELECT json_agg(n ORDER BY n) FROM unnest(haulwork_rows, haulwork_keys) AS written(n, k)
        WHERE k IS NOT NULL GROUP BY k HAVING count(*) > 1))::text, true);
END"""
LOOP_RESULT = "SELECT current_setting('haulwork.written')::json"
ALL_ROWS = "true"


def expression_of(column: LoadColumn) -> str:
    """Return a raw column's SQL. The line break in it ends a trailing comment."""
    return "NULL" if column.expression is None else f"({column.expression}\n)"


class MergeSql:
    """Writes the SQL of one load. Rows merge on the table's constraint, else on `pkcols`, else they are appended.

    In the SQL, `t` is the table. A `source` is a FROM item for incoming rows, and `where` a condition on them.
    """

    def __init__(self, task: Task, load: Load, table: TableTraits) -> None:
        self.table = quoted_table(task)
        self._constraint_name = quoted(task.constraint)
        constraint = table.constraints.get(task.constraint)
        key = constraint.columns if constraint else load.keys
        self.layout = Layout(
            columns=table.columns,
            key=() if load.strategy == "append" else key,
            has_constraint=constraint is not None,
            merges_nulls=constraint is not None and constraint.merges_nulls,
            stores_all=table.stores_all,
        )
        self.key = self.layout.key
        self.on_constraint = bool(constraint) and load.strategy != "append"
        self.updated = [column.name for column in load.columns if column.name not in load.keys]
        self.fields = {column.name: field_of(index) for index, column in enumerate(load.value_columns)}
        self.values = {
            column.name: expression_of(column) if column.type.is_raw else f"{ALIAS}.{self.fields[column.name]}"
            for column in load.columns
        }

    @property
    def knows_keys(self) -> bool:
        """Whether incoming rows have a key, and no default supplies a part of it."""
        return bool(self.key) and all(name in self.values for name in self.key)

    @property
    def loop_reports_keys(self) -> bool:
        """Whether `row_by_row_sql` finds which rows shared a key in the table, after its triggers and defaults."""
        return self.on_constraint and bool(self.updated)

    @property
    def on_conflict(self) -> str:
        """The INSERT's ON CONFLICT clause; empty where rows do not merge on the constraint."""
        if not self.on_constraint:
            return ""
        changes = ", ".join(f"{name} = EXCLUDED.{name}" for name in map(quoted, self.updated))
        action = f"UPDATE SET {changes}" if changes else "NOTHING"
        return f"ON CONFLICT ON CONSTRAINT {self._constraint_name} DO {action}"

    def repeated_keys_sql(self, source: str) -> str:
        """Return a query for the numbers of the rows that share each key, as the key's types compare it."""
        names = [f"k{index}" for index in range(len(self.key))]
        selected = ", ".join(f"{self.values[column]} AS {name}" for column, name in zip(self.key, names, strict=True))
        return (
            f"SELECT array_agg({NUMBER}) FROM (SELECT {NUMBER}, {selected} FROM {source}) keys "
            f"WHERE {self.can_merge(names)} GROUP BY {', '.join(names)} HAVING count(*) > 1"
        )

    def bulk_merge_sql(self, source: str, where: str) -> str:
        """Return SQL that merges all matching rows as a set. No two may share a key."""
        from_clause = f"FROM {source}"
        insert = self._insert(from_clause, where, order=f"ORDER BY {ALIAS}.{NUMBER}")
        update = self._update(from_clause, where)
        return f"{update}; {insert}" if update else insert

    def row_by_row_sql(self, source: str, where: str) -> str:
        """Return SQL that merges the matching rows one at a time, in order.

        LOOP_RESULT then gives the number of rows written, and the groups of those that shared a key.
        """
        insert = self._insert("", ALL_ROWS, order="")
        if self.loop_reports_keys:
            key = ", ".join(map(quoted, self.key))
            insert += f" RETURNING CASE WHEN {self._has_key()} THEN ROW({key})::text END INTO haulwork_key"
        block = _LOOP.format(
            alias=ALIAS,
            number=NUMBER,
            source=source,
            where=where,
            update=self._update("", ALL_ROWS) or "FOUND := false",
            insert=insert,
        )
        return f"DO {text_literal(block)}"

    def count_matches_sql(self, source: str, where: str, *, is_unique: bool) -> str:
        """Return a query for how many incoming rows have a stored key, and how many of those differ from their row."""
        differences = [self._differs(name) for name in self.updated if name in self.fields]
        counted = "*" if is_unique else f"DISTINCT {NUMBER}"
        return (
            f"SELECT count({counted}), count({counted}) FILTER (WHERE {' OR '.join(differences) or 'false'}) "
            f"FROM {source} JOIN {self.table} t ON {self.same_key} WHERE {where}"
        )

    @property
    def is_not_stored(self) -> str:
        """The condition that writing an incoming row would change a byte. To `=`, 1.0 and 1.00 are the same."""
        stored = ", ".join(f"t.{quoted(name)}" for name in self.updated)
        incoming = ", ".join(self.values[name] for name in self.updated)
        is_same = f"record_image_eq(ROW({stored}), ROW({incoming}))"
        return f"NOT EXISTS (SELECT FROM {self.table} t WHERE {self.same_key} AND {is_same})"

    def delete_keyless_sql(self, scope: str) -> str:
        """Return SQL that deletes the rows that no incoming one can match, because their key holds a NULL."""
        return f"DELETE FROM {self.table} t WHERE NOT ({self._has_key()}) AND {scope}"

    def delete_missing_sql(self, source: str, scope: str) -> str:
        """Return SQL that deletes the rows whose key no incoming row has."""
        comes_in = f"EXISTS (SELECT FROM {source} WHERE {self.same_key})"
        return f"DELETE FROM {self.table} t WHERE {self._has_key()} AND {scope} AND NOT {comes_in}"

    def delete_duplicates_sql(self, scope: str) -> str:
        """Return SQL that leaves one row for each key, in a table without a unique index."""
        same_key = " AND ".join(f"t.{name} = kept.{name}" for name in map(quoted, self.key))
        is_later = "(t.tableoid, t.ctid) > (kept.tableoid, kept.ctid)"
        return f"DELETE FROM {self.table} t USING {self.table} kept WHERE {same_key} AND {is_later} AND {scope}"

    def _differs(self, name: str) -> str:
        target = self.layout.columns[name]
        may_lack_equality = target.kind is OTHER or target.base == "json"
        cast = "::text" if may_lack_equality else ""
        return f"t.{quoted(name)}{cast} IS DISTINCT FROM {self.values[name]}{cast}"

    def _insert(self, from_clause: str, where: str, order: str) -> str:
        if self.key and not self.on_constraint:
            where += f" AND NOT EXISTS (SELECT FROM {self.table} t WHERE {self.same_key})"
        names = ", ".join(map(quoted, self.values))
        values = ", ".join(self.values.values())
        rows = f"SELECT {values} {from_clause} WHERE {where} {order}"
        return f"INSERT INTO {self.table} ({names}) {rows} {self.on_conflict}"

    def _update(self, from_clause: str, where: str) -> str:
        if self.on_constraint or not (self.key and self.updated):
            return ""
        changes = ", ".join(f"{quoted(name)} = {self.values[name]}" for name in self.updated)
        return f"UPDATE {self.table} t SET {changes} {from_clause} WHERE {where} AND {self.same_key}"

    @property
    def same_key(self) -> str:
        """The condition that an incoming row has the key of the table's row `t`."""
        if self.layout.merges_nulls:
            # As arrays, NULLs are equal and a hash join is still possible.
            return " AND ".join(f"ARRAY[t.{quoted(name)}] = ARRAY[{self._typed(name)}]" for name in self.key)
        return " AND ".join(f"t.{quoted(name)} = {self.values[name]}" for name in self.key)

    def _typed(self, name: str) -> str:
        return f"{self.values[name]}::{self.layout.columns[name].declared}"

    def _has_key(self) -> str:
        return self.can_merge(list(map(quoted, self.key)))

    def can_merge(self, key: list[str]) -> str:
        """Return the condition that a key can match another, which one with a NULL usually cannot."""
        return "true" if self.layout.merges_nulls else f"ROW({', '.join(key)}) IS NOT NULL"
