"""The real transport, against loopback servers."""

import gzip
import socket
import ssl
import threading
import time
import zlib

import pytest
import trustme
from kit import SIMPLE, TWO, Api, col, fetch, load, repeat, reply, task

from pytest_haulwork.http import client, network
from pytest_haulwork.http.messages import Reply

LIVE = ("--haulwork-live", "--haulwork-limit=0")
BODY = '[{"id": 1, "name": "Tänav"}]'
HOLDS_IT = {"contract": {"accepted_values": {"name": ["Tänav"]}}}


def route(**alias):
    return {"runner": "haulwork", "shop": {"url": "%SHOP_URL%", **alias}}


@pytest.mark.parametrize(
    "answer",
    [
        reply(body=BODY.encode("utf-8-sig")),
        reply(body=gzip.compress(BODY.encode()), Content_Encoding="gzip"),
        reply(body=zlib.compress(BODY.encode()), Content_Encoding="deflate"),
        reply(body=BODY.encode(), Content_Type="text/html"),
        reply(body=BODY.encode(), Content_Type="application/json; charset=iso-8859-1"),
        reply(body=BODY.encode("latin-1"), Content_Type="application/json; charset=iso-8859-1"),
        reply(body=BODY.encode("utf-16"), Content_Type="application/json; charset=utf-16"),
    ],
)
def test_replies_as_servers_send_them(project, api, answer):
    api.routes["/items"] = answer
    project.run(*LIVE, task=SIMPLE, test=HOLDS_IT).is_quiet()


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (reply(body=BODY.encode("latin-1")), "not UTF-8"),
        (reply(body=BODY.encode("utf-16-le")), "UTF-8"),
        (reply(body=b'[{"id": 1}', Content_Length=99), "cut off"),
        (reply(body=b'[{"id": -Infinity}]'), "NaN or Infinity"),
        (reply(body=b"<html>Bad gateway</html>", Content_Type="text/html"), "type text/html"),
        (reply(body=b"not gzip", Content_Encoding="gzip"), "compression is damaged"),
        (reply(body=b"[" * 100_000), "nested too deeply"),
        (reply(status=302, Location="/items"), "redirects more than"),
    ],
)
def test_broken_replies_name_their_cause(project, api, answer, said):
    api.routes["/items"] = answer
    project.run(*LIVE, task=SIMPLE).fails("live::1-restapi", said)


@pytest.mark.parametrize(
    "answer", [reply(body=b" " * 2**21), reply(body=gzip.compress(b" " * 2**25), Content_Encoding="gzip")]
)
def test_reply_past_the_limit_is_refused(project, api, monkeypatch, answer):
    monkeypatch.setattr(network, "MAX_DATA_BYTES", 2**20)
    api.routes["/items"] = answer
    project.run(*LIVE, task=task(fetch(retry=2))).fails("live::1-restapi", "limit of 1 MB", "1 request,")


