"""What the HTTP port serves, and the guard in front of all of it."""

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from snapreg._common.addresses import Address, Endpoint
from snapreg.errors import InvalidArgument, Overloaded, Unauthenticated
from snapreg_server.admission import Lane, RefusalLog
from snapreg_server.metrics import Metrics
from snapreg_server.registry.core import Registry
from snapreg_server.security import Security
from snapreg_server.web import dashboard

_MAX_PAGES = 64  # they share the database's readers with gRPC
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; "
        b"script-src 'self'; connect-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
]
_FOREIGN_HOST = PlainTextResponse("Address this server as localhost or 127.0.0.1.\n", 421)
_NO_TOKEN = PlainTextResponse(
    "Give a token as the password, with any user name, or as `Authorization: Bearer TOKEN`.\n",
    401,
    {"www-authenticate": 'Basic realm="snapreg"'},
)


class Site:
    """An ASGI application."""

    def __init__(
        self,
        registry: Registry,
        security: Security,
        metrics: Metrics,
        listen: Address,
        grpc_address: Endpoint,
    ) -> None:
        async def health(request: Request) -> Response:
            if registry.healthy:
                return PlainTextResponse("ok\n")
            return PlainTextResponse("the database does not answer\n", 503)

        def scrape(request: Request) -> Response:
            return Response(metrics.scrape(), media_type="text/plain; version=0.0.4")

        routes = [Route("/healthz", health), Route("/metrics", scrape)]
        self._routes = Starlette(
            routes=[*routes, *dashboard.routes(registry, grpc_address)],
            exception_handlers={404: dashboard.not_found},
        )
        self._security = security
        self._listen = listen
        self._pages = Lane("pages", _MAX_PAGES)
        self._refusals = RefusalLog()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        try:
            await self._guarded(scope, receive, send_with_headers)
        except (Unauthenticated, Overloaded) as error:
            self._refusals.add(scope["path"], str(Address(*scope["client"])), error)
            busy = isinstance(error, Overloaded)
            refusal = PlainTextResponse(f"{error}\n", 503) if busy else _NO_TOKEN
            await refusal(scope, receive, send_with_headers)

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        # A web page can point its own name at 127.0.0.1, and would then be allowed to read ours.
        if self._listen.is_loopback and not _names_loopback(headers.get("host", "")):
            return await _FOREIGN_HOST(scope, receive, send)
        if scope["path"] != "/healthz":
            self._security.authorize(headers.get("authorization", ""), writes=False)
        if scope["path"] in ("/healthz", "/metrics"):  # most needed under overload
            return await self._routes(scope, receive, send)
        self._pages.enter()
        try:
            return await self._routes(scope, receive, send)
        finally:
            self._pages.leave()


def _names_loopback(host: str) -> bool:
    has_port = ":" in host.rpartition("]")[2]
    try:
        return Address.parse(host if has_port else f"{host}:80").is_loopback
    except InvalidArgument:
        return False
