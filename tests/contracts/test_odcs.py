"""Holding a task's table to an ODCS contract."""

import subprocess
import sys

import pytest
from kit import DDL, OWN, SIMPLE, col, fake, fetch, load, scenario, task

RECORDS = [{"id": 1, "name": "ab"}, {"id": 2, "name": "ab"}, {"id": 3, "name": None}, {"id": 4, "name": ""}]
HEAD = "apiVersion: {}\nkind: DataContract\nid: items\nversion: 1.0.0\nstatus: active\nschema:\n- name: items\n"
NAMED = {"odcs": "items.odcs.yaml"}


def odcs(*properties, quality=(), version="v3.1.0"):
    """The first property is on line 9."""
    lines = ["  properties:", *(f"  - {{{text}}}" for text in properties)]
    if quality:
        lines += ["  quality:", *(f"  - {{{text}}}" for text in quality)]
    return {"items.odcs.yaml": HEAD.format(version) + "\n".join(lines)}


def run(project, files, *arguments, **more):
    return project.run(*arguments, task=SIMPLE, test=scenario(fake(RECORDS), contract=NAMED), files=files, **more)


@pytest.mark.parametrize("ddl", [{}, {"ddl": DDL}], ids=["in the process", "in PostgreSQL"])
def test_each_rule_fails_at_its_line(project, ddl):
    broken = odcs(
        "name: name, required: true",
        "name: name, unique: true",
        "name: name, logicalType: string, logicalTypeOptions: {minLength: 1}",
        "name: name, logicalType: string, logicalTypeOptions: {pattern: '^a'}",
        "name: key, physicalName: id, logicalType: integer, logicalTypeOptions: {exclusiveMaximum: 3}",
        "name: name, quality: [{metric: missingValues, arguments: {missingValues: ['']}, "
        "mustBeLessThan: 50, unit: '%'}]",
        "name: name, quality: [{metric: invalidValues, arguments: {validValues: [ab]}, mustBe: 0}]",
        quality=[
            "metric: rowCount, mustBeBetween: [5, 9]",
            "type: sql, query: 'SELECT max(id) FROM {object}', mustBeLessThan: 4",
            "metric: duplicateValues, arguments: {properties: [name]}, mustBe: 0, severity: warning",
        ],
    )
    run(project, broken, **ddl).fails(
        "s::result",
        "items.odcs.yaml:9: `name` is NULL in 1 of 4 rows\n    {name: null, id: 3}",
        "items.odcs.yaml:10: `name` is not unique: 2 rows share 1 value",
        "items.odcs.yaml:11: `name` breaks `minLength: 1` in 1 of 4 rows",
        "items.odcs.yaml:12: `name` does not match ^a in 1 of 4 rows",
        "items.odcs.yaml:13: `id` breaks `exclusiveMaximum: 3` in 2 of 4 rows",
        'items.odcs.yaml:14: `name` is NULL or one of [""] in 2 of 4 rows, which breaks `mustBeLessThan: 50` percent',
        'items.odcs.yaml:15: `name` is outside ["ab"] in 1 of 4 rows',
        "items.odcs.yaml:17: the table has 4 rows, which breaks `mustBeBetween: [5, 9]`",
        "items.odcs.yaml:18: the query gives 4, which breaks `mustBeLessThan: 4`",
        "items.odcs.yaml:19: HaulworkWarning: `name` is not unique",
    )
    sound = odcs(
        "name: id, logicalType: integer, primaryKey: true, logicalTypeOptions: {minimum: 1, maximum: 4, format: u8}",
        "name: name, primaryKey: false, quality: [{metric: nullValues, mustBeLessOrEqualTo: 25, unit: percent}]",
        quality=[
            "metric: rowCount, mustBeBetween: [1, 4]",
            "type: sql, query: 'SELECT count(*) FROM items', mustBe: 4",
        ],
    )
    run(project, sound).is_quiet()


def test_a_composite_primary_key_is_unique_as_a_whole(project):
    files = odcs("name: id, primaryKey: true", "name: name, primaryKey: true")
    run(project, files).fails("s::result", "`name` is NULL").never_says("not unique")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("RENAME name TO title", "items.odcs.yaml:10: the table has no column `name`"),
        ("ALTER id TYPE text", "items.odcs.yaml:9: `id` is text, but the contract has `logicalType: integer`"),
        ("ALTER name TYPE varchar(9)", ":10: `name` is character varying(9), but the contract has `physicalType: VARC"),
    ],
)
def test_a_breaking_change_fails_even_on_made_up_rows(project, change, said):
    files = odcs("name: id, logicalType: integer, physicalType: int4", "name: name, physicalType: VARCHAR(8)")
    only_id = task(fetch(), load(col("id", "int")))
    project.run(route=OWN, task=only_id, ddl=DDL, test={"contract": NAMED}, files=files).is_quiet()
    project.run(files={"ver/002.sql": f"ALTER TABLE items {change}"}).fails("synthetic::result", said)


