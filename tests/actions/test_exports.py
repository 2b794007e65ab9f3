"""An export on a scratch source database, or on written rows. tests/checks/dapu holds each claim to dapu itself."""

import pytest
from kit import task

from pytest_haulwork.database.sql.database import connect

AK = "CONSTRAINT ak_items_4_uniq UNIQUE (id)"
DDL = f"CREATE TABLE items (id int NOT NULL, name text, seen timestamp, {AK})"
WHOLE = {"do": "export", "file": "in.sql", "to": "direct", "pkcols": ["id"], "cols": ["id", "name"]}
CHANGES = WHOLE | {"cols": ["id", "name", "seen"], "changedetection": "ts", "ts_col": "seen"}
SINCE = "SELECT id, name, seen FROM item WHERE seen >= '{{last_ts_value}}' ORDER BY seen"
ITEM = "CREATE TABLE item (id serial, name text, seen timestamp);"
ROWS = ITEM + "INSERT INTO item (name, seen) VALUES ('a', '2026-01-01'), ('b', '2026-01-02');"


@pytest.fixture
def erp(project):
    def run(action=WHOLE, query="SELECT id, name FROM item", source=ROWS, *options, files=(), **more):
        if source is not None:
            project.write({"/routes/haulwork.test.yaml": {"sources": {"erp": ["erp.sql"]}}, "/routes/erp.sql": source})
        project.write(
            {"in.sql": query, **dict(files)}, route={"type": "sql", "alias": "erp"}, task=task(action), ddl=DDL
        )
        return project.run(*options, **more)

    return run


def expecting(*rows, **keys):
    return {"scenarios": {"s": {**keys, "expect": {"rows": list(rows)}}}}


def test_a_mart_and_rerun_get_the_sources_rows(erp):
    mart = {
        "/routes/shop/public/total/haulwork.yaml": task(
            {"do": "shadow", "input": "q.sql"}, depends=["shop.public.items"]
        ),
        "/routes/shop/public/total/q.sql": "SELECT string_agg(name, '' ORDER BY id) AS names FROM items",
        "/routes/shop/public/total/haulwork.test.yaml": expecting({"names": "ab"}, given=["shop.public.items"]),
    }
    erp(CHANGES, SINCE, ROWS, "--haulwork-faults", files=mart).says("2 tasks tested on written examples").is_quiet()


def test_only_a_date_that_is_text_needs_its_order(erp):
    german = ROWS + "ALTER DATABASE erp SET DateStyle = 'German';"
    erp(CHANGES, SINCE, german, test=expecting({"seen": "2026-01-01"}, {"seen": "2026-01-02"})).is_quiet()
    run = erp(WHOLE | {"cols": ["id", "seen"]}, "SELECT id, '01/02/2026' FROM item")
    run.fails("s::1-export", "[lossy-value]", "to_date()")


def test_a_misspelt_alias_is_no_skip(erp):
    files = {"/routes/haulwork.test.yaml": {"sources": {"erpp": ["erp.sql"]}}}
    erp(files=files).fails("definition", "`erpp`", "did you mean `erp`")


def test_a_source_without_rows_still_checks_the_query(erp):
    erp(source=ITEM).is_quiet().says("made-up")
    erp(query="SELECT id,\nnmae FROM item", source=ITEM).fails("synthetic::1-export", "in.sql:2").never_says(
        "ver/ file"
    )


def test_the_query_runs_even_where_no_file_creates_the_table(erp, project):
    erp().is_quiet()
    (project.task_dir / "ver/001.sql").unlink()
    project.run().skips("synthetic::1-export", "cannot be stored")
    project.run(files={"in.sql": "SELECT id, nmae FROM item"}).fails("synthetic::1-export", "nmae")


def test_nights_share_the_source_and_leave_it_as_it_was(erp):
    nights = {"first": {"expect": {"row_count": 2}}}
    for number, name in enumerate(["second", "third"], 3):
        given = [f"shop.public.items::{earlier}" for earlier in nights]
        nights[name] = {"given": given, "source": [f"{name}.sql"], "expect": {"row_count": number}}
    nights["other"] = {"source": ["third.sql"], "expect": {"rows": [{"id": 1}, {"id": 2}, {"id": 3}]}}
    files = {f"{name}.sql": f"INSERT INTO item (name, seen) VALUES ('{name}', now())" for name in ("second", "third")}
    erp(CHANGES, SINCE, files=files, test={"scenarios": nights}).is_quiet()


