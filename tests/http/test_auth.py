import base64
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.parse import parse_qsl

import pytest
from kit import SIMPLE, TWO, URL, Api, col, fake, load, repeat, reply, scenario, task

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
    project.run(route=route(auth=auth), task=SIMPLE, test=test).is_green()


def test_oauth2_in_a_header_sends_the_client_as_basic_auth_and_masks_it(project, api, monkeypatch):
    monkeypatch.setenv("SECRET", "made/up secret:1")
    credentials = base64.b64encode(b"me:made%2Fup+secret%3A1").decode()
    client = {"client_id": "me", "client_secret": "%SECRET%", "in": "header"}
    auth = {"method": "oauth2", "token_url": "%SHOP_URL%/token", **client}
    tokens = [reply({"access_token": "tok-12345"}), reply({"refused": credentials}, 400)]
    api.routes = {"/token": tokens, "/items": reply(TWO)}
    project.run("--haulwork-live", route=route(url="%SHOP_URL%", auth=auth), task=SIMPLE).is_quiet()
    assert [request.headers["Authorization"] for request in api.seen] == [f"Basic {credentials}", "Bearer tok-12345"]
    assert api.seen[0].body == b"grant_type=client_credentials"
    project.run("--haulwork-live").fails("live::1-restapi", '"refused": "***"').never_says(credentials)


def test_failed_login_is_not_tolerated_or_repeated(project):
    auth = {"method": "session", "login": {"path": "/login", "method": "POST"}, "token_path": "token"}
    test = scenario(
        {"path": "/login", "reply": {"status": 403}}, requests=1, error={"action": 1, "match": "login failed"}
    )
    project.run(route=route(auth=auth), task=TOLERANT, test=test).is_green()


def test_session_keeps_cookies_and_token(project):
    auth = {"method": "session", "login": {"path": "/login", "method": "POST"}, "token_path": "data.token"}
    login = {
        "path": "/login",
        "reply": {"json": {"data": {"token": "tok-12345"}}, "headers": {"Set-Cookie": ["a=1", "b=2"]}},
    }
    wanted = fake(TWO, headers={"Cookie": "a=1; b=2", "Authorization": "Bearer tok-12345"})
    project.run(route=route(auth=auth), task=SIMPLE, test=scenario(login, wanted, requests=2)).is_quiet()


def test_token_prefix_and_the_remedy_that_names_it(project):
    auth = {"method": "session", "login": {"path": "/login", "method": "POST"}, "token_path": "token"}
    refusal = {"reply": {"status": 401, "headers": {"WWW-Authenticate": "Token"}}}
    fakes = (fake({"token": "tok-12345"}, "/login"), fake(TWO, headers={"Authorization": "Token tok-12345"}), refusal)
    project.run(route=route(auth=auth), task=SIMPLE, test=scenario(*fakes)).fails("s::1-restapi", "`token_prefix`")
    project.run(route=route(auth=auth | {"token_prefix": "Token"}), test=scenario(*fakes[:2])).is_quiet()


AUTH_CLASSES = """
import itertools, requests
from pytest_haulwork.actions.api import hookimpl

nonces = itertools.count(1000)

class Signed(requests.auth.AuthBase):
    def __call__(self, request):
        request.headers["X-Proof"] = "made-zq7x-proof"
        request.prepare_url(request.url, {"nonce": next(nonces)})
        return request

class Fetched(requests.auth.AuthBase):
    def __call__(self, request):
        request.headers["Authorization"] = requests.post("https://id.example.com/t").json()
        return request

@hookimpl
def haulwork_auth(method):
    return {
        "digest": lambda context: requests.auth.HTTPDigestAuth("me", context.settings["password"]),
        "signed": Signed(),
        "fetched": lambda context: Fetched(),
        "wrong": lambda context: "me",
    }.get(method)
"""


