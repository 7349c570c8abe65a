"""What the HTTP port serves, and the guard in front of all of it."""

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from snapreg.addresses import Address
from snapreg.errors import InvalidArgument
from snapreg_server.registry.core import Registry
from snapreg_server.web import dashboard

_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; "
        b"base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
]


def site(registry: Registry, listen: Address) -> ASGIApp:
    async def health(request: Request) -> Response:
        if registry.healthy:
            return PlainTextResponse("ok\n")
        return PlainTextResponse("the database does not answer\n", 503)

    pages = Starlette(routes=[Route("/healthz", health), *dashboard.routes(registry)])

    def refusal(scope: Scope) -> Response | None:
        # A web page can point its own name at 127.0.0.1, and would then be allowed to read ours.
        if listen.is_loopback and not _names_loopback(Headers(scope=scope).get("host", "")):
            return PlainTextResponse("Address this server as localhost or 127.0.0.1.\n", 421)
        return None

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        await (refusal(scope) or pages)(scope, receive, send_with_headers)

    return guarded


def _names_loopback(host: str) -> bool:
    has_port = ":" in host.rpartition("]")[2]
    try:
        return Address.parse(host if has_port else f"{host}:80").is_loopback
    except InvalidArgument:
        return False
