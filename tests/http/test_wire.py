"""What only a raw loopback server shows: pace, kept connections and bytes in headers."""

import itertools
import select
import socket
import socketserver
import ssl
import threading
import time
from contextlib import closing, contextmanager, suppress

import pytest
import trustme
from kit import SIMPLE, TWO, Api, fake, fetch, load, reply, scenario, task

from pytest_haulwork.http.client import fetch_document
from pytest_haulwork.http.messages import Request, TransportError, origin_of
from pytest_haulwork.http.network import Network

OK = b"HTTP/1.1 200 OK\r\n"
WHOLE = OK + b"Content-Length: 2\r\n\r\n[]"


@pytest.fixture
def network(project):
    with closing(Network()) as made:
        yield made


@contextmanager
def raw_server(answer):
    """`answer` gets a request's number on its connection, and gives the pieces to send. None hangs up."""
    heard = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            for number in itertools.count():
                lines = list(itertools.takewhile(bytes.strip, self.rfile))
                heard.extend(lines[:1])
                if not lines or (pieces := answer(number)) is None:
                    return
                with suppress(OSError):
                    for piece in pieces:
                        self.wfile.write(piece)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}/", heard
        finally:
            server.shutdown()


def dripping(start, drop, pause=0.005):
    yield start
    while True:
        time.sleep(pause)
        yield drop


@pytest.mark.parametrize(
    ("start", "drop"),
    [
        (OK + b"Content-Length: 999999\r\n\r\n", b" "),
        (OK + b"X-Slow: ", b"a"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n", b"1\r\n \r\n"),
        (OK + b"Content-Encoding: deflate\r\n\r\n\x78\x9c", b"\0\0\0\xff\xff" * 20_000),  # unpacks to nothing
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
    ],
    ids=["body", "header", "chunks", "empty blocks", "continue"],
)
def test_a_reply_without_end_is_a_timeout(network, start, drop):
    with raw_server(lambda _: dripping(start, drop)) as (url, _), pytest.raises(TransportError) as caught:
        network.send(Request("GET", url, {}, timeout=(5, 0.2)))
    assert (caught.value.kind, caught.value.transient) == ("timeout", True)


def test_a_steady_reply_may_take_longer_than_the_timeout(network):
    size = 12 * 2**16
    pieces = itertools.islice(dripping(OK + b"Content-Length: %d\r\n\r\n" % size, b" " * 2**16, pause=0.1), 13)
    with raw_server(lambda _: pieces) as (url, _):
        assert len(network.send(Request("GET", url, {}, timeout=(5, 1))).body) == size


def test_only_a_get_on_a_kept_connection_is_sent_again(network):
    with raw_server(lambda number: None if number else [WHOLE]) as (url, heard):
        assert [network.send(Request("GET", url, {})).body for _ in range(2)] == [b"[]", b"[]"]
        with pytest.raises(TransportError, match="connection was lost"):
            network.send(Request("POST", url, {}))
        assert [line.split()[0] for line in heard] == [b"GET", b"GET", b"GET", b"POST"]
    with raw_server(lambda _: None) as (url, heard):
        with pytest.raises(TransportError, match="connection was lost"):
            network.send(Request("GET", url, {}))
        assert len(heard) == 1


def test_a_url_is_sent_as_it_is_spelled(network, api):
    network.send(Request("GET", f"{api.url}/a/%2E%2E/b%7E?q=%41", {}))
    assert api.seen[0].target == "/a/%2E%2E/b%7E?q=%41"


def test_utf8_in_location_and_link_is_encoded_once_and_replays(project, api):
    def on_the_wire(text):
        return text.encode().decode("latin-1")

    api.routes = {
        "/items": reply(status=302, Location=on_the_wire("/tõrva")),
        "/t%C3%B5rva": reply(TWO[:1], Link=on_the_wire('</järg?q=š>; rel="next"')),
        "/j%C3%A4rg": reply(TWO[1:]),
    }
    project.run("--haulwork-record", task=task(fetch(pagination={"type": "next_url"}), load())).is_quiet()
    assert api.seen[-1].target == "/j%C3%A4rg?q=%C5%A1"
    project.run().is_quiet().says("3 requests, 2 rows")


def test_tls_through_a_proxys_tunnel(network, project, monkeypatch):
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    project.write(files={"/ca.pem": authority.cert_pem.bytes()})
    asked = []

    def tunnel(listener, port):
        with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", port)) as server:
            asked.append(client.recv(4096).split()[0])
            client.sendall(OK + b"\r\n")
            other = {client: server, server: client}
            while data := (ready := select.select(other, [], [])[0][0]).recv(4096):
                other[ready].sendall(data)

    with Api(context) as secure, socket.create_server(("127.0.0.1", 0)) as listener:
        secure.routes["/items"] = reply(TWO)
        threading.Thread(target=tunnel, args=(listener, secure.server_port), daemon=True).start()
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(project.root / "ca.pem"))
        assert network.send(Request("GET", f"{secure.url}/items", {})).json == TWO
        assert (asked, secure.seen[0].target) == ([b"CONNECT"], "/items")


def test_a_host_with_an_accent(network, api, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", api.url)
    network.send(Request("GET", "http://tõrva.test/a", {}))
    assert (api.seen[0].target, api.seen[0].headers["Host"]) == ("http://xn--trva-0qa.test/a", "xn--trva-0qa.test")
    assert origin_of("http://Tõrva.test") == origin_of("http://xn--trva-0qa.test:80")


def test_a_cookie_lasts_for_the_redirects_on_its_origin(project, api):
    with Api() as other:
        other.routes["*"] = reply(TWO)
        api.routes = {
            "/items": reply(status=302, Location="/b", Set_Cookie="a=1"),
            "/b": reply(status=302, Location="/c", Set_Cookie="b=2"),
            "/c": reply(status=302, Location=other.url),
        }
        project.run("--haulwork-live", task=task(fetch(), fetch(), load())).is_green()
        assert [request.headers["Cookie"] for request in api.seen] == [None, "a=1", "a=1; b=2"] * 2
        assert other.seen[0].headers["Cookie"] is None


def test_a_fake_may_carry_the_headers_of_a_captured_reply(project):
    headers = {"Content-Encoding": "gzip", "Content-Length": 9999, "Transfer-Encoding": "chunked"}
    test = scenario(fake(TWO) | {"reply": {"json": TWO, "headers": headers}}, row_count=2)
    project.run(task=SIMPLE, test=test).is_quiet()


def test_a_document_is_fetched_without_credentials(network, api):
    api.routes = {"/old": reply(status=301, Location="/new"), "/new": reply({"a": 1})}
    assert fetch_document(network, api.url.replace("//", "//me:pw@") + "/old").json == {"a": 1}
    assert [request.headers["Authorization"] for request in api.seen] == [None, None]
    with pytest.raises(TransportError, match="404"):
        fetch_document(network, f"{api.url}/gone")
