"""The read-only dashboard: pages rendered on the server, with no scripts."""

from snapreg_server.web.dashboard.routing import routes

__all__ = ["routes"]
