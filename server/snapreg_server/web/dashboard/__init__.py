"""The read-only dashboard: pages rendered on the server."""

from snapreg_server.web.dashboard.routing import not_found, routes

__all__ = ["not_found", "routes"]
