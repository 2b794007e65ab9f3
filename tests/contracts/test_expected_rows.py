import pytest
from kit import SIMPLE, TWO, col, fake, fetch, load, scenario, task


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


def test_many_rows_are_compared_in_any_order(project):
    records = [{"id": n, "name": f"n{n}"} for n in range(2500)]
    test = scenario({"reply": {"file": "reply.json"}}, rows="rows.json")
    project.run(task=SIMPLE, test=test, files={"reply.json": records, "rows.json": records[::-1]}).is_green()
    rows = [{"id": 2499, "name": "other"}, *records[1:2499], records[1]]
    run = project.run(files={"rows.json": rows}).fails("s::result", 'expected "other", found "n2499"')
    run.says('- missing {id: 1, name: "n1"}', '+ extra   {id: 0, name: "n0"}')


@pytest.mark.parametrize(("text", "said"), [('[{"id": 1}, 2]', "not a list of rows"), ('[\n{"id": }]', "rows.json:2")])
def test_a_bad_file_of_rows(project, text, said):
    test = scenario(fake(TWO), rows="rows.json")
    project.run(task=SIMPLE, test=test, files={"rows.json": text}).fails("definition", said)


def test_a_csv_cell_holds_json_or_an_array(project):
    action = load(col("id", "int"), col("tags", "text[]"), col("more", "jsonb"))
    records = [{"id": 1, "tags": ["a", None], "more": {"n": 1}}, {"id": 2, "tags": ["b", None], "more": "plain"}]
    text = 'id;tags;more\n1;"[""a"", null]";"{""n"": 1}"\n2;{b,NULL};plain\n'
    test = scenario(fake(records), rows="rows.csv")
    project.run(task=task(fetch(), action), test=test, files={"rows.csv": text}).is_green()
    project.run(files={"rows.csv": text.replace("{b,", "{c,")}).fails("s::result", "rows.csv:3", "~ changed {id: 2}")
