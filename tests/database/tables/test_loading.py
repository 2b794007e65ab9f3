import json

import pytest
from kit import DDL, OWN, SIMPLE, TWO, col, fake, fetch, load, repeat, scenario, task

from pytest_haulwork.actions.replies.files import PART_SIZE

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
        ("timestamp", '"2026-01-02T10:00:00.1234567"', "2026-01-02 10:00:00.123457"),
        ("timestamptz", '"9999-12-31T23:59:59.9999999Z"', "10000-01-01 00:00:00+00"),
        ("timestamptz", '"0001-01-01T00:00:00+02:00"', "0001-12-31 22:00:00+00 BC"),
        ("time", '"23:59:59.9999999"', '"24:00:00"'),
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
    project.run(task=SIMPLE, ddl=DDL, files={"big.json": json.dumps(records, indent=1)}, test=test).is_green()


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
    ).is_green()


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


@pytest.mark.parametrize("ddl", [None, "CREATE TABLE items (id int PRIMARY KEY, doc jsonb, zip text, note text)"])
def test_a_large_file_gives_the_same_values_after_its_first_part(project, ddl):
    """From then on only the fields that are read are decoded."""
    documents = [{"zip": "\t\\N", "n": [1.5, None]}, None, "null", {"zip": 1}]
    records = [{"id": n, "doc": documents[n % 4], "place": documents[n % 3], "pad": "x" * 400} for n in range(3000)]
    records[-1]["note"] = "late"
    del records[-2]["doc"]
    zips = ["\t\\N", None, None]
    rows = [{"id": r["id"], "doc": r.get("doc"), "zip": zips[r["id"] % 3], "note": r.get("note")} for r in records]
    cols = (col("id", "int"), col("doc", "jsonb"), col("zip", data="place.zip"), col("note"))
    test = scenario({"reply": {"file": "big.json"}}, contract={"optional": ["note"]}, rows="rows.json")
    project.write(route=OWN, task=task(fetch(), load(*cols)), test=test, files={"rows.json": rows})
    if ddl:
        project.write(ddl=ddl)
    project.run(files={"big.json": records}).is_quiet()
    project.run(files={"big.json": json.dumps(records, indent=1)}).is_quiet()
    project.run(files={"big.json": [*records, [7]]}).fails("s::2-json", "record 3001 of r.json is a list")


def test_later_replies_of_a_large_load_may_be_single_objects(project):
    first = [{"id": n, "a-b": {"c": 0.5}} for n in range(PART_SIZE)]
    last = {"id": -1, "a-b": {"c": 1.10}}
    cols = (col("id", "int"), col("c", "decimal", '"a-b".c'), col("ab", "jsonb", '"a-b"'), col("n", origin="params"))
    check = "SELECT 1 FROM items WHERE id = -1 HAVING count(*) FILTER (WHERE c = 1.1 AND ab -> 'c' = '1.1') <> 1"
    fakes = ({"path": "/items/1", "reply": {"file": "first.json"}}, fake(last, "/items/2"))
    test = scenario(*fakes, contract={"sql": ["check.sql"]}, row_count=PART_SIZE + 1)
    files = {"first.json": first, "check.sql": check}
    project.run(task=task(repeat(1, 2), load(*cols, index=True)), test=test, files=files).is_quiet()
