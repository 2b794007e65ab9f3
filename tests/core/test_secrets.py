import base64
import html
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from kit import DDL, OWN, SIMPLE, TWO, URL, fake, fetch, load, repeat, reply, scenario, task

from pytest_haulwork.core.masking import Secrets, excerpt
from pytest_haulwork.core.sensitive import Holds, held_by

MARK = "zq7x"
ENCODERS = {
    "percent": lambda text: quote(text, safe=""),
    "form": quote_plus,
    "every byte": lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
    "json": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "html": html.escape,
    "sql": lambda text: text.replace("'", "''"),
    "bytes": lambda text: repr(text.encode())[2:-1],
    "base64": lambda text: base64.b64encode(f"me:{text}".encode()).decode(),
}
ENCODINGS = st.sampled_from(list(ENCODERS))
SECRETS = st.text("aB1 +/=&'\"\\<õ", min_size=2, max_size=8).map(lambda text: f"{MARK}{text}{MARK}")


def encoded(text, encodings):
    for name in encodings:
        text = ENCODERS[name](text)
    return text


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


@pytest.mark.parametrize(
    ("mode", "status", "fits"),
    [
        *((mode, 400, True) for mode in ("--haulwork-live", "offline", "run", "broken")),
        *((mode, 200, False) for mode in ("--haulwork-live", "run")),
        ("--haulwork-record", 200, True),
    ],
)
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


@pytest.mark.parametrize(
    ("holds", "names"),
    [
        (Holds.CREDENTIAL, "page_access_token serviceKey nextcloud_password X-API-Key apikey group_password jwt"),
        (Holds.CREDENTIAL, "PRIVATE-TOKEN password_hash client_secret_value API_KEY_PROD Set-Cookie sync_secret"),
        (Holds.MAYBE_CREDENTIAL, "key CRM_KEY X-Amz-Signature sig JSESSIONID auth"),
        (Holds.DATA, "next_page_token pageToken $skiptoken continuation-token sort_key Idempotency-Key projectKey"),
        (Holds.DATA, "token_type token_url max_tokens monkey keyword author passenger secretary account_id hotel"),
        (Holds.PERSONAL_NUMBER, "phone mobilePhone phone_number_2 isikukood personal_code IBAN bank_account_no ssn"),
    ],
)
def test_names_are_judged_by_their_words(holds, names):
    assert {name: held_by(name) for name in names.split()} == dict.fromkeys(names.split(), holds)


@given(SECRETS, st.lists(ENCODINGS, max_size=5))
def test_a_secret_is_found_under_any_layers_of_encoding(secret, encodings):
    secrets = Secrets()
    secrets.add(secret)
    text = f"[{encoded(f'note={secret};', encodings)}]"
    assert "***" in secrets.mask(text)
    assert MARK not in secrets.mask(text)
    assert Secrets().mask(text) == text


def test_percent_escapes_in_a_password_are_no_variable(project):
    action = fetch(f"/items?password={MARK}%C3%B51%2F%27{MARK}")
    test = scenario({"reply": {"status": 400, "text": f"not {MARK}õ1/'{MARK}"}})
    project.run(route=OWN, task=task(action), test=test).fails("s::1-restapi", "not ***").never_says(MARK)


def test_what_is_left_of_a_cut_secret_is_masked():
    secrets = Secrets()
    secrets.add("zq7x-a-long-one-7xqz")
    assert secrets.mask("'zq7x-a...ne-7xqz' and so on...") == "'***...***' and so on..."


@pytest.mark.parametrize(
    "line",
    [
        "ALTER ROLE etl PASSWORD 'it''s zq7x'",
        "OPTIONS (user 'etl', secret_access_key 'zq7x')",
        "CONNECTION 'host=db password=zq7x dbname=x'",
        "dblink('postgresql://etl:p@zq7x@db/x')",
        "SET app.api_token = 'zq7x'",
        "ALTER ROLE etl PASSWORD $$zq7x$$",
    ],
)
def test_a_password_in_sql_is_known_by_its_place(line):
    assert MARK not in excerpt(line)
    assert excerpt(line).startswith(line[:12])


NOISY_PLUGIN = """
import logging, sys, warnings
from pytest_haulwork.actions.api import hookimpl

def chatter(context, action):
    with open(action.source["file"]) as file:
        heard = file.read()
    print(heard)
    print(heard, file=sys.stderr)
    warnings.warn(heard)
    try:
        raise ValueError(heard)
    except ValueError:
        logging.getLogger("noisy").exception("heard %s", heard)
        if action.source["fails"]:
            raise

@hookimpl
def haulwork_action(name):
    return chatter if name == "chatter" else None
"""


