"""Tables of every build take rows alike, whether those travel in the statement or by COPY."""

from collections import Counter

import pytest
from batches import store
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import OWN, col, load, task

from pytest_haulwork.actions.load.action import load_of
from pytest_haulwork.contracts.rows.diff import compare_rows, stored_parts
from pytest_haulwork.core.findings import DataFault, Fault
from pytest_haulwork.database.sql.database import Database, connect
from pytest_haulwork.database.tables.postgres import PostgresTable
from pytest_haulwork.database.tables.table import Batch, RowOrigins
from pytest_haulwork.definitions.project import Project

AK = "CONSTRAINT ak_items_4_uniq UNIQUE (id)"


@pytest.fixture
def database(database_url):
    with connect(database_url) as connection:
        yield Database(connection)


def table_for(project, database, *columns, **more):
    project.write(route=OWN, task=task(load(col("id", "int"), *columns, **more)))
    return PostgresTable(database, Project(project.root / "routes").files("shop.public.items").task)


def put(table, rows, size):
    """In batches of that size. A single batch travels in the statement."""
    (action,) = table.task.loads
    targets = table.columns()
    origins = RowOrigins()
    origins.start_file("f", {})
    origins.record_numbers.extend(range(1, len(rows) + 1))
    batches = []
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        cells = zip(action.value_columns, zip(*part, strict=True), strict=True)
        columns = [column.type.convert_column(list(values), targets[column.name]) for column, values in cells]
        batches.append(Batch(columns, start, len(part), origins))
    return store(table, load_of(action), batches).rows


def test_a_limit_of_zero_gives_no_rows(project, database):
    database.execute("CREATE TABLE items (id int); INSERT INTO items VALUES (1), (2)")
    table = table_for(project, database)
    assert [len(table.rows(["id"], limit)) for limit in (0, 1, None)] == [0, 1, 2]


def test_rows_are_counted_where_no_column_is_compared(project, database):
    database.execute("CREATE TABLE items (id int); INSERT INTO items VALUES (1), (2)")
    table = table_for(project, database)
    before = list(stored_parts(table, []))
    database.execute("INSERT INTO items VALUES (3)")
    assert compare_rows([], before, stored_parts(table, []), ["id"]).summary() == "1 row added"


TYPES = """CREATE DOMAIN short AS varchar(3) CHECK (VALUE <> 'no'); CREATE DOMAIN doc AS jsonb;
    CREATE DOMAIN codes AS varchar(2)[]; CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE pair AS (a int, b text);"""


@pytest.mark.parametrize(
    ("declared", "kind", "good", "stored", "bad"),
    [
        ("short", "text", "a'\\", "a'\\", "long"),
        ("short", "text", "abc ", "abc", "no"),
        ("char(2)", "text", "a", "a", "abc"),
        ("bit(2)", "text", "10", "10", "101"),
        ("doc", "jsonb", {"a": "\n"}, '{"a": "\\n"}', ["\0"]),
        ("json", "text", '{"a":  1}', '{"a":  1}', "plain"),
        ("jsonb[]", "jsonb[]", [{"a": 1}], '{"{\\"a\\": 1}"}', [["\0"]]),
        ("codes", "text[]", ["a", None], "{a,NULL}", ["abc"]),
        ("mood", "text", "ok", "ok", "sad"),
        ("pair", "text", "(1,a)", "(1,a)", "(a,1)"),
        ("numeric(3,1)", "decimal", "1.26", "1.3", 100),
        ("int", "decimal", "3.0", "3", "3.5"),
        ("bytea", "text", "\\x01", "\\x01", "\\x0"),
    ],
)
def test_each_type_reads_its_text(project, database, declared, kind, good, stored, bad):
    database.execute(f"{TYPES} CREATE TABLE items (id int, v {declared}, {AK})")
    table = table_for(project, database, col("v", kind))
    for size in (1, 2):
        put(table, [(1, good), (2, None)], size)
        assert database.execute("SELECT v::text FROM items ORDER BY id").fetchall() == [(stored,), (None,)]
        with pytest.raises(DataFault, match=r"(?s)column `v` cannot hold.*record 2 of f"):
            put(table, [(1, good), (2, bad)], size)


