import re

import pytest
import yaml
from kit import OWN, SIMPLE, TWO, URL, col, fake, fetch, load, repeat, scenario, task

BY_PARAM = load(col("id", "int", "n", "params"), col("name"), index=True)
NAMED = fake({"name": "x"}, "/items/{n}")
SECOND_MISSING = ({"path": "/items/2", "reply": {"status": 404}}, NAMED)
TOLERANT = task(repeat(1, 2, 3, continue_on_error=True), BY_PARAM)


def route(**alias):
    return {"runner": "haulwork", "shop": {"url": URL, **alias}}


@pytest.mark.parametrize("path", ["/{{ n.__class__.__mro__ }}", "/{{ 9 ** (9 ** 9) }}", "/{{ n.nope }}"])
def test_templates_are_sandboxed(project, path):
    project.run(task=task(repeat(1, path=path)), test=scenario({"reply": {"json": {}}})).fails(
        "s::1-restapi", "cannot fill"
    )


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ({"status": 204}, "it is empty"),
        ({"text": "<html>x"}, "it starts: <html>x"),
        ({"text": "[NaN]"}, "NaN"),
        ({"text": "[1,"}, "cut off"),
    ],
)
def test_reply_that_is_not_json(project, reply, said):
    project.run(task=SIMPLE, test=scenario({"path": "/items", "reply": reply})).fails("s::1-restapi", said)


def test_repeat_stops_at_the_first_failure(project):
    run = project.run(task=task(repeat(1, 2, 3), BY_PARAM), test=scenario(*SECOND_MISSING))
    run.fails("s::1-restapi", "/items/2 got 404", 'params: {"n": 2}', "2 requests")
    assert run["s::2-json"] == "skipped"


@pytest.mark.parametrize("options", [(), ("-W", "error")])
def test_tolerated_params_are_xfail_and_warnings(project, options):
    run = project.run(*options, task=TOLERANT, test=scenario(*SECOND_MISSING, rows=[{"id": 1}, {"id": 3}]))
    assert (run.status, run["s::1-restapi"], run["s::result"]) == (0, "xfailed", "passed")
    run.says("haulwork.yaml:9: HaulworkWarning", "tolerated 1 failed param")
    project.run("--haulwork-strict").fails("s::1-restapi", "404")


def test_declared_failures_must_be_exact(project):
    project.run("--haulwork-strict", task=TOLERANT, test=scenario(*SECOND_MISSING, failed_params=[{"n": 2}])).is_quiet()
    run = project.run(test=scenario(*SECOND_MISSING, failed_params=[{"n": 3}]))
    run.fails("s::result", '- did not fail: {"n": 3}', '+ failed: {"n": 2}')


def test_no_success_is_not_tolerated(project):
    run = project.run(task=TOLERANT, test=scenario({"reply": {"status": 404}}))
    run.fails("s::1-restapi", "no param succeeded")


def test_expected_error_must_match_the_message_not_the_remedy(project):
    test = scenario({"reply": {"status": 404}}, error={"action": 1, "match": "continue_on_error"})
    project.run(task=SIMPLE, test=test).fails("s::1-restapi", "fails, but not with")


def test_repeat_sql_follows_repeat(project):
    action = repeat(1, repeat_sql={"file": "q.sql", "mapping": {"n": 2}})
    files = {"q.sql": "SELECT 'x', g FROM generate_series(5, 6) g; -- done"}
    test = scenario(NAMED, rows=[{"id": 1}, {"id": 5}, {"id": 6}])
    project.run(task=task(action, BY_PARAM), files=files, test=test).is_quiet()
    project.run(files={"q.sql": "SELECT 1"}).fails("s::1-restapi", "takes column 2")
    project.run(files={"q.sql": "\nSELEC 1"}).fails("s::1-restapi", "q.sql:2")
    project.run(files={"q.sql": "SELECT 1, NULL"}).fails("s::1-restapi", "n is null")


def test_index_modes(project):
    actions = (repeat(1), repeat(2, repeat_index={"mode": "override"}), repeat(3), BY_PARAM)
    project.run(task=task(*actions), test=scenario(NAMED, rows=[{"id": 2}, {"id": 3}])).is_quiet()


