import pytest
from kit import SIMPLE, TWO, URL, col, fake, load, repeat, scenario, task

BY_PARAM = load(col("id", "int", "n", "params"), col("name"), index=True)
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
