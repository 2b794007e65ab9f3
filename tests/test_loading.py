import json

import pytest
from kit import DDL, OWN, SIMPLE, TWO, col, fake, fetch, load, scenario, task

from pytest_haulwork.actions.datafiles import PART_SIZE

IN_POSTGRES = {"setup": ["nothing.sql"]}


@pytest.fixture(params=["in the process", "in PostgreSQL"])
def one_value(request, project):
    def run(kind, value, expected="null"):
        setup = "setup: [nothing.sql]" if request.param == "in PostgreSQL" else ""
        test = f"""
scenarios:
  s:
    {setup}
    fakes: [{{reply: {{file: reply.json}}}}]
    expect: {{rows: [{{v: {expected}}}]}}
"""
        files = {"reply.json": f'{{"id": 1, "v": {value}}}', "nothing.sql": ""}
        return project.run(
            route=OWN, task=task(fetch(), load(col("id", "int"), col("v", kind))), test=test, files=files
        )

    return run


@pytest.mark.parametrize(
    ("kind", "value", "stored"),
    [
        ("INT", '"3.0"', "3"),
        ("integer", "true", "1"),
        ("int", '"None"', "null"),
        ("dec", '"2,5"', "2.5"),
        ("float", "1234567890.1234567890123456789", "1234567890.1234567890123456789"),
        ("numeric", '"null"', "null"),
        ("bool", '"N"', "false"),
        ("boolean", "1", "true"),
        ("json", '"a"', "a"),
        ("jsonb", '{"a": [1.10, null]}', "{a: [1.1, null]}"),
        ("text", '{"a":"õ"}', """'{"a": "õ"}'"""),
        ("text", "12345678901234567890123", '"12345678901234567890123"'),
        ("text", r'"\\N\t\n"', r'"\\N\t\n"'),
        ("text[]", r'["NULL", null, "a\"\\,{", 1]', r'["NULL", null, "a\"\\,{", "1"]'),
        ("int[]", '[1, "2"]', "[1, 2]"),
        ("date", '"2026-01-02T23:00:00Z"', "2026-01-02"),
        ("timestamptz", '"2026-01-02T10:00:00+02:00"', "2026-01-02 08:00:00"),
        ("time", '"00:00"', "00:00:00"),
        ("uuid", '"A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"', "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    ],
)
def test_conversions(one_value, kind, value, stored):
    one_value(kind, value, stored).is_quiet()


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("int", "3.7"),
        ("int", '"null"'),
        ("int", "9223372036854775808"),
        ("decimal", '"NaN"'),
        ("decimal", "true"),
        ("bool", '"maybe"'),
        ("bool", "2"),
        ("text", r'"a\u0000"'),
        ("jsonb", r'["\u0000"]'),
        ("text[]", '"a"'),
        ("date", '""'),
        ("date", '"2026-02-30"'),
        ("varchar(2)", '"abc"'),
    ],
)
def test_refused_values_are_named(one_value, kind, value):
    one_value(kind, value).fails("s::2-json", f"column `v` cannot hold {value}", "record 1 of r.json")


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("int", "1", "true"),
        ("bool", "true", "1"),
        ("text", '""', "null"),
        ("text", '"007"', "7"),
        ("text", r'"a\u0303"', "ã"),
        ("decimal", "0.33", "0.333"),
        ("jsonb", "[1]", "[true]"),
        ("jsonb", '"1"', "1"),
        ("date", '"2026-01-02"', "2026-01-02T10:00:00"),
        ("timestamp", '"2026-01-02T10:00:00"', "2026-01-02T10:00:00.0000001"),
    ],
)
def test_expectations_are_exact(one_value, kind, value, expected):
    one_value(kind, value, expected).fails("s::result", "v: expected")


