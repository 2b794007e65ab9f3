"""The SQL for `deleted`, `newest` and `within`: which stored rows go, and which incoming ones are outdated."""

from pytest_haulwork.database.sql.names import quoted
from pytest_haulwork.database.tables.incoming import ALIAS, NUMBER, InlineRows, field_of
from pytest_haulwork.database.tables.mergesql import ALL_ROWS, MergeSql, expression_of
from pytest_haulwork.database.tables.table import Load, Markers, Removals, Selectors
from pytest_haulwork.definitions.columns.texts import TEXT


class RemovalSql:
    """Writes the SQL that finds the rows to delete or leave out.

    In it, `t` is the table and `m` a marker or a scope. A NULL in `newest` is earlier than any value.
    """

    def __init__(self, load: Load, merge: MergeSql) -> None:
        self._load = load
        self._merge = merge

    def scope_condition(self, scopes: Selectors | None) -> str:
        """Return the condition for the rows that `replace` may delete."""
        if not self._load.within:
            return ALL_ROWS
        if scopes is None:
            return "false"
        current = self._parents(scopes, are_old=False) if self._has_versions(scopes) else self._as_table(scopes)
        return f"EXISTS (SELECT FROM {current} WHERE {self._lies_within(scopes, self._stored_values())})"

    def delete_marked_sql(self, markers: Markers) -> str:
        """Return SQL that deletes the stored rows that the markers pick, unless those are a later version."""
        stored = self._stored_values()
        condition = self._match_condition(
            markers, self._merge.key, stored, nulls_are_equal=self._merge.layout.merges_nulls
        )
        version = self._version_of(markers)
        if self._load.newest:
            condition += f" AND ({self._version(stored)} > {version}) IS NOT TRUE"
        if self._load.is_late:
            condition += f" AND {version} IS NOT NULL"
        is_marked = f"EXISTS (SELECT FROM {self._as_table(markers)} WHERE {condition})"
        return f"DELETE FROM {self._merge.table} t WHERE {is_marked}"

    def superseded_rows_sql(self, source: str, removals: Removals) -> str:
        """Return a query for the children of a parent that came again in a later version; empty if none can."""
        scopes = removals.scopes
        if not (scopes and removals.scope_is_one_parent and self._has_versions(scopes)):
            return ""
        later = self._version_of(scopes)
        is_later = f"{later} IS NOT NULL AND ({later} <= {self._version(self._merge.values)}) IS NOT TRUE"
        condition = f"{self._lies_within(scopes, self._merge.values)} AND {is_later}"
        return f"SELECT {NUMBER} FROM {source} WHERE EXISTS (SELECT FROM {self._as_table(scopes)} WHERE {condition})"

    def outdated_rows_sql(self, source: str, removals: Removals) -> str:
        """Return a query for the numbers of the incoming rows that must not be written; empty if there can be none."""
        queries = [self._marked_later(source, some) for some in removals.markers]
        if removals.scopes and self._has_versions(removals.scopes):
            old = self._parents(removals.scopes, are_old=True)
            belongs = self._lies_within(removals.scopes, self._merge.values)
            queries.append(f"SELECT {NUMBER} FROM {source} WHERE EXISTS (SELECT FROM {old} WHERE {belongs})")
        if self._load.newest:
            queries.append(self._has_later_version(source))
        if self._load.newest or self._load.is_late:
            queries.append(self._loses_to_stored(source))
        return " UNION ".join(queries)

    def _parents(self, scopes: Selectors, *, are_old: bool) -> str:
        """Return a FROM item for the old or the current parents. An old one has a stored row of a later version."""
        names = ", ".join(map(quoted, self._load.within))
        latest = f"max({self._version_of(scopes)}) OVER (PARTITION BY {names}) AS haulwork_latest"
        is_later = f"{self._lies_within(scopes, self._stored_values())} AND {self._is_later_than('haulwork_latest')}"
        condition = f"{'' if are_old else 'NOT '}EXISTS (SELECT FROM {self._merge.table} t WHERE {is_later})"
        return f"(SELECT * FROM (SELECT *, {latest} FROM {self._as_table(scopes)}) m WHERE {condition}) m"

    def _lies_within(self, scopes: Selectors, row: dict[str, str]) -> str:
        has_nulls = any(None in values for values in scopes.batch.columns)
        return self._match_condition(scopes, self._load.within, row, nulls_are_equal=has_nulls)

    def _marked_later(self, source: str, markers: Markers) -> str:
        """Return a query for the rows that a later marker deletes. Without two versions that differ, order decides."""
        merge = self._merge
        picks = self._match_condition(markers, merge.key, merge.values, nulls_are_equal=merge.layout.merges_nulls)
        rows_before = ",".join(map(str, markers.rows_before))
        is_later = f"('{{{rows_before}}}'::int[])[m.{NUMBER} + 1] > {ALIAS}.{NUMBER}"
        if self._load.newest:
            own = self._version(merge.values)
            marked = self._version_of(markers)
            is_later = f"CASE WHEN {marked} IS NULL OR {marked} = {own} THEN {is_later} "
            is_later += f"ELSE ({marked} < {own}) IS NOT TRUE END"
        is_marked = f"EXISTS (SELECT FROM {self._as_table(markers)} WHERE {picks} AND {is_later})"
        return f"SELECT {NUMBER} FROM {source} WHERE {is_marked}"

    def _has_later_version(self, source: str) -> str:
        merge = self._merge
        key = [merge.values[name] for name in merge.key]
        rank = f"rank() OVER (PARTITION BY {', '.join(key)} ORDER BY {self._version(merge.values)} DESC NULLS LAST)"
        ranked = f"SELECT {NUMBER}, {rank} AS place FROM {source} WHERE {merge.can_merge(key)}"
        return f"SELECT {NUMBER} FROM ({ranked}) ranked WHERE place > 1"

    def _loses_to_stored(self, source: str) -> str:
        condition = self._merge.same_key
        if self._load.newest:
            condition += f" AND {self._is_later_than(self._version(self._merge.values))}"
        return f"SELECT {NUMBER} FROM {source} WHERE EXISTS (SELECT FROM {self._merge.table} t WHERE {condition})"

    def _is_later_than(self, version: str) -> str:
        stored = self._version(self._stored_values())
        return f"{stored} IS NOT NULL AND ({stored} <= {version}) IS NOT TRUE"

    def _has_versions(self, selectors: Selectors) -> bool:
        return any(column.name == self._load.newest for column in selectors.columns)

    def _stored_values(self) -> dict[str, str]:
        return {column.name: f"t.{quoted(column.name)}" for column in self._load.columns}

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
        inline = InlineRows(selectors.columns, self._merge.layout.columns, selectors.batch)
        named = [f"{field_of(index)} AS {quoted(column.name)}" for index, column in enumerate(selectors.columns)]
        return f"(SELECT {', '.join([NUMBER, *named])} FROM {inline.relation(inline.rows)}) m"

    def _match_condition(
        self, selectors: Selectors, names: tuple[str, ...], row: dict[str, str], *, nulls_are_equal: bool
    ) -> str:
        conditions = []
        for column in self._load.columns:
            if column.name not in names:
                continue
            cast = f"::{self._merge.layout.columns[column.name].declared}"
            own = row[column.name]
            if column.type.is_raw:
                own += cast
                value = expression_of(column) + cast
            elif selectors.values(column.name) is not None:
                value = f"m.{quoted(column.name)}"
            else:  # a parent's marker picks all of its children
                continue
            conditions.append(f"ARRAY[{own}] = ARRAY[{value}]" if nulls_are_equal else f"{own} = {value}")
        return " AND ".join(conditions)