SHAPES = {
    "partitioned": f"""CREATE TABLE items (id int, v text, {AK}) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (2); CREATE TABLE rest PARTITION OF items DEFAULT""",
    "a view": "CREATE TABLE base (id int, v text); CREATE VIEW items AS SELECT * FROM base",
    "no index": "CREATE TABLE items (id int, v text)",
    "a deferred key": "CREATE TABLE items (id int PRIMARY KEY DEFERRABLE INITIALLY DEFERRED, v text)",
    "a second key": f"CREATE TABLE items (id int, v text UNIQUE, {AK})",
    "a second key, without the constraint": "CREATE TABLE items (id int PRIMARY KEY, v text UNIQUE)",
    "a check": f"CREATE TABLE items (n serial, id int, v text CHECK (v <> 'c'), {AK})",
    "a trigger": f"""CREATE TABLE items (id int, v text, {AK});
        CREATE FUNCTION grow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.v = OLD.v || NEW.v; RETURN NEW; END';
        CREATE TRIGGER grow BEFORE UPDATE ON items FOR EACH ROW EXECUTE FUNCTION grow()""",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_load_gives_what_single_rows_give(project, database, shape):
    database.execute(SHAPES[shape])
    table = table_for(project, database, col("v"))
    rows = st.lists(st.tuples(st.integers(1, 4), st.sampled_from(["a", "b", "c", None])), min_size=1, max_size=6)

    many = [(number, f"v{number}") for number in range(10, 1100)]

    def outcome(loads, size):
        """In the largest size, each load also brings so many unchanged rows that they are not written again."""
        unchanged = many if size > len(many) else []
        with database.trial():
            try:
                if unchanged:
                    put(table, unchanged, size)
                for one in loads:
                    put(table, one + unchanged, size)
            except DataFault:
                return "refused"
            return Counter(row for row in table.rows(["id", "v"]) if row[0] < 10)

    @settings(max_examples=20)
    @given(rows, rows, st.sampled_from([2, 6, 2000]))
    def check(first, second, size):
        assert outcome([first, second], size) == outcome([[row] for row in first + second], size=1)

    check()


@pytest.mark.parametrize(
    ("column", "said"),
    [
        ("v int GENERATED ALWAYS AS IDENTITY", "column `v` cannot be written"),
        ("v boolean", "has `type: int`, but in the table it is boolean"),
        ("v int, more text NOT NULL", "`more` is NOT NULL, and `cols` gives it no value"),
    ],
)
def test_a_table_that_takes_no_row(project, database, column, said):
    database.execute(f"CREATE TABLE items (id int, {column}, {AK})")
    table = table_for(project, database, col("v", "int"))
    for size in (1, 2):
        with pytest.raises(Fault, match=said):
            put(table, [(1, 1), (2, 1)], size)


def test_a_large_merge_writes_only_the_rows_that_differ(project, database):
    database.execute(f"CREATE TABLE items (id int, v numeric, doc json, {AK})")
    table = table_for(project, database, col("v", "decimal"), col("doc", "json"))
    rows = [(number, "1.0", {"a": number} if number % 2 else None) for number in range(1500)]
    put(table, rows, size=1000)
    rows[:2] = [(0, "1.00", None), (1, "1.0", None)]
    assert put(table, rows, size=1000) == 1500
    rewritten = "SELECT v::text, doc FROM items WHERE NOT xmin = (SELECT xmin FROM items WHERE id = 9) ORDER BY id"
    assert database.execute(rewritten).fetchall() == [("1.00", None), ("1.0", None)]


def test_the_remedy_fits_the_refusal(project, database):
    database.execute(f"{SHAPES['partitioned']}; DROP TABLE rest")
    table = table_for(project, database, col("v"), strategy="append")
    with pytest.raises(DataFault, match="use `strategy: merge`"):
        put(table, [(1, "a"), (1, "b")], size=2)
    with pytest.raises(DataFault, match="add a partition"):
        put(table, [(7, "a")], size=2)


def test_a_few_rows_need_no_temporary_table(project, database):
    database.execute(f"{SHAPES['a trigger']}; INSERT INTO items VALUES (9, 'gone')")
    assert put(table_for(project, database, col("v"), strategy="replace"), [(1, "a"), (1, "b")], size=2) == 1
    assert database.execute("SELECT pg_my_temp_schema(), v FROM items").fetchall() == [(0, "ab")]