def test_a_required_column_that_nothing_fills_fails_on_made_up_rows(project):
    project.write(route=OWN, task=task(fetch(), load(col("id", "int"))), test={"contract": NAMED})
    project.run(ddl=DDL, files=odcs("name: name, required: true")).fails(
        "synthetic::result", "add the column to `cols`"
    )
    computed = DDL.replace("varchar(8)", "text GENERATED ALWAYS AS (CASE id WHEN -1 THEN 'a' END) STORED")
    project.run(ddl=computed).skips("synthetic::result", "made-up data")


def test_made_up_rows_break_no_rule(project):
    files = odcs("name: name, enum: [{value: Kettle}]", version="v3.2.0")
    project.run(task=SIMPLE, test={"contract": NAMED}, files=files).skips("synthetic::result", "made-up data")


def test_what_cannot_be_checked_is_said(project):
    files = odcs(
        "name: id, physicalType: NUMBER, relationships: [{to: orders.id}]",
        r"name: name, logicalType: string, logicalTypeOptions: {format: email, pattern: '\p{L}'}",
        quality=["type: custom, engine: soda, implementation: x"],
    )
    run(project, files, ddl=DDL).is_green().says(
        ":9: HaulworkWarning: this is not checked: PostgreSQL has no type `NUMBER` [unchecked]",
        "`orders` is the table of no task",
        "`format: email` has no fixed meaning",
        r"\p is not supported",
        ":12: HaulworkWarning: this is not checked: the rule is neither a library metric nor SQL",
    )
    project.run(test={**scenario(fake(RECORDS), contract=NAMED), "ignore": ["unchecked"]}).is_quiet()


def test_the_spelling_of_version_3_0_is_read(project):
    files = odcs(
        "name: id, logicalType: integer, logicalTypeOptions: {minimum: 1, exclusiveMinimum: true, minLength: x}",
        "name: name, logicalType: string, quality: [{rule: duplicateCount, mustBe: 0}, {rule: ownIdea}]",
        version="v3.0.2",
    )
    run(project, files).fails(
        "s::result", "`exclusiveMinimum: 1` in 1 of", "not unique", "`ownIdea` is not a metric", "no key `minLength`"
    )


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (
            odcs("name: id, requird: true"),
            ":9: ODCS has no key `requird` here [bad-schema]\n    fix: did you mean `req",
        ),
        (odcs("name: id, logicalType: int"), ":9: in ODCS, `logicalType` cannot be `int`"),
        (odcs("name: 5"), ":9: in ODCS, `name` is a number, not text [bad-schema]\n    fix: put quotes around it"),
        (odcs("logicalType: integer"), ":9: in ODCS, item 1 of `properties` lacks `name`"),
        (odcs("name: id, relationships: [{to: 5}]"), ':9: in ODCS, `to` is not valid: 5 is not of type "string"'),
        (odcs("name: id", quality=["metric: rowCount"]), ":11: a quality rule needs exactly one comparison"),
        (odcs("name: id", version="v2.2.2"), ":1: the file is not a contract in the Open Data Contract Standard 3"),
        ({"items.odcs.yaml": HEAD.format("v3.1.0") + "  physicalName: things"}, "no object for the table public.items"),
        ({}, "there is no file"),
    ],
)
def test_a_wrong_file_fails_the_definition(project, files, said):
    run(project, files).fails("definition", said)


def test_pydantic_is_not_imported(project):
    check = "import sys\ndef pytest_unconfigure():\n    print('pydantic' in sys.modules)"
    project.write(task=SIMPLE, test={"contract": NAMED}, files={**odcs("name: id"), "/conftest.py": check})
    done = subprocess.run([sys.executable, "-m", "pytest", "routes"], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("False\n")


def test_a_query_sees_the_scenarios_time_and_gives_one_number(project):
    test = scenario(fake(RECORDS), contract=NAMED, stage={"now": "2020-03-02T02:00:00Z"})
    year = "type: sql, query: 'SELECT extract(year FROM now())', mustBe: 2020"
    project.run(task=SIMPLE, ddl=DDL, test=test, files=odcs("name: id", quality=[year])).is_green()
    many = "type: sql, query: 'SELECT generate_series(1, 9)', mustBe: 1"
    project.run(files=odcs("name: id", quality=[many])).fails("s::result", "gives 9 rows of 1 column, not one number")


def test_a_check_that_does_not_suit_its_column_is_unchecked(project):
    files = odcs("name: id, physicalType: int4", "name: tags, logicalType: array, logicalTypeOptions: {minItems: 1}")
    action = load(col("id", "int"), col("tags", "jsonb"))
    test = scenario(fake([{"id": 1, "tags": []}]), contract=NAMED)
    result = project.run(task=task(fetch(), action), test=test, files=files).is_green()
    result.says("no ver/ file gives the column's type", "it needs an array, and `tags` has another type")
