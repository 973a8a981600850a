"""The HTTP endpoints: metrics, probes and the live page."""

import asyncio
import base64
import hmac
import ipaddress
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from streamcell.monitoring.report import Report
from streamcell.monitoring.settings import PORT_MEND, Http
from streamcell.stream.errors import StreamcellError

log = logging.getLogger("streamcell")

Handler = Callable[[web.Request], Awaitable[web.Response]]

_PAGE = Path(__file__).with_name("page")
_KINDS = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".txt": "text/plain"}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Subject(Protocol):
    """One worker, or all those of a host."""

    async def report(self) -> Report: ...

    async def view(self, parameters: Mapping[str, str]) -> dict[str, Any]:
        """What the page draws of the flows. `parameters` are those of a `Query`."""


def listen(http: Http, fix: str = PORT_MEND) -> socket.socket:
    try:
        if http.host == "::":
            is_dual = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if is_dual else socket.AF_INET
            return socket.create_server(("", http.port), family=family, dualstack_ipv6=is_dual)
        family, _, _, _, address = socket.getaddrinfo(http.host, http.port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "no such host"
        raise StreamcellError(
            f"cannot serve HTTP on {http.host}:{http.port} ({cause.lower()}); {fix}"
        ) from None


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serving(listener: socket.socket, http: Http, name: str, subject: Subject) -> AsyncIterator[None]:
    is_local = _is_loopback(listener.getsockname()[0])
    runner = web.AppRunner(application(http, is_local, name, subject), access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        page = "the live page at /" if is_local or http.token else "no live page, for [http] has no token"
        log.info("serving %s with /metrics, /healthz, /readyz and %s", address_of(listener), page)
        yield
    finally:
        await runner.cleanup()


def application(http: Http, is_local: bool, name: str, subject: Subject) -> web.Application:
    async def metrics(request: web.Request) -> web.Response:
        body = (await subject.report()).exposition(name)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def health(request: web.Request) -> web.Response:
        return _verdict((await subject.report()).stuck)

    async def readiness(request: web.Request) -> web.Response:
        return _verdict((await subject.report()).unready)

    async def view(request: web.Request) -> web.Response:
        report, flows = await asyncio.gather(subject.report(), subject.view(dict(request.query)))
        content = {"pipeline": name, "now": 1000 * time.time(), **flows, **report.to_plain()}
        return web.Response(body=orjson.dumps(content), content_type="application/json")

    async def asset(file: Path, request: web.Request) -> web.Response:
        content = await asyncio.to_thread(file.read_bytes)
        return web.Response(body=content, content_type=_KINDS[file.suffix], charset="utf-8")

    async def private(handler: Handler, request: web.Request) -> web.Response:
        _admit(request, http, is_local)
        response = await handler(request)
        response.headers.update(_PAGE_HEADERS)
        return response

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    app.router.add_get("/healthz", health)
    app.router.add_get("/readyz", readiness)
    app.router.add_get("/view", partial(private, view))
    for file in (file for file in _PAGE.rglob("*") if file.suffix in _KINDS):
        path = file.relative_to(_PAGE).as_posix().removesuffix("index.html")
        app.router.add_get(f"/{path}", partial(private, partial(asset, file)))
    return app


def _verdict(problems: list[str]) -> web.Response:
    return web.Response(status=503 if problems else 200, text="\n".join(problems or ["ok"]) + "\n")


def _admit(request: web.Request, http: Http, is_local: bool) -> None:
    if http.token:
        expected = http.token.get_secret_value().strip().encode()
        if not hmac.compare_digest(_offered_token(request), expected):
            raise web.HTTPUnauthorized(
                text="Give the token of [http] as the password, with any user name.\n",
                headers={"WWW-Authenticate": 'Basic realm="streamcell", charset="UTF-8"'},
            )
    # Another name for this host is a proxy's, or that of a site which points its own name here to read us.
    elif not (is_local and _is_loopback(_host_of(request))):
        raise web.HTTPForbidden(text="The live page shows plant data. Off loopback, set a token in [http].\n")


def _offered_token(request: web.Request) -> bytes:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.encode(errors="replace")


def _host_of(request: web.Request) -> str:
    with suppress(ValueError):
        return request.url.host or ""
    return ""


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
