import pytest
from kit import OWN, SIMPLE, TWO, URL, col, fake, fetch, load, repeat, scenario, task

BY_PARAM = load(col("id", "int", "n", "params"), col("name"), index=True)
NAMED = fake({"name": "x"}, "/items/{n}")
SECOND_MISSING = ({"path": "/items/2", "reply": {"status": 404}}, NAMED)
TOLERANT = task(repeat(1, 2, 3, continue_on_error=True), BY_PARAM)


def route(**alias):
    return {"runner": "haulwork", "shop": {"url": URL, **alias}}


@pytest.mark.parametrize(
    ("auth", "header"),
    [
        ({"method": "public", "token": "%T%"}, None),
        ({"method": "none"}, None),
        ({"method": "basic", "username": "%U%", "password": "%T%"}, "Basic dTpzZWNyZXQ="),
        *(
            ({"method": method, "token": "%T%"}, "Bearer secret")
            for method in ("bearer", "token", "bearer_token", "Bearer")
        ),
    ],
)
def test_auth_spellings(project, auth, header):
    test = scenario(fake(TWO, headers={"Authorization": header}), stage={"env": {"U": "u", "T": "secret"}}, row_count=2)
    project.run(route={"shop": {"url": URL, "auth": auth}}, task=SIMPLE, test=test).is_quiet()


def test_action_replaces_params_and_merges_headers(project):
    alias = route(params={"old": 1}, headers={"A": "alias", "B": "alias"}, method="POST")
    action = fetch(params={"new": [1, 2], "none": None}, headers={"b": "action"})
    wanted = fake(
        TWO, method="POST", query={"old": None, "none": None, "new": [1, 2]}, headers={"A": "alias", "B": "action"}
    )
    project.run(route=alias, task=task(action), test=scenario(wanted)).is_quiet()


@pytest.mark.parametrize(
    ("path", "value", "sent"),
    [
        ("/a/{{ n }}", "x/y z?#%41", "/v1/a/x%2Fy%20z%3F%23%2541"),
        ("/a/{{ n }}/b", "..", "/v1/a/%2E%2E/b"),
        ("/a/{{ n | safe }}", "x/y", "/v1/a/x/y"),
        ("/a/{{ n | urlencode }}", "x y", "/v1/a/x%20y"),
        ("/a/{{ n | upper }}", "õ/", "/v1/a/%C3%95%2F"),
        ("/a/{{ n }}", "{{ 1 }}%KEY%", "/v1/a/%7B%7B%201%20%7D%7D%25KEY%25"),
        ("/%KEY%/%C3%B5un/%lower%", 1, "/v1/%7B%7B%20n%20%7D%7D/%C3%B5un/%25lower%25"),
    ],
)
def test_values_stay_text_in_a_url(project, path, value, sent):
    check = f"""
def test_it(haulwork_run, haulwork_api):
    haulwork_api.add(reply={{"json": {{}}}})
    haulwork_run("shop.public.items", env={{"KEY": "{{{{ n }}}}"}})
    assert haulwork_api.requests[0].path == {sent!r}
"""
    project.run(
        target="test_it.py", route=OWN, task=task(repeat(value, path=path)), files={"/test_it.py": check}
    ).is_green()


def test_bodies(project):
    json_type = {"Content-Type": "application/json"}
    actions = (
        repeat(
            [1, True],
            path="/typed",
            source={"method": "PUT", "headers": json_type, "body": {"a": "{{ n }}", "b": "<{{ n[0] }}>"}},
        ),
        repeat('say "hi"', path="/text", source={"method": "PATCH", "headers": json_type, "body": '{"a": "{{ n }}"}'}),
        repeat("a&b=c", path="/form", source={"method": "POST", "body": {"q": "{{ n }}"}}),
        fetch("/gone", method="DELETE"),
    )
    fakes = (
        fake({}, "/typed", method="PUT", json={"a": [1, True], "b": "<1>"}),
        fake({}, "/text", json={"a": 'say "hi"'}),
        fake({}, "/form", form={"q": "a&b=c"}, headers={"Content-Type": "application/x-www-form-urlencoded"}),
        {"path": "/gone", "reply": {"status": 204}},
    )
    project.run(route=OWN, task=task(*actions), test=scenario(*fakes, requests=4)).is_quiet()


