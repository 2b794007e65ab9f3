import pytest
from kit import OWN, SIMPLE, TWO, col, fake, fetch, load, scenario, task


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
