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
    project.run(route=route(auth=auth), task=SIMPLE, test=scenario(*fakes)).fails("s::1-restapi", "token_prefix: Token")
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


def test_a_new_refresh_token_warns_and_serves_the_rest_of_the_run(project, api, monkeypatch):
    monkeypatch.setenv("REFRESH", "refresh-number-0")
    tokens = [reply({"access_token": "short-5678", "refresh_token": f"refresh-number-{n}"}) for n in (1, 2)]
    api.routes = {"/token": tokens, "/items": reply(TWO)}
    actions = task(SIMPLE["actions"][0], *SIMPLE["actions"])
    run = project.run("--haulwork-record", route=route(url="%SHOP_URL%", auth=REFRESHING), task=actions)
    run.is_green().says("[token-rotated]").never_says("refresh-number")
    assert b"refresh_token=refresh-number-1" in api.seen[2].body
    assert not any(b"refresh-number" in content for content in project.contents().values())


def test_client_credentials_need_their_secret(project):
    auth = {"method": "oauth2", "token_url": URL, "client_id": "app"}
    project.run(route=route(auth=auth), task=SIMPLE).fails("definition", "lacks `client_secret`")
