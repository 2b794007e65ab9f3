import json

import pytest
import yaml
from kit import OWN, SIMPLE, TWO, col, fake, fetch, load, scenario, task

UPDATE = "--haulwork-update"
HEAD = """# why
scenarios:
  s:
    fakes: [{reply: {json: [{id: 1, name: Kettle}, {id: 2, name: "no"}]}}]
    expect:
"""


def updated(project, name="haulwork.test.yaml", **files):
    run = project.run(UPDATE, **{"route": OWN, "task": SIMPLE, **files}).is_green()
    project.run("--haulwork-strict").is_green()
    return run, (project.task_dir / name).read_bytes().decode()


def test_inline_rows_keep_their_columns_and_comments(project):
    rows = """      rows:  # all
        # the first
        - id: 1
          name: Pan  # renamed
        - {id: 7, name: "#7"}  # gone
        - {id: 8}
      requests: 1  # no retry
"""
    run, text = updated(project, test=HEAD + rows)
    run.says("updated the rows of s in", 'name: was "Pan", now "Kettle"', "- missing {id: 8}", "+ extra")
    new = rows.replace("Pan", "Kettle").replace('- {id: 7, name: "#7"}  ', "").replace("id: 8", 'id: 2, name: "no"')
    assert text == HEAD + new


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("rows.csv", "name;id\r\nPan;1\r\n", "name;id\r\nKettle;1\r\nno;2\r\n"),
        ("rows.csv", "id\n", "id\n1\n2\n"),
        ("rows.json", '[{"id": 2}, {"id": 3}]', '[\n  {"id": 2},\n  {"id": 1}\n]\n'),
        ("rows.json", "[]", '[\n  {"id": 1, "name": "Kettle"},\n  {"id": 2, "name": "no"}\n]\n'),
        ("rows.yaml", "# all\n- id: 2  # two\n", "# all\n- id: 2  # two\n- {id: 1}\n"),
    ],
)
def test_rows_in_a_file(project, name, old, new):
    assert updated(project, name, test=f"{HEAD}      rows: {name}\n", files={name: old})[1] == new


def test_empty_rows_get_the_columns_that_do_not_vary(project):
    shadow = task({"do": "shadow", "input": "q.sql"})
    files = {"q.sql": "SELECT 1.50 AS price, date '2020-01-02' AS day, ARRAY[1] AS list, now() AS loaded"}
    _, text = updated(project, task=shadow, test="scenarios:\n  s:\n    expect:\n      rows: []  # all\n", files=files)
    assert text.endswith('rows:  # all\n        - {price: 1.50, day: "2020-01-02", list: [1]}\n')


@pytest.mark.parametrize(
    ("test", "outcome", "words"),
    [
        (scenario(fake(TWO), rows=[{"id": 1}, {"id": 2}]), "passed", "1 task"),
        (scenario(fake(TWO), rows=[{"id": 9}], contract={"min_rows": 3}), "failed", "min_rows"),
        (scenario(fake(TWO), rows=[{"id": 9}], stage={"marks": [{"xfail": "known"}]}), "xfailed", "known"),
        (f"x-rows: &rows [{{id: 9}}]\n{HEAD}      rows: *rows\n", "failed", "a YAML anchor or alias"),
    ],
)
def test_nothing_is_written(project, test, outcome, words):
    before = project.write(route=OWN, task=SIMPLE, test=test).contents()
    run = project.run(UPDATE).says(words)
    assert run["s::result"] == outcome
    assert project.contents() == before


def test_rows_of_a_read_that_was_cut_short_are_not_accepted(project):
    definition = task(fetch(pagination={"type": "page_number", "max_pages": 1}), load())
    before = project.write(route=OWN, task=definition, test=scenario(fake(TWO), rows=[{"id": 9}])).contents()
    project.run(UPDATE).fails("s::result", "not updated, because the read of shop.public.items was cut short")
    assert project.contents() == before
    project.run(UPDATE, test=scenario(fake(TWO), rows=TWO)).is_green().says("[paging-cut-short]")


