"""Errors for the operator. Those for callers are in `snapreg.errors`."""

from snapreg.errors import Error


class SetupError(Error):
    """The server cannot start, or a command cannot run, as configured."""

    reason = "SETUP"
