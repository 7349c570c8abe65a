"""The dashboard's pages."""

from starlette.routing import BaseRoute

from snapreg_server.registry.core import Registry


def routes(registry: Registry) -> list[BaseRoute]:
    return []