def test_diff_shows_only_what_differs(project):
    records = [{"id": n, "name": f"n{n}"} for n in range(50)]
    rows = [*records[:47], {"id": 47, "name": "other"}, records[48], {"id": 99, "name": "gone"}]
    run = project.run(task=SIMPLE, test=scenario(fake(records), rows=rows)).fails("s::result")
    run.says("~ changed {id: 47}", 'name: expected "other", found "n47"', "- missing {id: 99", "+ extra   {id: 49")
    run.never_says('"n3"')


def test_rows_may_list_different_columns(project):
    records = [{"id": 1, "name": "a"}, {"id": 2, "name": "a"}]
    project.run(task=SIMPLE, test=scenario(fake(records), rows=[{"name": "a"}, {"id": 1}])).is_green()
    project.run(test=scenario(fake(records), rows=[{"id": 1, "name": "a"}, {"id": 1}])).fails("s::result")
    project.run(test=scenario(fake(records), rows=[{"nmae": "a"}])).fails("s::result", "did you mean `name`?")


@pytest.mark.parametrize(
    "text",
    [
        "id,name\n1,Tänav\n2,\n",
        "sep=,\nid, name\n1, Tänav\n,\n  \n2, \n",
        "\ufeffid;name;\r\n1;Tänav;\r\n\r\n2;;\r\n",
        '"id"\t"name"\n"1"\t"Tänav"\n2\t',
    ],
)
def test_csv_as_people_save_it(project, text):
    test = scenario(fake([TWO[0], {"id": 2, "name": None}]), rows="rows.csv")
    project.run(task=SIMPLE, test=test, files={"rows.csv": text}).is_green()
    project.run(files={"rows.csv": "id,name\n1,a,b\n"}).fails("definition", "rows.csv:2")


@pytest.mark.parametrize(
    ("ddl", "bad", "said"),
    [
        (DDL, {"id": -1, "name": "much too long"}, '`name` cannot hold "much too long"'),
        (DDL, {"id": None, "name": "a"}, "`id` cannot hold null"),
        (DDL + "ALTER TABLE items ADD CHECK (id >= 0)", {"id": -1, "name": "a"}, "`id` cannot hold -1"),
        (DDL + "ALTER TABLE items ADD UNIQUE (name)", {"id": -1, "name": "7"}, '`name` cannot hold "7"'),
    ],
)
def test_refused_bulk_load_names_the_record(project, ddl, bad, said):
    records = [{"id": n, "name": str(n)} for n in range(3 * PART_SIZE)]
    records[-10] = bad
    test = scenario({"reply": {"file": "big.json"}})
    project.run(task=SIMPLE, ddl=ddl, files={"big.json": records}, test=test).fails(
        "s::2-json", said, f"record {len(records) - 9} of"
    )


def test_large_file_is_read_whole_and_merged_across_parts(project):
    records = [{"id": n % 30_000, "name": "old" if n < 30_000 else "new", "pad": "x" * 30} for n in range(60_000)]
    test = scenario({"reply": {"file": "big.json"}}, contract={"accepted_values": {"name": ["new"]}}, row_count=30_000)
    project.run(task=SIMPLE, ddl=DDL, files={"big.json": json.dumps(records, indent=1)}, test=test).is_quiet()


@pytest.mark.parametrize("constraint", ["", ", CONSTRAINT ak_items_4_uniq UNIQUE (id)"])
def test_merging(project, constraint):
    records = [
        {"id": n, "name": name} for n, name in [(1, "a"), (None, "x"), (1, "b"), (None, "x"), (1, "c"), (9, "new")]
    ]
    rows = [{"id": 1, "name": "c"}, *[{"id": None}] * 2, {"id": 9, "name": "new", "kept": 5}]
    files = {"nothing.sql": "INSERT INTO items VALUES (9, 'old', 5)"}
    test = scenario(fake(records), stage=IN_POSTGRES, rows=rows)
    project.run(
        route=OWN,
        task=SIMPLE,
        ddl=f"CREATE TABLE items (id int, name text, kept int{constraint})",
        files=files,
        test=test,
    ).is_quiet()