def test_setup_can_set_the_watermark(erp):
    files = {"mark.sql": "UPDATE meta.registry SET synced_until_ts = '2026-01-02'"}
    erp(CHANGES, SINCE, files=files, test=expecting({"id": 2}, setup=["mark.sql"])).is_quiet()


def test_a_full_read_is_followed_by_the_next(erp):
    many = (
        ITEM
        + "INSERT INTO item (seen) SELECT timestamp '2026-01-01' + n * interval '1 s' FROM generate_series(1, 7000) n"
    )
    test = {"scenarios": {"s": {"expect": {"row_count": 7000}}}}
    erp(CHANGES, f"{SINCE} LIMIT 3000", many, test=test).is_quiet()


def test_the_output_of_pg_dump(erp, database_url, pg_dump):
    with connect(database_url) as connection:
        connection.execute("""CREATE SCHEMA sales; CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('ok');
            CREATE TABLE item (id serial PRIMARY KEY, name citext, mood mood); CREATE TABLE sales.empty (n int);
            CREATE FUNCTION shout(text) RETURNS text LANGUAGE plpgsql AS 'BEGIN RETURN upper($1); END';
            GRANT SELECT ON item TO pg_monitor; ALTER TABLE item ENABLE ROW LEVEL SECURITY;
            INSERT INTO item (name) VALUES (E'it''s; a\\t\\\\.'), (NULL), ('')""")
    rows = [{"id": 1, "name": "IT'S; A\t\\."}, {"id": 2, "name": None}, {"id": 3, "name": ""}]
    for options in ([], ["--create", "--clean", "--if-exists"], ["--inserts"]):
        erp(query="SELECT id, shout(name) FROM item", source=pg_dump(*options), test=expecting(*rows)).is_quiet()


def test_a_fault_in_the_sources_files_has_its_line(erp):
    source = f"{ITEM}\nCOPY item (id) FROM stdin;\n1\n2\n\\.\n\nSELECT nmae;"
    erp(source=source).fails("synthetic::1-export", "erp.sql:7", "the source database refuses")
    erp(source="COPY (SELECT 1) TO PROGRAM 'true'").fails("synthetic::1-export", "erp.sql:1")


@pytest.mark.parametrize("rows", [[{"id": 1, "title": "a"}, {"name": None, "id": 2}], "rows.csv"])
def test_written_rows_go_by_the_names_of_cols_or_of_the_query(erp, rows):
    test = expecting({"id": 1, "name": "a"}, {"id": 2, "name": None}, source_rows=rows)
    files = {"rows.csv": "name,id\na,1\n,2\n"}
    erp(query="SELECT TOP 5 id, [Title] FROM dbo.item", source=None, files=files, test=test).is_quiet()


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ([{"id": 1, "nmae": "a"}], "did you mean `name`?"),
        ([{"id": "x"}], 'cannot hold "x"'),
        ([{"id": 1.5}], "cannot hold"),
        ([{"id": 1, "name": "a"}, {"id": 1, "name": "b"}], "[key-collision]"),
        ([{"id": 1, "name": ["a"]}], "[dapu-export]"),
    ],
)
def test_written_rows_that_fail(erp, rows, said):
    erp(source=None, test={"scenarios": {"s": {"source_rows": rows}}}).fails("s::1-export", said)


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("SELECT * FROM item", "3 columns for the 2"),
        ("SELECT * FROM (SELECT name, id FROM item) swapped", "would store in `id`"),
        ("SELECT id, ARRAY[name] FROM item WHERE false", "[dapu-export]"),
        ("SELECT id, 'a'::bytea FROM item", "address"),
        ("SELECT id, 'NaN'::float8 FROM item", "NaN without quotes"),
    ],
)
def test_what_only_the_source_shows(erp, query, said):
    erp(query=query).fails("synthetic::1-export", said)


