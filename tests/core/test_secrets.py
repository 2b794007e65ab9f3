import base64
import html
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import DDL, OWN, fetch, load, repeat, reply, scenario, task

from pytest_haulwork.core.masking import Secrets, excerpt

MARK = "zq7x"


def spellings(secret):
    data = secret.encode()
    return [
        *(secret, quote(secret, safe=""), quote_plus(secret), quote(quote(secret, safe="")), html.escape(secret)),
        *(json.dumps(secret, ensure_ascii=only_ascii)[1:-1].replace("/", "\\/") for only_ascii in (True, False)),
        *(base64.b64encode(prefix + data).decode() for prefix in (b"", b"u:", b"user")),
    ]


@given(st.text("ab1 +/=&%'\"\\<õ€😀", min_size=8, max_size=16).map(lambda text: f"s{text}t"), st.integers(0, 20))
def test_every_spelling_is_masked_before_it_is_cut(secret, room):
    secrets = Secrets()
    secrets.add(secret)
    for spelling in spellings(secret):
        masked = secrets.mask(f"[{spelling}]")
        assert "***" in masked
        assert len(masked) < 18
    with secrets.active():
        assert excerpt(secret, room) == excerpt("***", room)


@pytest.mark.parametrize("mode", ["--haulwork-live", "--haulwork-record", "offline", "run", "broken"])
@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.parametrize("fits", [True, False])
def test_planted_secrets_reach_no_output(project, api, haulwork, database_url, monkeypatch, mode, status, fits):
    env = {
        name: f"{MARK}+{name.lower()}/õ{MARK}"
        for name in ("PASSWORD", "KEY", "HEADER", "CLIENT_SECRET", "TENANT", "IN_BODY")
    }
    env["SHOP_URL"] = api.url.replace("//", f"//me:{MARK}-url@")
    aliases = {
        "shop": {
            "auth": {"method": "basic", "username": "me", "password": "%PASSWORD%"},
            "headers": {"X-A": "%HEADER%"},
        },
        "key": {
            "auth": {"method": "api_key", "in": "query", "name": "k", "value": "%KEY%"},
            "params": {"api_key": f"{MARK}-literal"},
        },
        "bearer": {"auth": {"method": "bearer", "token": f"{MARK}-bearer"}, "headers": {"Cookie": f"sid={MARK}-jar"}},
        "oauth": {
            "auth": {
                "method": "oauth2",
                "token_url": f"{api.url}/in",
                "client_id": "me",
                "client_secret": "%CLIENT_SECRET%",
            }
        },
        "session": {
            "auth": {
                "method": "session",
                "login": {"path": "/in", "body": {"pw": "%IN_BODY%", "password": f"{MARK}-body"}},
            }
        },
    }
    if mode == "broken":
        aliases["bearer"] |= {"retry": f"{MARK}-bearer", "method": f"{MARK}-bearer", f"token:{MARK}": None}
        aliases["key"] = {"auth": f"Bearer {MARK}-whole"}
    route = {"runner": "haulwork", **{name: {"url": "%SHOP_URL%", **alias} for name, alias in aliases.items()}}

    def echo(_):
        seen = [
            text
            for r in api.seen
            for text in (r.target, r.body.decode(), *r.headers.values())
            if MARK in text or "Basic" in text
        ]
        texts = [*seen, *(spelling for value in env.values() for spelling in spellings(value)[:7])]
        return reply([{"id": n, "name": "x" * (n % 3 * 75) + text} for n, text in enumerate(texts)], status)

    api.routes = {
        "/in": reply({"access_token": f"{MARK}-token"}, Set_Cookie=f"sid={MARK}-cookie"),
        "/a": reply({}),
        "*": echo,
    }
    actions = [*(fetch("/a", api=name) for name in aliases), fetch("/%TENANT%"), load()]
    fakes = [{"path": "/nothing", "headers": {"Authorization": f"Bearer {MARK}-expected"}, "reply": {"json": {}}}]
    test = {
        "scenarios": {"s": {"env": env, "fakes": fakes}},
        "contract": {} if fits else {"accepted_values": {"name": []}},
    }
    before = project.write(
        route=route, task=task(*actions), ddl=DDL.replace("varchar(8)", "text" if fits else "uuid"), test=test
    ).contents()
    for name, value in {**env, "GITHUB_ACTIONS": "true"}.items():
        monkeypatch.setenv(name, value)
    if mode == "run":
        output = haulwork("run", "routes", "--db", database_url)[1]
    else:
        options = [
            "-vv",
            "--showlocals",
            "--junitxml=j.xml",
            "--haulwork-report=r.html",
            *[mode] * mode.startswith("--"),
        ]
        output = project.run(*options).says().output
        output += "".join(data.decode() for path, data in project.contents().items() if path not in before)
    assert [line for line in output.splitlines() if MARK in line] == []
    assert base64.b64encode(f"me:{env['PASSWORD']}".encode("latin-1")).decode() not in output
    assert api.seen or mode in ("offline", "broken")


@pytest.mark.parametrize("place", ["repeat", "repeat_sql", "next", "redirect"])
def test_tokens_in_params_and_in_the_apis_urls(project, place):
    url = f"/v1/more?access_token={MARK}-12345"
    source = {"headers": {"Authorization": "Bearer {{ n }}"}, "pagination": {"type": "next_url"}}
    action = repeat(f"{MARK}-param" if place == "repeat" else "other", path="/items", source=source)
    if place == "repeat_sql":
        action |= {"repeat": [], "repeat_sql": {"file": "q.sql", "mapping": {"n": 1}}}
    first = {
        "next": {"json": [], "headers": {"Link": f'<{url}>; rel="next"'}},
        "redirect": {"status": 302, "headers": {"Location": url}},
    }
    test = scenario({"reply": [first.get(place, {"status": 401}), {"status": 401}]})
    run = project.run(route=OWN, task=task(action), test=test, files={"q.sql": f"SELECT '{MARK}-sql'"})
    run.fails("s::1-restapi", "401", "***").never_says(MARK)
