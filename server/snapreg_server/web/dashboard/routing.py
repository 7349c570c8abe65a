"""Which address gives which page, and what an error looks like."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from snapreg._common.addresses import Address, Endpoint
from snapreg.errors import InvalidArgument, NotFound, Unavailable
from snapreg_server.registry.core import Registry
from snapreg_server.store import status
from snapreg_server.store.session import Session
from snapreg_server.web.dashboard import overview, runs, snapshots
from snapreg_server.web.dashboard.inputs import Inputs
from snapreg_server.web.dashboard.rendering import Context, render

View = Callable[[Session, Inputs], Context]

_STATUSES = {
    InvalidArgument.code: HTTPStatus.BAD_REQUEST,
    NotFound.code: HTTPStatus.NOT_FOUND,
}
_HEADERS = {"Cache-Control": "no-store"}


def routes(registry: Registry, grpc_address: Endpoint) -> list[BaseRoute]:
    def page(path: str, template: str, view: View) -> Route:
        async def answer(request: Request) -> Response:
            inputs = Inputs(request.query_params)

            def gather(db: Session) -> Context:
                return {**view(db, inputs), "inputs": inputs, "now": status.read(db).now}

            try:
                context = await registry.database.read(gather, heavy=True)
            except (InvalidArgument, NotFound, Unavailable) as error:
                code = _STATUSES.get(error.code, HTTPStatus.SERVICE_UNAVAILABLE)
                # The overview goes on refreshing, so that it comes back with the database.
                problem = {"status": code, "message": str(error), "refreshes": path == "/"}
                return await _respond("error.html", problem, code)
            context["address"] = _as_seen(grpc_address, request)
            return await _respond(template, context, HTTPStatus.OK)

        return Route(path, answer)

    # Every page is at the top level, so relative links also work under a proxy's prefix.
    return [
        page("/", "overview.html", overview.view),
        page("/snapshots", "snapshots.html", snapshots.search),
        page("/snapshot", "snapshot.html", snapshots.one),
        page("/runs", "runs.html", runs.recent),
        page("/run", "run.html", runs.one),
        Mount("/static", StaticFiles(packages=[(__package__, "static")])),
    ]


async def not_found(request: Request, error: Exception) -> Response:
    code, path = HTTPStatus.NOT_FOUND, request.scope["path"]
    top = "../" * (request.scope["raw_path"].count(b"/") - 1)
    problem = {"status": code, "message": f"There is no page at {path}", "top": top}
    return await _respond("error.html", problem, code)


def _as_seen(address: Endpoint, request: Request) -> Endpoint:
    """A server that listens everywhere goes by the name under which the browser reached it."""
    if isinstance(address, Address) and address.host in ("0.0.0.0", "::"):
        return address._replace(host=request.url.hostname or address.host)
    return address


async def _respond(template: str, context: Context, code: HTTPStatus) -> Response:
    return HTMLResponse(await asyncio.to_thread(render, template, context), code, _HEADERS)