@pytest.mark.parametrize(
    ("change", "query", "said"),
    [
        ("UPDATE item SET seen = NULL", SINCE.replace("ORDER", "OR seen IS NULL ORDER"), "no time of its last change"),
        ("", SINCE.replace("BY seen", "BY -id"), "oldest first"),
        ("UPDATE item SET seen = '2026-01-01'", f"{SINCE} LIMIT 2", "never a later row"),
        ("INSERT INTO item (seen) SELECT '2026-02-01' FROM generate_series(1, 3000)", SINCE, "without end"),
    ],
)
def test_times_that_stop_dapu(erp, change, query, said):
    erp(CHANGES, query, ROWS + change).fails("synthetic::1-export", said)


@pytest.mark.parametrize(
    ("keys", "query", "said"),
    [
        ({}, SINCE.replace("name, ", ""), "2 columns for the 3"),
        ({}, SINCE.replace("id, name", "i.name, i.id"), "would store in `id`"),
        ({}, SINCE.replace("WHERE", "-- WHERE").replace("ORDER", "\nORDER"), "never uses"),
        ({}, SINCE.replace(" ORDER BY seen", ""), "no ORDER BY"),
        ({}, SINCE.replace("BY seen", "BY id, seen"), "oldest first"),
        ({}, f"{SINCE} DESC", "oldest first"),
        ({}, SINCE.replace(">=", ">") + " LIMIT 5000", "[dapu-export]"),
        ({}, SINCE.replace(">=", "> timestamp").replace("SELECT", "SELECT TOP (5000)"), "[dapu-export]"),
        ({"ts_col": "sene"}, SINCE, "did you mean `seen`?"),
    ],
)
def test_what_the_text_of_a_query_shows(erp, keys, query, said):
    erp(CHANGES | keys, query, source=None).fails("definition", said)


@pytest.mark.parametrize(
    ("keys", "query"),
    [
        ({}, SINCE.replace("BY seen", "BY 3, id") + " LIMIT 5000;"),
        ({}, SINCE.replace(">=", ">") + " FETCH FIRST 5000 ROWS WITH TIES"),
        ({}, SINCE.replace("seen >=", "seen >").replace("}}'", "}}'::timestamp - interval '1 s'") + " LIMIT 5000"),
        (
            {},
            SINCE.replace("BY seen", "BY {{ts_column}}").replace("id, name", "DISTINCT ON (seen, id) id, f(a, b) name"),
        ),
        ({}, "SELECT TOP 9 [Id], a IS DISTINCT FROM id, m AS seen FROM t WHERE m >= '{{last_ts_value}}' ORDER BY t.m"),
        ({}, f"SELECT * FROM ({SINCE}) WHERE ROWNUM <= 5000"),
        ({}, f"WITH item AS (SELECT 1, 2 FROM t ORDER BY x LIMIT 1) {SINCE.replace('>=', '>')}"),
        ({"cols": ["id", "name"], "ts_col": "seen"}, SINCE),
        ({}, SINCE.replace("id, name", "t.order, `from` AS limit")),
        ({}, f"SELECT a INTO #t FROM b {SINCE}"),
        ({}, "EXEC changes '{{last_ts_value}}'"),
    ],
)
def test_queries_that_are_sound(erp, keys, query):
    erp(CHANGES | keys, query, source=None).skips("synthetic::1-export").never_says("HaulworkWarning")


def test_syntax_is_checked_where_the_profile_says_postgres(erp):
    for driver, verdict in (("pg", "failed"), ("mssql", "skipped")):
        profiles = {"/conf/sql.yaml": {"target": {"driver": "pg"}, "erp": {"driver": driver}}}
        assert erp(query="SELECT TOP 5 id, name FROM item", source=None, files=profiles)["1-export"] == verdict


def test_init_writes_the_sources_rows(erp, project, haulwork):
    erp().is_quiet()
    assert haulwork("init", "routes")[0] == 0
    assert '"name": "b"' in (project.task_dir / "haulwork.test.yaml").read_text()
    assert project.run().is_quiet()["happy::result"] == "passed"