@pytest.mark.parametrize("target", ["routes", "routes/shop/public/mart"])
def test_rows_made_from_a_given_read_that_was_cut_short_are_not_accepted(project, target):
    mart = {
        "haulwork.yaml": task({"do": "shadow", "input": "q.sql"}, depends=["shop.public.items"]),
        "q.sql": "SELECT count(*) AS n FROM public.items",
        "haulwork.test.yaml": scenario(stage={"given": ["shop.public.items"]}, rows=[{"n": 9}]),
    }
    files = {f"/routes/shop/public/mart/{name}": content for name, content in mart.items()}
    definition = task(fetch(pagination={"type": "page_number", "max_pages": 1}), load())
    before = project.write(route=OWN, task=definition, test=scenario(fake(TWO)), files=files).contents()
    run = project.run(UPDATE, target=target)
    run.fails("mart/haulwork.yaml::s::result", "not updated, because the read of shop.public.items was cut short")
    assert project.contents() == before
    ignoring = scenario(fake(TWO)) | {"ignore": ["paging-cut-short"]}
    project.run(UPDATE, target=target, test=ignoring).is_green().says("n: was 9, now 2")


def test_a_refused_update_does_not_advise_an_update(project):
    run = project.run(UPDATE, task=SIMPLE, test=scenario(fake(TWO), contract={"max_rows": 1}, rows=[{"id": 9}]))
    run.fails("s::result", "not updated, because the table fails its other checks").never_says(f"run {UPDATE}")


@pytest.mark.parametrize("column", ["name", "password"])
def test_hidden_value_is_not_written(project, column):
    secret = "Zx81kQ0pLm44Tt7Rw"
    route = {**OWN, "shop": {**OWN["shop"], "auth": {"method": "bearer", "token": "%KEY%"}}}
    stage = {"env": {"KEY": secret if column == "name" else "another-value"}}
    test = scenario(fake([{"id": 1, column: secret}]), stage=stage, rows=[{"id": 1, column: "old"}])
    before = project.write(route=route, task=task(fetch(), load(col("id", "int"), col(column))), test=test).contents()
    project.run(UPDATE).fails("s::result", f"`{column}` holds a secret or personal value").never_says(secret)
    assert project.contents() == before


def test_scenarios_that_share_a_file_must_agree(project):
    scenarios = {
        name: {"fakes": [fake(rows)], "expect": {"rows": "r.csv"}}
        for name, rows in {"a": TWO, "b": TWO, "c": TWO[:1]}.items()
    }
    run = project.run(UPDATE, task=SIMPLE, test={"scenarios": scenarios}, files={"r.csv": "id\n9\n"})
    assert (run["a::result"], run["b::result"], run["c::result"]) == ("passed", "passed", "failed")


def test_workers_update_one_file_and_only_what_is_selected(project):
    scenarios = {name: {"fakes": [fake(TWO)], "expect": {"rows": [{"id": 9}]}} for name in ("a", "b", "c", "unpicked")}
    run = project.run(UPDATE, "-n", "2", "-k", "not unpicked", task=SIMPLE, test={"scenarios": scenarios})
    run.is_green().says("rows of a in", "rows of b in", "rows of c in")
    written = yaml.safe_load((project.task_dir / "haulwork.test.yaml").read_text())["scenarios"]
    assert [json.dumps(one["expect"]["rows"]) for one in written.values()] == ['[{"id": 1}, {"id": 2}]'] * 3 + [
        '[{"id": 9}]'
    ]


def test_first_rows_get_the_columns_that_sql_fills_after_a_load(project):
    ddl = """CREATE TABLE public.items (id int PRIMARY KEY, name text, loud text, total int DEFAULT 0,
        number serial, at timestamptz DEFAULT now(), seen date, uid uuid, loaded_by text DEFAULT current_user)"""
    sql = "UPDATE public.items SET loud = upper(name), uid = gen_random_uuid(), total = 7, seen = current_date"
    files = {"q.sql": sql}
    actions = task(fetch(), load(), {"do": "runsql", "file": "q.sql"})
    run, text = updated(project, task=actions, ddl=ddl, files=files, test=HEAD + "      rows: []\n")
    assert "- {id: 1, name: Kettle, loud: KETTLE, total: 7}" in text
    run.says("left out number, at, seen, uid")
