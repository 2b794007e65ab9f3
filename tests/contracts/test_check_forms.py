"""The SQL form of each table check gives what its in-process form gives."""

from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg.types.json import Jsonb

from pytest_haulwork.contracts.rows.cells import SAMPLE
from pytest_haulwork.contracts.table.conditions import CONDITIONS, MemoryRowCounter, SqlRowCounter
from pytest_haulwork.core.findings import Position
from pytest_haulwork.core.patterns import UnportablePattern, compile_portable
from pytest_haulwork.database.sql.database import Database, connect
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.definitions.task import Task
from pytest_haulwork.definitions.testfiles.contract import Requirement
from pytest_haulwork.definitions.yamlfile import as_if_written, empty_map

HERE = Position("contract")
TASK = Task("shop.public.items", Path("public/items"), empty_map(HERE), as_if_written({"runner": "haulwork"}, HERE))
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

texts = st.text("aA1٣é_ %'\\\n-", max_size=3)
numbers = st.integers(-3, 3) | st.sampled_from([Decimal(text) for text in ("0.1", "1.0", "1.50", "-2.5")])
days = st.sampled_from(["2026-01-01", "2026-01-02", "1999-12-31"])
moments = days | st.sampled_from(["2026-01-01T10:00:00", "2026-01-01T00:00:00.5"])
instants = moments | st.sampled_from(["2026-01-01T12:00:00+02:00", "2026-01-01T10:00:00Z"])
clocks = st.sampled_from(["10:00", "10:00:00.5", "00:00:00"])
documents = st.sampled_from([1, 1, "1", True, [], [1], {"a": 1}, {"a": [None], "b": "%'"}])
anything = st.none() | st.booleans() | texts | numbers | instants | documents | st.just("\0")
atoms = st.sampled_from([*"aA1é.$^|%'", r"\d", r"\w", r"\s", r"\W", r"\b", r"\B", r"\\", r"[^a\d]", r"[\S-]", "[A-a]"])
repeated = st.tuples(st.sampled_from(["a", ".", r"\w", "(a|1)"]), st.sampled_from(["*", "+?", "{2}", "{1,}"]))
parts = atoms | repeated.map("".join) | st.sampled_from(["(?=a)", "(?<!1)", "(?<name>A)"])
patterns = st.tuples(st.sampled_from(["", "", "(?i)"]), st.lists(parts, max_size=3).map("".join)).map("".join)


NO_ARGUMENT = st.none()


def asked(measures, argument=NO_ARGUMENT, **more):
    return st.builds(Requirement, measure=st.sampled_from(measures), where=st.just(HERE), argument=argument, **more)


sizes = st.integers(0, 3)
ON_TEXT = asked(["minLength", "maxLength"], sizes) | asked(["invalidValues"], pattern=patterns)
ON_NUMBERS = asked(BOUNDS, numbers) | asked(["multipleOf"], st.sampled_from([2, Decimal("0.5"), Decimal("0.1")]))
ON_ARRAYS = asked(["minItems", "maxItems"], sizes) | asked(["uniqueItems"], st.just(True))
BY_TYPE = {
    "text": (texts, ON_TEXT),
    "char(3)": (texts, ON_TEXT),
    "uuid": (st.sampled_from([f"0000000{n}-0000-4000-8000-00000000000A" for n in "12"]), ON_TEXT),
    "int": (st.integers(-3, 3), ON_NUMBERS | asked(["invalidValues"], pattern=patterns)),
    "numeric": (numbers, ON_NUMBERS),
    "real": (numbers, ON_NUMBERS),
    "boolean": (st.booleans(), st.nothing()),
    "date": (days | st.sampled_from(["infinity", "-infinity"]), asked(BOUNDS, days)),
    "time": (clocks, asked(BOUNDS, clocks)),
    "timestamp": (moments, asked(BOUNDS, moments)),
    "timestamptz": (instants, asked(BOUNDS, instants)),
    "json": (documents, st.nothing()),
    "text[]": (st.lists(st.none() | st.sampled_from("a'"), max_size=3), ON_ARRAYS),
    "numeric[]": (st.lists(numbers.map(Decimal), max_size=2), ON_ARRAYS),
}