def test_tests_change_no_real_file(project):
    outside = project.root / "outside"
    index = [{"file": str(outside / "old.json"), "params": {"n": 9}}]
    pointer = {"type": "fs", "dir": str(outside), "file": "old.json"}
    actions = (
        BY_PARAM,
        repeat(1, repeat_index={"mode": "override"}),
        fetch() | {"single_destination": pointer},
        {"do": "filecopy", "origin": pointer},
        load() | {"origin": {"file": "old.json"}},
    )
    project.write(task=task(*actions), files={"/outside/old.json": {"name": "old"}, "unprocessed_files.json": index})
    before = project.write(test=scenario(NAMED, fake(TWO), rows=[{"id": 9}, {"id": 1}, {"id": 2}])).contents()
    project.run().is_quiet()
    assert project.contents() == before


def test_offline_reads_no_real_variable(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "the-real-one")
    test = scenario(fake(TWO, headers={"Authorization": "Bearer stand-in-token"}))
    project.run(route=route(auth={"method": "bearer", "token": "%TOKEN%"}), task=SIMPLE, test=test).is_quiet()


def test_window(project):
    action = fetch(params={"a": "{{ start_timestamp }}", "b": "{{ end_date }}"})
    window = {"start": "2026-07-09T01:00:00+02:00", "end": "2026-07-10"}
    wanted = fake({}, query={"a": "2026-07-08T23:00:00.000000Z", "b": "2026-07-10"})
    project.run(route=OWN, task=task(action), test=scenario(wanted, stage={"window": window})).is_quiet()


def write(method="PUT"):
    return {"do": "restapi", "api_source": {"api": "shop", "path": "/done", "method": method}}


def test_a_write_needs_no_destination_and_no_reply(project):
    replies = [{"text": ""}, {"status": 204}, {"text": "OK"}, {"json": {"id": 1}}]
    test = scenario({"reply": replies}, requests=4)
    project.run(route=OWN, task=task(write(), write("POST"), write("DELETE"), write()), test=test).is_quiet()
    project.run(task=task(write()), test=scenario({"reply": {"text": "<html>"}})).fails("s::1-restapi", "not JSON")
    project.run(test=scenario(fake({"error": "locked"}, "/done"))).fails("s::1-restapi", "[error-reply]")
    project.run(task=task(write("GET"))).fails("definition", "lacks `single_destination`")


def test_replace_takes_only_a_204_for_no_records(project):
    def first_gets(status):
        return scenario({"path": "/items/1", "reply": {"status": status}}, NAMED)

    actions = task(repeat(1, 2, source={"method": "POST"}), BY_PARAM | {"strategy": "replace"})
    project.run(route=OWN, task=actions, test=first_gets(204)).is_quiet()
    project.run(test=first_gets(200)).fails("s::1-restapi", "it is empty")


def test_under_dapu_an_empty_reply_is_a_failed_param(project):
    actions = task(repeat(1, 2, source={"method": "POST"}, continue_on_error=True), BY_PARAM)
    test = scenario({"path": "/items/1", "reply": {"status": 204}}, NAMED, failed_params=[{"n": 1}], row_count=1)
    project.run(task=actions, test=test).is_quiet()


@pytest.mark.parametrize(
    ("body", "records_path", "data"),
    [
        ([[7, "a"], [8, "b"]], None, "value[0]"),
        ({"ids": [7, 8]}, "ids", "value"),
        (7, None, "value"),
        ([{"id": 7}, None], None, "id"),
    ],
)
def test_the_remedy_for_arrays_and_scalars_works_when_pasted(project, body, records_path, data):
    source = {"records_path": records_path} if records_path else {}
    loader = load(col("id", "int", data))
    run = project.run(route=OWN, task=task(fetch(**source), loader), test=scenario(fake(body))).fails("s::2-json")
    pasted = yaml.safe_load(re.search(r"write `(records_path: .*?)` in the", run.output)[1])
    project.run(task=task(fetch(**pasted), loader)).is_quiet()


def test_a_map_of_records_is_told_from_a_record(project):
    test = scenario(fake({"a": TWO[0], "b": TWO[1]}))
    project.run(task=SIMPLE, test=test).fails("s::2-json", "add `extract: '*'` and read `from: extract`")
    cols = (col("id", "int", origin="extract"), col("name", origin="extract"))
    project.run(task=task(fetch(), load(*cols, extract="*"))).is_quiet()


def test_window_filters_reach_the_request(project):
    action = fetch(params={"since": "{{ start_timestamp | shift(days=-2) | epoch }}"})
    test = scenario(fake({}, query={"since": 86400}), stage={"window": {"start": "1970-01-04", "end": "1970-01-05"}})
    project.run(route=OWN, task=task(action), test=test).is_quiet()
    project.run(task=task(fetch(params={"since": "{{ start_date | int }}"}))).fails("s::1-restapi", "`| epoch`")
