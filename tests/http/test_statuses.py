"""Statuses that are neither data nor a plain failure, and what goes over the wire for each runner."""

import pytest
import requests
from kit import CURSOR, OWN, SIMPLE, TWO, URL, col, fake, fetch, load, repeat, reply, scenario, task

LIVE = "--haulwork-live"
PENDING = {"status": 202, "json": []}
MAY_BE_EMPTY = {"min_rows": 0}
SKIPPING = {"skip_status": [404]}


def test_a_202_uses_the_attempts_of_retry(project):
    test = scenario({"reply": [PENDING, {"json": TWO}]}, rows=TWO, requests=2)
    project.run(route=OWN, task=task(fetch(retry=1), load()), test=test).is_quiet()


def test_a_skipped_status_that_may_pass_is_first_retried(project):
    test = scenario({"reply": [{"status": 503}, {"json": TWO}]}, rows=TWO)
    project.run(route=OWN, task=task(fetch(retry=1, skip_status=[503]), load()), test=test).is_quiet()


def test_a_lasting_202_fails(project):
    test = scenario({"reply": PENDING}, contract=MAY_BE_EMPTY)
    project.run(route=OWN, task=task(fetch(retry=2), load()), test=test).fails(
        "s::1-restapi", "3 attempts", "not ready"
    )


def test_dapu_would_load_a_202(project):
    test = scenario({"reply": [PENDING, {"json": TWO}]})
    project.run(task=task(fetch(retry=1), load()), test=test).says("dapu would load that reply")


@pytest.mark.parametrize(
    ("receipt", "source"),
    [
        ({"json": TWO}, {}),
        ({"text": ""}, {}),
        ({"json": {"items": TWO}}, {"records_path": "items", "pagination": CURSOR}),
        ({"text": ""}, {"records_path": "items", "pagination": CURSOR}),
        ({"text": "Accepted"}, {"records_path": "items", "pagination": CURSOR}),
    ],
)
def test_a_202_to_a_write_feeds_no_load_and_is_not_sent_again(project, receipt, source):
    test = scenario({"reply": [{"status": 202, **receipt}, {"json": TWO}]}, contract=MAY_BE_EMPTY)
    run = project.run(route=OWN, task=task(fetch(method="POST", retry=1, **source), load()), test=test)
    run.fails("s::1-restapi", "202 Accepted", "retry_on: [202]").never_says("reply: \n")


@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_write_that_is_redirected_to_a_202_is_not_sent_again(project, api, is_loaded):
    api.routes = {"/items": reply(status=303, Location="/job"), "/job": reply([], 202)}
    writing = fetch(method="POST", retry=1)
    actions = task(writing, load()) if is_loaded else task(writing)
    run = project.run(LIVE, task=actions, test={"live": {"allow": ["POST"]}})
    assert run["live::1-restapi"] == ("failed" if is_loaded else "passed"), run.output
    assert [request.method for request in api.seen] == ["POST", "GET"]


def test_a_reply_that_is_loaded_only_as_a_copy_in_another_task_may_be_no_202(project):
    copying = {"do": "filecopy", "origin": {"file": "r.json"}, "destination": {"file": "copy.json"}}
    test = scenario({"reply": PENDING})
    project.run(route=OWN, task=task(fetch(method="POST"), copying), test=test).never_says("202 Accepted")
    child = task(load(origin={"file": "copy.json", "dir": "shop.public.items"}), depends=["shop.public.items"])
    project.run(files={"/routes/shop/public/lines/haulwork.yaml": child}).fails("s::1-restapi", "202 Accepted")


def test_a_write_may_be_sent_again_until_its_data_is_ready(project):
    test = scenario({"reply": [PENDING, {"json": TWO}]}, rows=TWO)
    project.run(route=OWN, task=task(fetch(method="POST", retry=1, retry_on=[202]), load()), test=test).is_quiet()