@pytest.fixture(scope="module")
def connection(server_url):
    with connect(server_url) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        yield connection


@pytest.fixture
def database(connection):
    with connection.transaction(force_rollback=True):
        yield Database(connection)


@pytest.mark.parametrize("sql_type", BY_TYPE)
def test_both_forms_count_the_same_rows(database, sql_type):
    values, particular = BY_TYPE[sql_type]
    listed = asked(["invalidValues", "missingValues"], st.lists(values | anything, max_size=4))
    database.execute(f'CREATE TABLE items (id serial, "v%" {sql_type}, other int)')
    table = PostgresTable(database, TASK)
    columns = table.columns()
    in_process = MemoryRowCounter(table)
    in_sql = SqlRowCounter(database, TASK, HERE, "public.items")

    @settings(max_examples=15)
    @given(
        st.lists(st.tuples(st.none() | values, st.none() | st.integers(0, 1)), min_size=1, max_size=8),
        st.lists(particular | listed | asked(["nullValues"]), min_size=4, max_size=6),
    )
    def compare(rows, requirements):
        database.execute("DELETE FROM items")
        for value, other in rows:
            stored = Jsonb(value) if sql_type == "json" and value is not None else value
            database.execute(f"INSERT INTO items VALUES (DEFAULT, %s::{sql_type}, %s)", (stored, other))
        conditions = [CONDITIONS[requirement.measure](columns["v%"], requirement) for requirement in requirements]
        assert in_sql.count(conditions) == in_process.count(conditions)
        for condition in conditions:
            assert in_sql.sample(condition, ["id"]) == in_process.sample(condition, ["id"])
        for key in ([columns["v%"]], [columns["other"], columns["v%"]]):
            repeated, shared_by = in_sql.count_duplicates(key)
            assert (repeated, shared_by) == in_process.count_duplicates(key)
            samples = [sorted(counter.sample_duplicates(key, ["id"])) for counter in (in_sql, in_process)]
            assert len(samples[0]) == len(samples[1]) == min(shared_by, SAMPLE)
            assert shared_by > SAMPLE or samples[0] == samples[1]

    compare()


@pytest.mark.parametrize(
    "ddl",
    [
        "CREATE UNIQUE INDEX ON items (id) WHERE id > 1",
        "CREATE UNIQUE INDEX ON items (id, other)",
        "ALTER TABLE items ADD UNIQUE (id) DEFERRABLE INITIALLY DEFERRED",
    ],
)
def test_only_an_index_that_rules_out_duplicates_saves_the_search(database, ddl):
    database.execute(f"CREATE TABLE items (id int, other int); {ddl}; INSERT INTO items VALUES (1, 1), (1, 2)")
    key = [PostgresTable(database, TASK).columns()["id"]]
    assert SqlRowCounter(database, TASK, HERE, "public.items").count_duplicates(key) == (1, 2)


@pytest.mark.parametrize(
    ("pattern", "matches", "misses"),
    [
        (r"^\d+$", "12", ["12\n", "٣"]),
        (r"^a.b$", "aéb", ["a\nb", "a\rb"]),
        (r"\bis\b", "it is so", ["this"]),
        (r"^[\w.-]+@x\.ee$", "a.b-c@x.ee", ["é@x.ee", "a@xxee"]),
        (r"(?i)^ee\x2d\u00e9{2}", "EE-éé", ["ee-é"]),
    ],
)
def test_patterns_mean_what_ecma_262_says(pattern, matches, misses):
    assert [text for text in (matches, *misses) if compile_portable(pattern).search(text)] == [matches]


@pytest.mark.parametrize("pattern", [r"\p{L}", r"(a)\1", "a{256}", "[a", "(a", "[[:alpha:]]", "a++"])
def test_other_patterns_are_refused(pattern):
    with pytest.raises(UnportablePattern):
        compile_portable(pattern)