def test_true_in_a_body_does_not_match_one(project):
    action = fetch(headers={"Content-Type": "application/json"}, body={"a": 1})
    run = project.run(route=OWN, task=task(action), test=scenario(fake({}, json={"a": True})))
    run.fails("s::1-restapi", "json a: the fake has true, the request 1")


def test_line_break_cannot_reach_a_header(project):
    action = repeat("a\r\nX-Admin: 1", path="/items", source={"headers": {"X-Name": "{{ n }}"}})
    project.run(route=OWN, task=task(action), test=scenario(fake({}))).fails("s::1-restapi", "line break")


@pytest.mark.parametrize("path", ["/{{ n.__class__.__mro__ }}", "/{{ 9 ** (9 ** 9) }}", "/{{ n.nope }}"])
def test_templates_are_sandboxed(project, path):
    project.run(task=task(repeat(1, path=path)), test=scenario({"reply": {"json": {}}})).fails(
        "s::1-restapi", "cannot fill"
    )


@pytest.mark.parametrize("first", [{"status": status} for status in (429, 500, 502, 503, 504)] + [{"error": "timeout"}])
def test_retry_recovers(project, first):
    test = scenario({"path": "/items", "reply": [first, first, {"json": TWO}]}, requests=3, row_count=2)
    project.run(task=task(fetch(retry=2), load()), test=test).is_quiet()


def test_retry_gives_up_and_shows_the_reply(project):
    run = project.run(
        task=task(fetch(retry=1)), test=scenario({"path": "/items", "reply": {"status": 503, "text": "back at 5"}})
    )
    run.fails("s::1-restapi", "haulwork.yaml:5", "503 Service Unavailable after 2 attempts", "back at 5")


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


@pytest.mark.parametrize("expect", [{}, {"error": {"action": 1}}])
def test_unmatched_request_is_never_excused(project, expect):
    actions = task(repeat(1, 2, source={"retry": 2}, continue_on_error=True))
    run = project.run(task=actions, test=scenario(fake({}, "/items/1"), fake({}, "/item/2"), **expect))
    run.fails("s::1-restapi", "no fake matches", "the fake has /item/2, the request /items/2")


def test_expected_error_must_match_the_message_not_the_remedy(project):
    test = scenario({"reply": {"status": 404}}, error={"action": 1, "match": "continue_on_error"})
    project.run(task=SIMPLE, test=test).fails("s::1-restapi", "fails, but not with")


def test_first_matching_fake_answers_and_an_unused_one_warns(project):
    test = scenario(fake(TWO, "/{any}"), fake([], query={}), row_count=2)
    project.run(task=SIMPLE, test=test).is_green().says("[unused-fake]")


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


def test_login_is_repeated_once_after_a_401(project):
    auth = {"method": "oauth2", "token_url": "https://id.example.com/t", "client_id": "%A%", "client_secret": "%B%"}
    fakes = (fake({"access_token": "tok-12345"}, auth["token_url"]), {"reply": {"status": 401}})
    test = scenario(*fakes, requests=4, error={"action": 1, "match": "401"})
    project.run(route=route(auth=auth), task=SIMPLE, test=test).is_quiet()


def test_failed_login_is_not_tolerated_or_repeated(project):
    auth = {"method": "session", "login": {"path": "/login", "method": "POST"}, "token_path": "token"}
    test = scenario(
        {"path": "/login", "reply": {"status": 403}}, requests=1, error={"action": 1, "match": "login failed"}
    )
    project.run(route=route(auth=auth), task=TOLERANT, test=test).is_quiet()


def test_session_keeps_cookies_and_token(project):
    auth = {"method": "session", "login": {"path": "/login", "method": "POST"}, "token_path": "data.token"}
    login = {
        "path": "/login",
        "reply": {"json": {"data": {"token": "tok-12345"}}, "headers": {"Set-Cookie": ["a=1", "b=2"]}},
    }
    wanted = fake(TWO, headers={"Cookie": "a=1; b=2", "Authorization": "Bearer tok-12345"})
    project.run(route=route(auth=auth), task=SIMPLE, test=scenario(login, wanted, requests=2)).is_quiet()


def test_a_variable_may_hold_several_segments(project):
    test = scenario(fake({}, "/api/v2/items", query={"k": "api/v2"}), stage={"env": {"BASE": "api/v2"}})
    project.run(route=OWN, task=task(fetch("/%BASE%/items", params={"k": "%BASE%"})), test=test).is_quiet()
