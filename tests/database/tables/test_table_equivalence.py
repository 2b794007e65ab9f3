"""Each fast path gives what the plain way gives."""

import io
from collections import Counter

import pytest
from batches import store
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import OWN, col, load, task

from pytest_haulwork.actions.load.action import load_of
from pytest_haulwork.actions.replies.files import DataReader, write_pages
from pytest_haulwork.contracts.rows.cells import UNLISTED, comparable_written
from pytest_haulwork.core import jsontext
from pytest_haulwork.core.findings import DataFault
from pytest_haulwork.database.sql.database import Database, connect
from pytest_haulwork.database.tables.memory import MemoryTable, fits_in_memory, table_from_cols
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.database.tables.table import Batch, Doubt, RowOrigins, TableColumn
from pytest_haulwork.definitions.columns.kind import BadValue, convert_each
from pytest_haulwork.definitions.columns.types import column_type
from pytest_haulwork.definitions.project import Project

texts = st.text(st.characters(codec="utf-8"), max_size=6) | st.text('\\N\t\n\r",{}. ', max_size=4)
decimals = st.decimals(-1000, 1000, places=2)
scalars = st.none() | st.booleans() | st.integers(-2, 2) | st.integers() | decimals | texts
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner), max_leaves=8
)
zones = st.sampled_from(["", "Z", "+02:00", "-0330"])
days = st.dates().map(str) | st.sampled_from(["", "2026-02-30", "20260102"])
clocks = st.times().map(str) | st.sampled_from(["10:00", "23:59:59.1234567", "25:00", "10:61"])
moments = days | st.tuples(
    st.dates().filter(lambda day: 1 < day.year < 9999).map(str), st.sampled_from("T "), clocks, zones
).map("".join)
BY_TYPE = {
    "int": st.integers(-(2**63) - 2, 2**63 + 2) | st.sampled_from(["", "7", True]),
    "decimal": decimals | st.integers() | st.just("2,5"),
    "bool": st.booleans() | st.just("Y"),
    "text": values,
    "varchar(3)": texts,
    "smallint": st.integers(-40_000, 40_000) | st.sampled_from(["1.5", " 2 ", "x"]),
    "json": values,
    "jsonb": values,
    "text[]": st.lists(scalars, max_size=3),
    "decimal[]": st.lists(decimals | st.none(), max_size=3),
    "bool[]": st.lists(st.booleans(), max_size=3),
    "date": moments,
    "timestamp": moments,
    "timestamptz": moments,
    "time": clocks,
}


@pytest.mark.parametrize("kind", BY_TYPE)
def test_both_tables_give_the_same_rows(project, database_url, kind):
    columns = (col("id", "int"), col("v", kind))
    actions = [load(*columns), load(*columns), load(*columns, strategy="replace"), load(*columns)]
    project.write(route=OWN, task=task(*actions))
    model = Project(project.root / "routes").files("shop.public.items").task
    assert fits_in_memory(model)
    records = st.lists(st.tuples(st.none() | st.integers(1, 4), st.none() | BY_TYPE[kind]), min_size=1, max_size=5)

    def outcome(table, step, rows, size):
        origins = RowOrigins()
        origins.start_file("f", {})
        origins.record_numbers.extend(range(len(rows)))
        try:
            converted = [
                c.type.convert_column(list(v), c.type)
                for c, v in zip(step.columns, zip(*rows, strict=True), strict=True)
            ]
            batches = [
                Batch(
                    [values[start : start + size] for values in converted],
                    start,
                    len(rows[start : start + size]),
                    origins,
                )
                for start in range(0, len(rows), size)
            ]
            stored = store(table, load_of(step), batches)
        except (BadValue, DataFault):
            return "refused"
        return stored, Counter(jsontext.frozen(list(row)) for row in table.rows(["id", "v"]))

    with connect(database_url, options="-c TimeZone=UTC") as connection:
        database = Database(connection)
        database.run(table_from_cols(model))

        @settings(max_examples=20)
        @given(st.lists(records, min_size=1, max_size=4), st.sampled_from([2, 5]))
        def check(loads, size):
            """Several batches are copied, and a single one travels in the statement."""
            memory = MemoryTable(model)
            with connection.transaction(force_rollback=True):
                for step, rows in zip(model.loads, loads, strict=False):
                    try:
                        in_process = outcome(memory, step, rows, size)
                    except Doubt:
                        return
                    assert in_process == outcome(PostgresTable(database, model), step, rows, size)

        check()


@given(
    st.sampled_from(list(BY_TYPE)), st.lists(values, max_size=4) | st.lists(texts) | st.lists(st.integers() | st.none())
)
def test_whole_columns_convert_as_single_values(kind, column):
    def result(convert):
        try:
            converted = convert()
        except BadValue as error:
            return error.index
        return (
            [text and jsontext.one_line(jsontext.loads(text)) for text in converted] if kind == "jsonb" else converted
        )

    declared = column_type(kind)
    assert result(lambda: declared.convert_column(column, declared)) == result(
        lambda: convert_each(declared.conversion_to(declared), column)
    )


@settings(max_examples=15)
@given(st.lists(st.lists(values, max_size=3), max_size=4), st.booleans())
def test_large_files_read_in_parts_as_whole(tmp_path_factory, pages, is_paged):
    pages = [*pages, ["x" * 300] * 4000, *pages]
    path = tmp_path_factory.getbasetemp() / "large.json"
    with path.open("wb") as file:
        write_pages(file, pages) if is_paged else file.write(jsontext.dumps([item for page in pages for item in page]))
    parts = list(DataReader().parts(io.BytesIO(path.read_bytes())))
    assert len(parts) > 1
    assert [item for part in parts for item in part] == jsontext.loads(path.read_bytes())


@given(st.sampled_from(["text", "boolean", "bigint", "numeric"]), st.lists(scalars, max_size=3))
def test_expected_values_that_skip_conversion_need_none(kind, column):
    target = TableColumn("v", kind, kind)
    assert comparable_written(target, column) == comparable_written(target, [*column, UNLISTED])[:-1]


@given(st.lists(st.none() | values.map(jsontext.one_line)))
def test_a_column_of_json_parses_as_its_values(column):
    one_by_one = [None if text is None else jsontext.loads(text) for text in column]
    assert jsontext.frozen(jsontext.loads_each(column)) == jsontext.frozen(one_by_one)
