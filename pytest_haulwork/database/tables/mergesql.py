"""The SQL that merges incoming rows into a table, and that finds the rows to delete or to leave out."""

from pytest_haulwork.database.catalog.model import CatalogTable
from pytest_haulwork.database.sql.names import quoted, quoted_table, text_literal
from pytest_haulwork.database.tables.incoming import ALIAS, NUMBER, field_of, inline_source
from pytest_haulwork.database.tables.table import Layout, Load, Markers, Removals, Selectors, TableColumn
from pytest_haulwork.definitions.actions import LoadColumn
from pytest_haulwork.definitions.columns.texts import OTHER, TEXT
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
        self.key_is_unique = any(set(self.key).issuperset(index.columns) for index in table.unique_indexes)
        self._has_key = self.can_merge(list(map(quoted, self.key)))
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
            insert += f" RETURNING CASE WHEN {self._has_key} THEN ROW({key})::text END INTO haulwork_key"
        update = self._update("", ALL_ROWS) or "FOUND := false"
        block = _LOOP.format(alias=ALIAS, number=NUMBER, source=source, where=where, update=update, insert=insert)
        return f"DO {text_literal(block)}"

    def count_matches_sql(self, source: str, where: str) -> str:
        """Return a query for how many incoming rows have a stored key, and how many of those differ from their row."""
        differences = [self._differs(name) for name in self.updated if name in self.fields]
        counted = "*" if self.key_is_unique else f"DISTINCT {NUMBER}"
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
        return f"DELETE FROM {self.table} t WHERE NOT ({self._has_key}) AND {scope}"

    def delete_missing_sql(self, source: str, scope: str) -> str:
        """Return SQL that deletes the rows whose key no incoming row has."""
        comes_in = f"EXISTS (SELECT FROM {source} WHERE {self.same_key})"
        return f"DELETE FROM {self.table} t WHERE {self._has_key} AND {scope} AND NOT {comes_in}"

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
        conditions = []
        for name in self.key:
            cast = f"::{self.layout.columns[name].declared}" if self.layout.merges_nulls else ""
            conditions.append(
                _equal(f"t.{quoted(name)}", self.values[name] + cast, with_nulls=self.layout.merges_nulls)
            )
        return " AND ".join(conditions)

    def can_merge(self, key: list[str]) -> str:
        """Return the condition that a key can match another, which one with a NULL usually cannot."""
        return "true" if self.layout.merges_nulls else f"ROW({', '.join(key)}) IS NOT NULL"


