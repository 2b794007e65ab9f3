"""A task that loads another task's reply is held to that task's recording and schema."""

import json

import pytest
from kit import col, fetch, load, reply, task

LIVE, RECORD, STRICT = "--haulwork-live", "--haulwork-record", "--haulwork-strict"
LINES = "lines/haulwork.yaml::live::1-json"
LINES_FOLDER = "/routes/shop/public/lines/"
COPY = {"do": "filecopy", "origin": {"file": "r.json"}, "destination": {"file": "lines.json"}}
COLS = [col("id", "int"), *(col(name, origin="extract") for name in ("sku", "note", "coupon"))]
COLS.append(col("grams", "int", origin="extract"))


def orders(first=1, coupon=True, **changed):
    records = []
    for number in range(first, first + 6):
        line = {"sku": "a", "note": f"note {number}", "grams": number * 3}
        line |= {"coupon": "SPRING"} if coupon and number == first else {}
        line |= {name: change(line[name]) for name, change in changed.items()}
        records.append({"id": number, "name": "order", "lines": [line]})
    return reply(records)


@pytest.fixture(autouse=True)
def recorded(project, api):
    api.routes["/items"] = orders()
    child = load(
        *COLS, extract="lines", pkcols=["id", "sku"], origin={"file": "lines.json", "dir": "shop.public.items"}
    )
    files = {LINES_FOLDER + "haulwork.yaml": task(child, depends=["shop.public.items"])}
    project.run(RECORD, task=task(fetch(), COPY, load()), files=files).is_green()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"note": lambda _: None}, "[null-drift]"),
        ({"note": lambda note: {"text": note}}, "`lines[].note` was text and is now an object"),
        ({"grams": lambda grams: grams * 1000}, "1,000 times as much"),
    ],
)
def test_a_live_run_finds_its_drift(project, api, change, said):
    api.routes["/items"] = orders(**change)
    project.run(LIVE, STRICT).fails(LINES, said, "the replies of shop.public.items")


def test_other_records_without_a_sparse_field_are_no_drift(project, api):
    api.routes["/items"] = orders(first=7, coupon=False)
    project.run(LIVE, STRICT).is_quiet()


def test_only_recording_the_other_task_accepts_a_change(project, api):
    api.routes["/items"] = orders(note=lambda note: {"text": note})
    project.run(RECORD, target="routes/shop/public/lines").fails(LINES, "[field-drift]")
    project.run(RECORD).is_green()
    project.run(LIVE).is_green().never_says("field-drift")


def test_a_night_does_not_blank_its_values(api, haulwork, database_url):
    assert haulwork("run", "routes", "--db", database_url)[0] == 0
    api.routes["/items"] = orders(note=lambda _: None)
    status, said = haulwork("run", "routes", "--db", database_url)
    assert status == 1
    assert "[null-drift]" in said


def test_the_pact_asks_for_its_fields(haulwork):
    [interaction] = json.loads(haulwork("pact", "shop.public.items")[1])["interactions"]
    assert interaction["response"]["body"] == [
        {"id": 1, "name": "text", "lines": [{"sku": "text", "note": "text", "grams": 1}]}
    ]


def test_the_recording_hides_what_it_lists(project, api):
    api.routes["/items"] = orders(note=lambda note: f"Zelda's {note}")
    project.run(RECORD, files={LINES_FOLDER + "haulwork.test.yaml": {"live": {"redact": ["note"]}}}).is_green()
    assert "Zelda" not in str(project.contents())
    project.run(STRICT).is_quiet()
    project.run(LIVE, STRICT).is_quiet()


def test_its_rows_are_as_real_as_the_recording(project):
    project.run().is_quiet().says("2 tasks tested on real data")
    mart = task({"do": "shadow", "input": "q.sql"}, depends=["shop.public.lines"])
    files = {"/routes/shop/public/mart/haulwork.yaml": mart}
    run = project.run(files=files | {"/routes/shop/public/mart/q.sql": "SELECT sku::int FROM public.lines"})
    run.fails("mart/haulwork.yaml::synthetic::1-shadow", "invalid input syntax")


def test_its_contract_is_judged_on_the_recorded_rows(project):
    files = {LINES_FOLDER + "haulwork.test.yaml": {"contract": {"not_null": ["coupon"]}}}
    project.run(files=files).fails("lines/haulwork.yaml::synthetic::result", "coupon")


def with_schema(*line_fields):
    line = {"type": "object", "properties": {name: {} for name in line_fields}}
    order = {"type": "object", "properties": {"id": {}, "name": {}, "lines": {"type": "array", "items": line}}}
    return {"contract": {"response_schema": {"type": "array", "items": order}}}


def test_its_paths_are_held_to_the_schema(project):
    project.run(test=with_schema("sku", "note", "coupon", "grams")).is_quiet()
    run = project.run(STRICT, test=with_schema("sku", "note", "coupon", "gram"))
    run.fails("items/haulwork.yaml::definition", "lines/haulwork.yaml:", "`grams`", "[path-not-in-schema]")
    project.run(STRICT, files={LINES_FOLDER + "haulwork.test.yaml": {"ignore": ["path-not-in-schema"]}}).is_quiet()


def test_a_made_up_reply_has_its_fields(project):
    next(project.pytester.path.rglob("haulwork.recorded.yaml")).unlink()
    project.run(STRICT).is_quiet().says("2 tasks met only made-up data")


@pytest.mark.parametrize("test", [{"live": {"redact": ["notte"]}}, "live: {redact: [note]"], ids=["typo", "no YAML"])
def test_nothing_is_recorded_while_its_list_of_hidden_fields_is_wrong(project, api, test):
    api.routes["/items"] = orders(note=lambda note: f"Zelda's {note}")
    project.run(RECORD, files={LINES_FOLDER + "haulwork.test.yaml": test}).says("nothing was recorded")
    assert "Zelda" not in str(project.contents())


def test_what_it_keeps_stays_hidden_in_the_other_tasks_recording(project, api):
    api.routes["/items"] = reply([{"id": 1, "name": "a", "email": "mari@gmail.com", "lines": [{"sku": "a"}]}])
    kept = {"live": {"keep": ["email"]}, "contract": {"optional": ["note", "coupon", "grams"]}}
    project.run(RECORD, files={LINES_FOLDER + "haulwork.test.yaml": kept}).says("redacted in the recording")
    assert "mari@gmail.com" not in str(project.contents())


def test_a_stand_in_is_not_blamed_on_it(project, api):
    ddl = """CREATE TABLE public.lines (id int, sku text, note text CHECK (note LIKE 'note %'), coupon text, grams int,
        CONSTRAINT ak_lines_4_uniq UNIQUE (id, sku))"""
    files = {LINES_FOLDER + "haulwork.test.yaml": {"live": {"redact": ["note"]}}, LINES_FOLDER + "ver/001.sql": ddl}
    project.run(RECORD, files=files).is_green()
    project.run().skips("lines/haulwork.yaml::synthetic::1-json", "made-up data may be to blame")


def test_its_bad_path_does_not_stop_the_other_task(project, haulwork, database_url):
    broken = load(col("price", data="unit-price"), origin={"file": "lines.json", "dir": "shop.public.items"})
    project.write({LINES_FOLDER + "haulwork.yaml": task(broken, depends=["shop.public.items"])})
    assert haulwork("run", "routes/shop/public/items", "--db", database_url)[0] == 0