def test_transport_failures_are_one_sentence(project, api, monkeypatch):
    release = threading.Event()
    api.routes["/items"] = lambda _: release.wait(5) and reply([])
    project.run(*LIVE, task=task(fetch(timeout=0.05))).fails("live::1-restapi", "did not answer in 0.05 s")
    release.set()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("SHOP_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        project.run(*LIVE).fails("live::1-restapi", "connection refused")

    def unknown_host(*_):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    monkeypatch.setattr(socket, "getaddrinfo", unknown_host)
    project.run(*LIVE).fails("live::1-restapi", "DNS does not know").never_says("urllib3")


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_ca_settings(project, api, monkeypatch, variable):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    with Api(context) as secure:
        secure.routes["/items"] = reply(TWO)
        monkeypatch.setenv("SHOP_URL", secure.url)
        project.run(*LIVE, task=SIMPLE).fails("live::1-restapi", "certificate of 127.0.0.1 is not trusted")
        project.write(files={"/ca.pem": authority.cert_pem.bytes()})
        monkeypatch.setenv(variable, str(project.root / "ca.pem"))
        project.run(*LIVE).is_quiet()


def test_proxy_settings(project, api, monkeypatch):
    with Api() as proxy:
        api.routes["/items"] = proxy.routes["/items"] = reply(TWO)
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:p%40ss@"))
        project.run(*LIVE, task=SIMPLE).is_quiet()
        assert [(r.target, r.headers["Proxy-Authorization"]) for r in proxy.seen] == [
            (f"{api.url}/items", "Basic bWU6cEBzcw==")
        ]
        for exempt in ("127.0.0.1", "127.0.0.0/8"):
            monkeypatch.setenv("NO_PROXY", exempt)
            project.run(*LIVE).is_quiet()
        assert (len(proxy.seen), len(api.seen)) == (1, 2)


@pytest.mark.parametrize(
    "auth",
    [
        {"method": "api_key", "name": "X-Thing", "value": "%KEY%"},
        {"method": "api_key", "name": "k", "value": "%KEY%", "in": "query"},
        {"method": "bearer", "token": "%KEY%"},
        {"method": "session", "login": {"path": "/login"}},
    ],
)
def test_redirects_keep_credentials_at_home(project, api, monkeypatch, auth):
    monkeypatch.setenv("KEY", "key-12345")
    with Api() as other:
        other.routes["/there"] = reply(TWO)
        api.routes = {
            "/login": reply({}, Set_Cookie="sid=key-12345"),
            "/items": reply(status=301, Location="/moved"),
            "/moved": reply(status=307, Location=f"{other.url}/there"),
        }
        project.run(*LIVE, route=route(auth=auth, headers={"X-Also": "%KEY%"}), task=SIMPLE).is_quiet()
        assert f"{api.seen[-1].target} {api.seen[-1].headers}".count("key-12345") == 2
        assert "key-12345" not in f"{other.seen[0].target} {other.seen[0].headers}"


def test_a_body_is_not_redirected_to_another_origin(project, api):
    with Api() as other:
        api.routes["/items"] = reply(status=307, Location=other.url)
        project.run(*LIVE, task=task(fetch(body="secret=%SHOP_URL%"))).fails("live::1-restapi", "another origin")
        assert other.seen == []


@pytest.mark.parametrize(
    ("method", "status", "becomes"),
    [("POST", 303, "GET"), ("PUT", 303, "GET"), ("POST", 302, "GET"), ("PUT", 302, "PUT"), ("POST", 307, "POST")],
)
def test_a_redirect_may_turn_a_write_into_a_get_without_its_body(project, api, method, status, becomes):
    api.routes = {"/items": reply(status=status, Location="/result"), "/result": [reply(TWO), reply(status=404)]}
    project.write(task=task(fetch(method=method, body={"q": "a"}), load()), test={"live": {"allow": [method]}})
    project.run(*LIVE).is_quiet().says("2 rows")
    last = api.seen[-1]
    content = (b"", None) if becomes == "GET" else (b"q=a", "application/x-www-form-urlencoded")
    assert (last.method, last.body, last.headers["Content-Type"]) == (becomes, *content)
    project.run(*LIVE).fails("live::1-restapi", f"{becomes} %SHOP_URL%/result got 404")


def test_concurrency_keeps_the_order(project, api):
    all_four, last_is_done = threading.Barrier(4, timeout=10), threading.Event()

    def answer(request):
        all_four.wait()
        if request.path == "/items/4":
            last_is_done.set()
        else:
            last_is_done.wait(10)
            time.sleep(0.05)
        return reply({"id": 1, "name": request.path})

    api.routes["*"] = answer
    actions = task(repeat(1, 2, 3, 4, source={"concurrency": 4}), load(index=True))
    project.run(*LIVE, task=actions, test={"contract": {"accepted_values": {"name": ["/items/4"]}}}).is_quiet()


def test_nothing_new_starts_after_a_failure(project, api):
    api.routes = {"/items/1": reply(status=404), "*": lambda _: time.sleep(0.3) or reply({})}
    project.run(*LIVE, "--haulwork-concurrency=3", task=task(repeat(*range(50)))).fails("live::1-restapi", "/items/1")
    assert len(api.seen) <= 3


def test_a_429_pauses_every_thread(project, api):
    both, arrivals = threading.Barrier(2, timeout=10), []

    def answer(request):
        arrivals.append(time.monotonic())
        if len(arrivals) <= 2 and both.wait() == 0:
            return reply(status=429, Retry_After="0.6")
        time.sleep(0.2)
        return reply({"name": "a"})

    api.routes["*"] = answer
    actions = task(
        repeat(1, 2, 3, source={"concurrency": 2, "retry": 1}),
        load(col("id", "int", "n", "params"), col("name"), index=True),
    )
    project.run(*LIVE, task=actions, test={"contract": {"min_rows": 3}}).is_quiet()
    assert min(arrivals[2:]) - arrivals[1] >= 0.6


@pytest.mark.parametrize(
    ("header", "attempt", "seconds"),
    [
        (None, 1, 0.5),
        (None, 3, 2),
        ("7", 1, 7),
        ("900", 1, 900),
        (None, 20, 60),
        ("soon", 2, 1),
        (". 5", 2, 1),
    ],
)
def test_waits(header, attempt, seconds):
    assert client.seconds_to_wait(Reply(503, [("Retry-After", header)] if header else [], b""), attempt) == seconds