def test_digest_answers_a_challenge_and_its_recording_replays(project, api):
    challenge = reply(status=401, WWW_Authenticate='Digest realm="r", nonce="n", qop="auth"', Set_Cookie="lb=1")
    api.routes["*"] = lambda request: reply({"name": "a"}) if request.headers["Authorization"] else challenge
    alias = route(url="%SHOP_URL%", auth={"method": "digest", "password": "%SHOP_URL%"})
    run = project.run("--haulwork-record", route=alias, task=TOLERANT, files={"/conftest.py": AUTH_CLASSES})
    run.is_green().says("4 requests, 3 rows")
    assert (api.seen[1].headers["Cookie"], 'uri="/items/1"' in api.seen[1].headers["Authorization"]) == ("lb=1", True)
    project.run().is_quiet()


def test_what_an_auth_class_adds_is_masked_stays_at_home_and_is_not_recorded(project, api):
    project.write(route=route(url="%SHOP_URL%", auth={"method": "signed"}), files={"/conftest.py": AUTH_CLASSES})
    api.routes["/items"] = lambda request: reply(f"bad {request.headers['X-Proof']}", 403)
    project.run("--haulwork-live", task=SIMPLE).fails("live::1-restapi", "bad ***").never_says("zq7x")
    with Api() as other:
        other.routes["*"] = reply(TWO)
        api.routes["/items"] = reply(status=302, Location=f"{other.url}/there")
        project.run("--haulwork-record").is_green()
        assert ("nonce" in api.seen[-1].query, other.seen[0].target) == (True, "/there")
        assert other.seen[0].headers["X-Proof"] is None
    project.run().is_quiet()


def test_fakes_answer_an_auth_class_that_fetches_its_token(project):
    test = scenario(fake("tok-1", "https://id.example.com/t"), fake(TWO, headers={"Authorization": "tok-1"}))
    project.write(task=SIMPLE, test=test, files={"/conftest.py": AUTH_CLASSES})
    project.run(route=route(auth={"method": "fetched"})).is_quiet()
    project.run(route=route(auth={"method": "wrong"})).fails("s::1-restapi", "gives str", "AuthBase")


REFRESHING = {"method": "oauth2", "token_url": "%SHOP_URL%/token", "client_id": "app", "refresh_token": "%REFRESH%"}


@pytest.mark.parametrize("given", [None, "first-refresh-1234"])
def test_the_refresh_grant_needs_no_client_secret(project, given):
    form = {"grant_type": "refresh_token", "refresh_token": "first-refresh-1234", "client_secret": None}
    login = fake({"access_token": "short-5678", "refresh_token": given}, f"{URL}/token", form=form)
    data = fake(TWO, headers={"Authorization": "Bearer short-5678"})
    test = scenario(login, data, stage={"env": {"REFRESH": "first-refresh-1234", "SHOP_URL": URL}})
    project.run(route=route(auth=REFRESHING), task=SIMPLE, test=test).is_quiet()


class RotatingServer:
    """Takes each refresh token once. It answers slowly, so that two runs would both send the same one."""

    def __init__(self, api):
        self.valid, self.refused, self.issued = "refresh-number-0", 0, 0
        self.lock = threading.Lock()
        api.routes = {"/token": self.answer, "/items": reply(TWO)}

    def answer(self, request):
        with self.lock:
            if dict(parse_qsl(request.body.decode()))["refresh_token"] != self.valid:
                self.refused += 1
                return reply({"error": "invalid_grant"}, 400)
            self.issued += 1
            given = self.valid = f"refresh-number-{self.issued}"
        time.sleep(0.03)
        return reply({"access_token": "short-5678", "refresh_token": given})


@pytest.fixture
def rotating(project, api, monkeypatch):
    monkeypatch.setenv("REFRESH", "refresh-number-0")
    project.write(route=route(url="%SHOP_URL%", auth=REFRESHING), task=SIMPLE)
    return RotatingServer(api)