def test_a_write_that_loads_nothing_may_be_accepted(project):
    project.run(route=OWN, task=task(fetch(method="POST")), test=scenario({"reply": PENDING})).is_quiet()


@pytest.mark.parametrize(("header", "said"), [("901", "wait 901 s"), ("Fri, 01 Jan 2038 00:00:00 GMT", "2038-01-01")])
def test_a_long_retry_after_stops_every_request(project, api, header, said):
    api.routes["*"] = reply(status=429, Retry_After=header)
    actions = task(repeat(1, 2, source={"retry": 3}, continue_on_error=True), load(index=True))
    project.run(LIVE, task=actions).fails("live::1-restapi", said)
    assert len(api.seen) == 1


@pytest.mark.parametrize("source", [SKIPPING, SKIPPING | {"pagination": CURSOR, "records_path": "items"}])
def test_a_skipped_status_gives_no_row_and_leaves_the_read_whole(project, source):
    found = {"items": TWO} if "pagination" in source else TWO
    actions = task(repeat(1, 2, source=source), load(index=True, strategy="replace"))
    test = scenario(fake(found, "/items/1"), {"reply": {"status": 404}}, rows=TWO, failed_params=[])
    project.run(route=OWN, task=actions, test=test).is_quiet().says("1 of 2 requests found no record")


def test_a_later_page_is_never_skipped(project):
    action = fetch(records_path="items", pagination=CURSOR, **SKIPPING)
    test = scenario({"reply": [{"json": {"items": TWO, "next": "a"}}, {"status": 404}]})
    project.run(route=OWN, task=task(action, load()), test=test).fails("s::1-restapi", "got 404")


def test_skipping_every_request_loads_no_row(project):
    test = scenario({"reply": {"status": 404}})
    project.run(route=OWN, task=task(fetch(**SKIPPING), load()), test=test).fails("s::2-json", "no row was loaded")


@pytest.mark.parametrize(
    ("route", "contract", "said"),
    [
        (OWN, MAY_BE_EMPTY, None),
        (OWN, None, "set `contract.min_rows: 0`"),
        ({"shop": {"url": URL}}, MAY_BE_EMPTY, "[dapu-repeat-sql]"),
    ],
)
def test_a_repeat_sql_that_finds_nothing(project, route, contract, said):
    action = repeat(repeat_sql={"file": "ids.sql", "mapping": {"n": 1}})
    del action["repeat"]
    actions = task(action, load(col("id", "int"), col("name"), index=True))
    test = scenario(contract=contract, requests=0)
    run = project.run(route=route, task=actions, test=test, files={"ids.sql": "SELECT 1 WHERE false"})
    if said:
        run.fails("s::1-restapi", said)
    else:
        run.is_green().says("nothing was asked for")


@pytest.mark.parametrize("params", [{"f": "a b+c", "tags[]": ["õ", "~*"]}, "f=a b&g=[1]"])
def test_under_dapu_a_request_is_what_requests_sends(project, api, params):
    api.routes["*"] = reply(TWO)
    project.run(LIVE, route={"shop": {"url": api.url}}, task=task(fetch("/my items", params=params), load())).is_green()
    requests.get(f"{api.url}/my items", params, timeout=60)
    ours, dapus = ((seen.target, dict(seen.headers)) for seen in api.seen)
    assert ours == dapus


def test_a_space_is_percent_encoded_in_a_query_and_a_plus_in_a_form(project, api):
    api.routes["/items"] = [reply({"items": TWO, "next": "c d"}), reply({"items": []})]
    action = fetch(params={"f": "a b+"}, method="POST", body={"q": "e f"}, records_path="items", pagination=CURSOR)
    project.run(LIVE, task=task(action, SIMPLE["actions"][1]), test={"live": {"allow": ["POST"]}}).is_green()
    assert (api.seen[1].target, api.seen[1].body) == ("/items?f=a%20b%2B&cursor=c%20d", b"q=e+f")
