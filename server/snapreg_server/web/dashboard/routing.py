"""Which address gives which page, and what an error looks like."""

import asyncio
from collections.abc import Callable
from functools import partial
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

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


def routes(registry: Registry) -> list[BaseRoute]:
    """Call it on the registry's event loop. The pages may be served from another."""
    loop = asyncio.get_running_loop()

    async def count_waiters() -> dict[str, int]:
        return registry.signals.waiters()

    def waiters() -> dict[str, int]:
        return asyncio.run_coroutine_threadsafe(count_waiters(), loop).result()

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
            return await _respond(template, context, HTTPStatus.OK)

        return Route(path, answer)

    # Every page is at the top level, so relative links also work under a proxy's prefix.
    return [
        page("/", "overview.html", partial(overview.view, waiters=waiters)),
        page("/snapshots", "snapshots.html", snapshots.search),
        page("/snapshot", "snapshot.html", snapshots.one),
        page("/runs", "runs.html", runs.recent),
        page("/run", "run.html", runs.one),
        Mount("/static", StaticFiles(packages=[(__package__, "static")])),
    ]


async def _respond(template: str, context: Context, code: HTTPStatus) -> Response:
    return HTMLResponse(await asyncio.to_thread(render, template, context), code, _HEADERS)