@st.composite
def secret_names(draw):
    before = draw(st.sampled_from(["page", "next", "group", "sort", "my"]))
    words = [before, *draw(st.sampled_from(["access token", "password", "service key", "client secret"])).split()]
    return draw(st.sampled_from(["_".join(words), "-".join(words), before + "".join(map(str.title, words[1:]))]))


@pytest.mark.parametrize("channel", ["failure", "uncaptured", "recording", "run"])
@settings(max_examples=3, phases=[Phase.generate])
@given(planted=st.lists(st.tuples(secret_names(), SECRETS, st.lists(ENCODINGS, max_size=3)), min_size=6, max_size=6))
def test_generated_secrets_reach_no_channel(project, api, haulwork, database_url, monkeypatch, channel, planted):
    names = [name for name, _, _ in planted]
    values = [f"{number}{value}" for number, (_, value, _) in enumerate(planted)]
    echoes = [encoded(value, encodings) for value, (_, _, encodings) in zip(values, planted, strict=True)]
    monkeypatch.setenv("PLANTED", values[0])
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.root / "step.md"))
    alias = {"url": "%SHOP_URL%", "auth": {"method": "api_key", "in": "query", "name": "k", "value": "%PLANTED%"}}
    source = {
        "method": "POST",
        "params": {names[1]: values[1]},
        "headers": {names[2]: values[2], "Content-Type": "application/json"},
        "body": {"inner": {names[3]: values[3]}},
    }
    request = repeat(path=f"/items?{names[4]}={quote(values[4], safe='')}", source=source)
    request["repeat"] = [{"params": {names[5]: values[5]}}]
    api.routes["/items"] = reply([{"id": number, "name": echo} for number, echo in enumerate(echoes)])
    chatter = {"do": "chatter", "file": str(project.root / "heard.txt"), "fails": channel != "recording"}
    project.write(
        route={"runner": "haulwork", "shop": alias},
        task=task(request, load(index=True), chatter),
        test={"live": {"allow": ["POST"]}},
        ddl=DDL.replace("varchar(8)", "text"),
        files={"/conftest.py": NOISY_PLUGIN, "/noisy.py": NOISY_PLUGIN, "/heard.txt": "\n".join(echoes)},
    )
    before = project.contents()
    if channel == "run":
        monkeypatch.syspath_prepend(project.root)
        with pytest.warns(UserWarning, match="."):
            output = haulwork("run", "routes", "--db", database_url, "--plugin", "noisy")[1]
    else:
        logs = ["--log-level=DEBUG", "--log-file=log.txt", "-o", "junit_logging=all", "--junitxml=j.xml", "-rA"]
        options = {
            "failure": ["--haulwork-live", "--full-trace", "--showlocals", "--haulwork-report=r.html"],
            "uncaptured": ["--haulwork-live", "-s", "--log-cli-level=DEBUG", "--haulwork-report=r.json"],
            "recording": ["--haulwork-record"],
        }
        run = project.run(*logs, *options[channel])
        assert run.status == (channel != "recording"), run.output
        written = [data.decode() for path, data in project.contents().items() if data != before.get(path)]
        output = "\n".join([run.output, *written])
    assert "***" in output
    assert [line for line in output.splitlines() if MARK in line or any(echo in line for echo in echoes)] == []


def test_a_database_password_reaches_no_traceback(project, monkeypatch):
    url = f"postgresql://etl:{MARK}%2Fa-long-password-{MARK}@/x?host={project.root}/nothing"
    test = """
import os
def test_it(haulwork_db):
    url = os.environ["HAULWORK_DB"]
    print(url)
    haulwork_db.execute("SELECT 1")
def test_stop(haulwork_api):
    raise KeyboardInterrupt(os.environ["HAULWORK_DB"])
"""
    monkeypatch.setenv("HAULWORK_DB", url)
    project.write(files={"/test_it.py": test})
    options = ("--full-trace", "--showlocals", "--junitxml=j.xml")
    run = project.pytester.runpytest_inprocess("-p", "no:randomly", *options, no_reraise_ctrlc=True)
    output = run.stdout.str() + (project.root / "j.xml").read_text()
    assert "KeyboardInterrupt: postgresql://etl:***@" in output
    assert [line for line in output.splitlines() if MARK in line] == []


def test_another_test_sees_nothing_of_the_filter(project):
    test = """
import logging
factory = logging.getLogRecordFactory()
def test_other():
    assert logging.getLogRecordFactory() is factory
    assert {"password": "common"} == {}
"""
    route = {"shop": {"url": URL, "auth": {"method": "bearer", "token": "%TOKEN%"}}}
    written = scenario(fake(TWO), stage={"env": {"TOKEN": "common"}})
    run = project.run("test_other.py", route=route, task=SIMPLE, test=written, files={"/test_other.py": test})
    run.fails("test_other", "assert {'password': 'common'} == {}")