def test_the_constraint_decides_and_pkcols_are_not_updated(project):
    ddl = "CREATE TABLE items (id int, name text, CONSTRAINT ak_items_4_uniq UNIQUE (name))"
    test = scenario(fake([{"id": 1, "name": "a"}, {"id": 2, "name": "a"}]), rows=[{"id": 1}])
    project.run(task=SIMPLE, ddl=ddl, test=test).is_quiet()


def test_sources_and_odd_names(project):
    cols = (
        col("id", "int", "@", "extract"),
        col('"Odd ""name"" 100%"', data="name"),
        col("Order", data="x'; DROP TABLE items", origin="const"),
        col("sum", "raw", "1 + 1 -- two", "const"),
        {"name": "whole", "from": "data", "type": "jsonb"},
    )
    record = {"name": "a", "ids": [7]}
    rows = [{"id": 7, 'Odd "name" 100%': "a", "order": "x'; DROP TABLE items", "sum": 2, "whole": record}]
    project.run(
        route=OWN, task=task(fetch(), load(*cols, extract="ids")), test=scenario(fake([record, {}]), rows=rows)
    ).is_quiet()


@pytest.mark.parametrize(
    ("path", "records", "is_absent"),
    [
        ("a.b", [{"a": {"b": None}}], False),
        ("a.b", [{"a": None}], False),
        ("a.b", [{}, {"a": {"b": 1}}], False),
        ("a.b", [{"a": None}, {"a": {"c": 1}}], True),
        ("a[].b", [{"a": [{"c": 1}]}], True),
        ("a[].b", [{"a": []}], False),
        ("a || b", [{"b": None}], False),
        ("a || b", [{"c": 1}], True),
        ("a || 'none'", [{}], False),
        ("[a, b]", [{"a": 1}], True),
        ("a[].b[]", [{"a": [{"b": 1}]}], False),
    ],
)
def test_path_absent_from_every_record(project, path, records, is_absent):
    test = scenario(fake([{"id": n, **record} for n, record in enumerate(records)]))
    run = project.run(task=task(fetch(), load(col("id", "int"), col("v", data=path))), test=test)
    assert run["s::2-json"] == ("failed" if is_absent else "passed"), run.output
    project.run(test=test | {"contract": {"optional": ["v"]}}).is_green()


def test_loading_nothing_fails_unless_expected(project):
    project.run(task=SIMPLE, test=scenario(fake([]))).fails("s::2-json", "no row was loaded", "min_rows: 0")
    project.run(test=scenario(fake([]), rows=[])).is_green()
    project.run(test=scenario(fake([]), contract={"min_rows": 0})).is_green()
    project.run(test=scenario(fake([TWO[0], 5]))).fails("s::2-json", "record 2 of r.json is a number")


@pytest.mark.parametrize(
    ("contract", "said"),
    [
        ({"min_rows": 4}, "3 rows, fewer than"),
        ({"max_rows": 2}, "3 rows, more than"),
        ({"not_null": ["name"]}, "NULL in 1 of 3 rows\n    {name: null, id: 3}"),
        ({"unique": ["name"]}, "2 rows share 1 value"),
        ({"accepted_values": {"name": ["b"]}}, "in 2 of 3 rows"),
        ({"sql": ["check.sql"]}, "finds 1 violation\n    {odd: 30}"),
        ({"not_null": ["nmae"]}, "did you mean `name`?"),
    ],
)
def test_table_checks(project, contract, said):
    records = [{"id": 1, "name": "a"}, {"id": 2, "name": "a"}, {"id": 3, "name": None}]
    files = {"check.sql": "SELECT id * 10 AS odd FROM {{target_table}} WHERE id > 2"}
    project.run(task=SIMPLE, files=files, test=scenario(fake(records), contract=contract)).fails("s::result", said)
    passing = {"min_rows": 3, "max_rows": 3, "unique": [["id", "name"]], "accepted_values": {"name": ["a"]}}
    project.run(test=scenario(fake(records), contract=passing)).is_quiet()