class RemovalSql:
    """Writes the SQL for `deleted`, `newest` and `within`: which stored rows go, and which incoming ones are outdated.

    In it, `t` is the table and `m` a marker or a scope. A NULL in `newest` is earlier than any value.
    """

    def __init__(self, load: Load, merge: MergeSql) -> None:
        self._load = load
        self._merge = merge
        self._stored = {column.name: f"t.{quoted(column.name)}" for column in load.columns}

    def scope_condition(self, scopes: Selectors | None) -> str:
        """Return the condition for the rows that `replace` may delete."""
        if not self._load.within:
            return ALL_ROWS
        if scopes is None:
            return "false"
        current = self._parents(scopes, are_old=False) if self._has_versions(scopes) else self._as_table(scopes)
        return _exists(current, self._lies_within(scopes, self._stored))

    def delete_marked_sql(self, markers: Markers) -> str:
        """Return SQL that deletes the stored rows that the markers pick, unless those are a later version."""
        condition = self._is_marked(markers, self._stored)
        version = self._version_of(markers)
        if self._load.newest:
            condition += f" AND ({self._version(self._stored)} > {version}) IS NOT TRUE"
        if self._load.is_late:
            condition += f" AND {version} IS NOT NULL"
        return f"DELETE FROM {self._merge.table} t WHERE {_exists(self._as_table(markers), condition)}"

    def superseded_rows_sql(self, source: str, removals: Removals) -> str:
        """Return a query for the children of a parent that came again in a later version; empty if none can."""
        scopes = removals.scopes
        if not (scopes and removals.scope_is_one_parent and self._has_versions(scopes)):
            return ""
        is_later = _is_later(self._version_of(scopes), self._version(self._merge.values))
        condition = f"{self._lies_within(scopes, self._merge.values)} AND {is_later}"
        return _rows_with(source, self._as_table(scopes), condition)

    def outdated_rows_sql(self, source: str, removals: Removals) -> str:
        """Return a query for the numbers of the incoming rows that must not be written; empty if there can be none."""
        merge = self._merge
        queries = [self._marked_later(source, some) for some in removals.markers]
        if removals.scopes and self._has_versions(removals.scopes):
            old_parents = self._parents(removals.scopes, are_old=True)
            queries.append(_rows_with(source, old_parents, self._lies_within(removals.scopes, merge.values)))
        if self._load.newest:
            queries.append(self._has_later_version(source))
            is_later = _is_later(self._version(self._stored), self._version(merge.values))
            queries.append(_rows_with(source, f"{merge.table} t", f"{merge.same_key} AND {is_later}"))
        elif self._load.is_late:
            queries.append(_rows_with(source, f"{merge.table} t", merge.same_key))
        return " UNION ".join(queries)

    def _parents(self, scopes: Selectors, *, are_old: bool) -> str:
        """Return a FROM item for the old or the current parents. An old one has a stored row of a later version."""
        names = ", ".join(map(quoted, self._load.within))
        latest = f"max({self._version_of(scopes)}) OVER (PARTITION BY {names}) AS haulwork_latest"
        is_later = _is_later(self._version(self._stored), "haulwork_latest")
        is_old = _exists(f"{self._merge.table} t", f"{self._lies_within(scopes, self._stored)} AND {is_later}")
        condition = is_old if are_old else f"NOT {is_old}"
        return f"(SELECT * FROM (SELECT *, {latest} FROM {self._as_table(scopes)}) m WHERE {condition}) m"

    def _lies_within(self, scopes: Selectors, row: dict[str, str]) -> str:
        has_nulls = any(None in values for values in scopes.batch.columns)
        return self._picks(scopes, self._load.within, row, with_nulls=has_nulls)

    def _marked_later(self, source: str, markers: Markers) -> str:
        """Return a query for the rows that a later marker deletes. Without two versions that differ, order decides."""
        values = self._merge.values
        rows_before = ",".join(map(str, markers.rows_before))
        is_later = f"('{{{rows_before}}}'::int[])[m.{NUMBER} + 1] > {ALIAS}.{NUMBER}"
        if self._load.newest:
            own = self._version(values)
            marked = self._version_of(markers)
            is_later = f"CASE WHEN {marked} IS NULL OR {marked} = {own} THEN {is_later} "
            is_later += f"ELSE ({marked} < {own}) IS NOT TRUE END"
        return _rows_with(source, self._as_table(markers), f"{self._is_marked(markers, values)} AND {is_later}")

    def _is_marked(self, markers: Markers, row: dict[str, str]) -> str:
        return self._picks(markers, self._merge.key, row, with_nulls=self._merge.layout.merges_nulls)

    def _has_later_version(self, source: str) -> str:
        merge = self._merge
        key = [merge.values[name] for name in merge.key]
        rank = f"rank() OVER (PARTITION BY {', '.join(key)} ORDER BY {self._version(merge.values)} DESC NULLS LAST)"
        ranked = f"SELECT {NUMBER}, {rank} AS place FROM {source} WHERE {merge.can_merge(key)}"
        return f"SELECT {NUMBER} FROM ({ranked}) ranked WHERE place > 1"

    def _has_versions(self, selectors: Selectors) -> bool:
        return any(column.name == self._load.newest for column in selectors.columns)

    def _version(self, values: dict[str, str]) -> str:
        """Return SQL for a row's `newest`. Text is cast, since times with different offsets would sort wrongly."""
        name = self._load.newest
        assert name
        is_text = self._merge.layout.columns[name].kind is TEXT
        return f"{values[name]}::timestamptz" if is_text else values[name]

    def _version_of(self, selectors: Selectors) -> str:
        if not self._has_versions(selectors):
            return "NULL"
        return self._version({column.name: f"m.{quoted(column.name)}" for column in selectors.columns})

    def _as_table(self, selectors: Selectors) -> str:
        inline = inline_source(selectors.columns, self._merge.layout.columns, selectors.batch)
        named = [f"{field_of(index)} AS {quoted(column.name)}" for index, column in enumerate(selectors.columns)]
        return f"(SELECT {', '.join([NUMBER, *named])} FROM {inline}) m"

    def _picks(self, selectors: Selectors, names: tuple[str, ...], row: dict[str, str], *, with_nulls: bool) -> str:
        """Return the condition that `m` and the row agree in the named columns."""
        given = {column.name for column in selectors.columns}  # a parent's marker picks all of its children
        conditions = []
        for column in self._load.columns:
            name = column.name
            if name in names and column.type.is_raw:
                cast = f"::{self._merge.layout.columns[name].declared}"
                conditions.append(_equal(row[name] + cast, expression_of(column) + cast, with_nulls=with_nulls))
            elif name in names and name in given:
                conditions.append(_equal(row[name], f"m.{quoted(name)}", with_nulls=with_nulls))
        return " AND ".join(conditions)


def _equal(one: str, other: str, *, with_nulls: bool) -> str:
    """As arrays, NULLs are equal and a hash join is still possible."""
    return f"ARRAY[{one}] = ARRAY[{other}]" if with_nulls else f"{one} = {other}"


def _is_later(version: str, other: str) -> str:
    return f"{version} IS NOT NULL AND ({version} <= {other}) IS NOT TRUE"


def _rows_with(source: str, other: str, condition: str) -> str:
    """Return a query for the numbers of the incoming rows for which some row of `other` meets the condition."""
    return f"SELECT {NUMBER} FROM {source} WHERE {_exists(other, condition)}"


def _exists(relation: str, condition: str) -> str:
    return f"EXISTS (SELECT FROM {relation} WHERE {condition})"
