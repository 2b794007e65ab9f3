"""The real transport: urllib3, with the environment's proxy and CA settings."""

import ipaddress
import os
import socket
import ssl
import threading
from urllib.parse import unquote, urlsplit

import urllib3
from urllib3 import exceptions
from urllib3.connectionpool import HTTPConnectionPool

from pytest_haulwork.core.textfiles import MAX_DATA_BYTES, MEGABYTE
from pytest_haulwork.http.messages import Reply, Request, TransportError, origin_of

_DEFAULT_HEADERS = {"User-Agent": "pytest-haulwork", "Accept": "*/*", "Accept-Encoding": "gzip, deflate"}
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")
_MAX_CONNECTIONS = 256


class Network:
    is_real = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pools: dict[tuple[str, str], tuple[HTTPConnectionPool, bool]] = {}
        self._tls: ssl.SSLContext | None = None

    def send(self, request: Request) -> Reply:
        parts = urlsplit(request.url)
        given = {name.lower() for name in request.headers}
        headers = {name: value for name, value in _DEFAULT_HEADERS.items() if name.lower() not in given}
        try:
            pool, wants_whole_url = self._pool(parts.scheme, parts.netloc)
            target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            response = pool.urlopen(
                request.method,
                request.url if wants_whole_url else target,
                body=request.body,
                headers=headers | request.headers,
                timeout=urllib3.Timeout(connect=request.timeout[0], read=request.timeout[1]),
                retries=False,
                redirect=False,
                assert_same_host=False,
                preload_content=False,
            )
            return Reply(response.status, response.headers.iteritems(), _read(response))
        except (exceptions.HTTPError, OSError, ValueError) as error:
            raise _explained(error, parts.hostname or "", request.timeout) from None

    def close(self) -> None:
        for pool, _ in self._pools.values():
            pool.close()

    def _pool(self, scheme: str, netloc: str) -> tuple[HTTPConnectionPool, bool]:
        with self._lock:
            if (scheme, netloc) not in self._pools:
                self._pools[scheme, netloc] = self._open_pool(f"{scheme}://{netloc}")
            return self._pools[scheme, netloc]

    def _open_pool(self, url: str) -> tuple[HTTPConnectionPool, bool]:
        scheme, host, port = origin_of(url)
        if scheme == "https" and self._tls is None:
            self._tls = _tls_context()
        manager = urllib3.PoolManager(maxsize=_MAX_CONNECTIONS, ssl_context=self._tls)
        if proxy := _proxy_for(scheme, host, port):
            address = urllib3.util.parse_url(proxy if "//" in proxy else f"http://{proxy}")
            credentials = urllib3.make_headers(proxy_basic_auth=unquote(address.auth) if address.auth else None)
            manager = urllib3.ProxyManager(
                address._replace(auth=None).url, proxy_headers=credentials, **manager.connection_pool_kw
            )
        return manager.connection_from_url(url), bool(proxy) and scheme == "http"


def _read(response: urllib3.BaseHTTPResponse) -> bytes:
    """Read in steps, so that a small body that unpacks to gigabytes is stopped."""
    length = getattr(response, "length_remaining", None)
    too_large = (length or 0) > MAX_DATA_BYTES
    if length is not None and not too_large and "content-encoding" not in response.headers:
        return response.read()
    chunks, size = [], 0
    while not too_large and (chunk := response.read(4 * MEGABYTE)):
        chunks.append(chunk)
        size += len(chunk)
        too_large = size > MAX_DATA_BYTES
    if too_large:
        response.close()
        reason = f"the reply is larger than the limit of {MAX_DATA_BYTES // MEGABYTE} MB"
        raise TransportError(reason, "ask for less at a time, with `pagination` or `repeat`", transient=False)
    response.release_conn()
    return b"".join(chunks)


def _tls_context() -> ssl.SSLContext:
    import certifi

    bundle = next(filter(None, map(os.environ.get, _CA_VARIABLES)), None) or certifi.where()
    context = urllib3.util.create_urllib3_context()
    try:
        context.load_verify_locations(*((None, bundle) if os.path.isdir(bundle) else (bundle,)))
    except OSError:
        remedy = f"correct {next(filter(os.environ.get, _CA_VARIABLES), 'the installation of certifi')}"
        raise TransportError(f"the CA bundle {bundle} cannot be read", remedy, transient=False) from None
    return context


def _proxy_for(scheme: str, host: str, port: int) -> str | None:
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    ranges = [entry.strip() for entry in proxies.get("no", "").split(",") if "/" in entry]
    if proxy_bypass(f"{host}:{port}") or any(_in_range(host, entry) for entry in ranges):
        return None
    return proxies.get(scheme) or proxies.get("all")


def _in_range(host: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False


def _explained(error: BaseException, host: str, timeout: tuple[float, float]) -> TransportError:
    cause = error.args[0] if error.args and isinstance(error.args[0], BaseException) else error.__cause__
    match error:
        case exceptions.ProxyError() | exceptions.ProxySchemeUnknown():
            return TransportError("the proxy did not let it through", "check HTTPS_PROXY, HTTP_PROXY and NO_PROXY")
        case exceptions.NameResolutionError() | socket.gaierror():
            return TransportError(f"DNS does not know the host {host}", "check the alias's `url`")
        case exceptions.NewConnectionError():
            reason = getattr(cause, "strerror", None) or "no answer"
            return TransportError(f"cannot connect to {host}: {reason.lower()}", "check the alias's `url`")
        case exceptions.TimeoutError():
            seconds = timeout[0] if isinstance(error, exceptions.ConnectTimeoutError) else timeout[1]
            return TransportError(
                f"a timeout: the API did not answer in {seconds:g} s", "raise `timeout`", kind="timeout"
            )
        case exceptions.SSLError() if isinstance(cause, ssl.CertificateError):
            reason = f"the TLS certificate of {host} is not trusted: {getattr(cause, 'verify_message', cause)}"
            return TransportError(reason, "name your CA's file in SSL_CERT_FILE or REQUESTS_CA_BUNDLE", transient=False)
        case exceptions.SSLError():
            return TransportError(f"the TLS connection to {host} failed", "check that this port speaks https")
        case exceptions.DecodeError():
            return TransportError("the reply's compression is damaged", "set the header `Accept-Encoding: identity`")
        case ValueError():
            return TransportError("the URL is not valid", "check the alias's `url` and `path`", transient=False)
    cut_off = "IncompleteRead" in repr(error) or "ended prematurely" in str(error)
    return TransportError("the reply was cut off" if cut_off else "the connection was lost", "check the API")
