"""`deleted`, `newest` and `within` leave the same rows and counts in both tables, and those of a plain model."""

import pytest
from batches import store
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import OWN, col, load, task

from pytest_haulwork.actions.load.action import load_of
from pytest_haulwork.database.sql.database import Database, connect
from pytest_haulwork.database.tables.memory import MemoryTable, table_from_cols
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.database.tables.table import Batch, Markers, Removals, RowOrigins, Selectors
from pytest_haulwork.definitions.project import Project

NAMES = ["parent", "id", "version", "name"]
KEYS = {
    "deleted": {"deleted": "gone"},
    "newest": {"newest": "version"},
    "both": {"deleted": "gone", "newest": "version"},
    "within": {"strategy": "replace", "within": ["parent"]},
    "all": {"strategy": "replace", "within": ["parent"], "deleted": "gone", "newest": "version"},
    "parents": {"strategy": "replace", "within": ["parent"], "deleted": "gone", "newest": "version", "extract": "@"},
    "keyless": {"strategy": "replace", "within": ["parent"], "pkcols": []},
}
small = st.integers(1, 2)
records = st.tuples(small, small, st.none() | st.integers(1, 3), st.sampled_from("ab"), st.booleans())
nights = st.lists(st.tuples(st.lists(records, max_size=6), st.booleans()), min_size=1, max_size=4)


def batch_of(rows, width, first=0):
    origins = RowOrigins()
    origins.start_file("f", {})
    origins.record_numbers.extend(range(first + len(rows)))
    return Batch([[row[place] for row in rows] for place in range(width)], first, len(rows), origins)


def put(table, action, night, is_late, size):
    rows, marked, rows_before = [], [], []
    for *row, is_gone in night:
        if is_gone and action.deleted:
            marked.append(row)
            rows_before.append(len(rows))
        else:
            rows.append(row)
    removals = Removals()
    if marked:
        width = 3 if action.newest else 2
        removals.markers.append(Markers(action.columns[:width], batch_of(marked, width), rows_before))
    if action.extract and night:
        removals.scopes = Selectors(action.columns[:3:2], batch_of([record[:3:2] for record in night], 2))
    elif action.within and night:
        removals.scopes = Selectors(action.columns[:1], batch_of(night, 1))
    batches = [batch_of(rows[start : start + size], 4, start) for start in range(0, len(rows), size)]
    stored = store(table, load_of(action, is_late=is_late), batches, removals=removals)
    return stored, sorted(table.rows(NAMES), key=str)


def action_with(project, keys):
    columns = [col(name, "text" if name == "name" else "int") for name in NAMES]
    project.write(route=OWN, task=task(load(*columns, **{"pkcols": ["parent", "id"], **keys})))
    return Project(project.root / "routes").files("shop.public.items").task


@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
@pytest.mark.parametrize("has_constraint", [True, False])
def test_both_tables_agree(project, database_url, keys, has_constraint):
    model = action_with(project, keys)
    (action,) = model.loads
    with connect(database_url) as connection:
        database = Database(connection)
        database.run(table_from_cols(model))
        if not has_constraint:
            database.execute("ALTER TABLE items DROP CONSTRAINT IF EXISTS ak_items_4_uniq")

        @settings(max_examples=25)
        @given(nights, st.sampled_from([2, 9]))
        def check(listed, size):
            memory = MemoryTable(model)
            count = 0
            with connection.transaction(force_rollback=True):
                for night, is_late in listed:
                    stored, rows = put(memory, action, night, is_late, size)
                    assert (stored, rows) == put(PostgresTable(database, model), action, night, is_late, size)
                    count += stored.added - stored.deleted
                    assert count == len(rows)

        check()


def test_the_latest_version_wins_in_any_order(project):
    model = action_with(project, KEYS["both"])
    history = [(1, 1, 1, "a", False), (1, 1, 2, "b", False), (1, 2, 1, "a", False), (1, 2, 2, "a", True)]
    history += [(2, 1, 1, "a", False), (2, 1, 2, "a", True), (2, 1, 3, "c", False), (2, 1, None, "x", False)]

    @given(st.permutations(history))
    def check(night):
        _, rows = put(MemoryTable(model), model.loads[0], night, is_late=False, size=9)
        assert rows == [(1, 1, 2, "b"), (2, 1, 3, "c")]

    check()