def kept_tokens():
    return list(Path(os.environ["XDG_STATE_HOME"]).rglob("token.json"))


def test_a_new_refresh_token_is_kept_privately_for_later_runs(project, rotating, haulwork, database_url, monkeypatch):
    project.run("--haulwork-record").is_quiet().never_says("refresh-number")
    assert not any(b"refresh-number" in content for content in project.contents().values())
    [kept] = kept_tokens()
    assert json.loads(kept.read_text()) == {"format": 1, "refresh_token": "refresh-number-1"}
    assert (kept.stat().st_mode & 0o777, "refresh-number" in str(kept)) == (0o600, False)
    assert haulwork("run", "routes", "--db", database_url)[0] == 0

    rotating.valid = "granted-anew-0"
    project.run("--haulwork-live").fails("live::1-restapi", "configure a new one").never_says("refresh-number")
    monkeypatch.setenv("REFRESH", "granted-anew-0")
    monkeypatch.setenv("CI", "true")
    project.run("--haulwork-live").is_green().says("[token-rotated]")


def test_offline_tests_never_touch_a_kept_token(project, monkeypatch):
    login = fake({"access_token": "short-5678", "refresh_token": "refresh-number-1"}, f"{URL}/token")
    test = scenario(login, fake(TWO), stage={"env": {"REFRESH": "refresh-number-0", "SHOP_URL": URL}})
    project.run(route=route(auth=REFRESHING), task=SIMPLE, test=test).is_quiet()
    assert list(Path(os.environ["XDG_STATE_HOME"]).rglob("tokens")) == []


def test_a_token_of_a_later_format_is_left_alone(project, rotating):
    project.run("--haulwork-live").is_green()
    kept_tokens()[0].write_text('{"format": 2}')
    project.run("--haulwork-live").fails("live::1-restapi", "format 2")
    assert (rotating.issued, rotating.refused) == (1, 0)


def test_two_runs_at_once_never_send_the_same_refresh_token(project, rotating, database_url):
    logs_in_often = task(*[SIMPLE["actions"][0]] * 9, *SIMPLE["actions"])
    project.write(task=logs_in_often, files={"/routes/shop/public/twins/haulwork.yaml": logs_in_often})
    command = [Path(sys.executable).with_name("haulwork"), "run", "--db", database_url]
    runs = [subprocess.Popen([*command, f"shop.public.{name}"], cwd=project.root) for name in ("items", "twins")]
    assert ([run.wait() for run in runs], rotating.issued, rotating.refused) == ([0, 0], 20, 0)


@pytest.mark.parametrize(("prefix", "sent"), [({"token_prefix": ""}, "r-20261a"), ({}, "Bearer r-20261a")])
def test_a_sessions_token_goes_into_the_header_that_is_named(project, prefix, sent):
    auth = {"method": "session", "login": {"path": "/login"}, "token_path": "t", "token_header": "X-Session", **prefix}
    test = scenario(fake({"t": "r-20261a"}, "/login"), fake(TWO, headers={"X-Session": sent, "Authorization": None}))
    project.run(route=route(auth=auth), task=SIMPLE, test=test).is_quiet()


def test_client_credentials_need_their_secret(project):
    auth = {"method": "oauth2", "token_url": URL, "client_id": "app"}
    project.run(route=route(auth=auth), task=SIMPLE).fails("definition", "lacks `client_secret`")


def test_each_scope_may_hold_a_variable(project):
    auth = {"method": "oauth2", "token_url": f"{URL}/token", "client_id": "app", "client_secret": "%SECRET%"}
    login = fake({"access_token": "tok-12345"}, "/token", form={"scope": "read eu"})
    test = scenario(login, fake(TWO), stage={"env": {"REGION": "eu"}})
    project.run(route=route(auth=auth | {"scope": ["read", "%REGION%"]}), task=SIMPLE, test=test).is_quiet()
