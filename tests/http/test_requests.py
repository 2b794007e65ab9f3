import pytest
from kit import OWN, TWO, URL, fake, fetch, load, repeat, scenario, task


def route(**alias):
    return {"runner": "haulwork", "shop": {"url": URL, **alias}}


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


def test_line_break_cannot_reach_a_header(project):
    action = repeat("a\r\nX-Admin: 1", path="/items", source={"headers": {"X-Name": "{{ n }}"}})
    project.run(route=OWN, task=task(action), test=scenario(fake({}))).fails("s::1-restapi", "line break")


@pytest.mark.parametrize("first", [{"status": status} for status in (429, 500, 502, 503, 504)] + [{"error": "timeout"}])
def test_retry_recovers(project, first):
    test = scenario({"path": "/items", "reply": [first, first, {"json": TWO}]}, requests=3, row_count=2)
    project.run(task=task(fetch(retry=2), load()), test=test).is_quiet()


def test_retry_gives_up_and_shows_the_reply(project):
    run = project.run(
        task=task(fetch(retry=1)), test=scenario({"path": "/items", "reply": {"status": 503, "text": "back at 5"}})
    )
    run.fails("s::1-restapi", "haulwork.yaml:5", "503 Service Unavailable after 2 attempts", "back at 5")


def test_a_variable_may_hold_several_segments(project):
    test = scenario(fake({}, "/api/v2/items", query={"k": "api/v2"}), stage={"env": {"BASE": "api/v2"}})
    project.run(route=OWN, task=task(fetch("/%BASE%/items", params={"k": "%BASE%"})), test=test).is_quiet()


def test_retry_on_and_the_remedy_that_names_it(project):
    limited = {"status": 403, "headers": {"Retry-After": 1}}
    project.write(
        task=task(fetch(retry=2), load()), test=scenario({"reply": [limited, {"status": 202}, {"json": TWO}]})
    )
    project.run().fails("s::1-restapi", "set `runner: haulwork` and add `retry_on: [403]`")
    project.run(route=route(retry_on=[403, 202])).is_quiet().says("3 requests, 2 rows")
    project.run(route=OWN, test=scenario({"reply": {"status": 403}})).fails("s::1-restapi").never_says("retry_on:")
