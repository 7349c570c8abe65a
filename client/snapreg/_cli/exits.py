"""How a command ends: an exit code and one plain line, never a traceback."""

import logging
import os
import signal
import sys
from typing import Any

import click

from snapreg import errors
from snapreg._cli import output
from snapreg._common import display

NO = 1
USAGE = 2
UNAVAILABLE = 3
REFUSED = 4
FAILED = 5

SUMMARY = (
    f"Exit codes: 0 done; {NO} not found, or damage found; {USAGE} bad usage; "
    f"{UNAVAILABLE} no registry; {REFUSED} refused; {FAILED} failed."
)

_CODES: dict[type[Exception], int] = {
    errors.NotFound: NO,
    errors.InvalidArgument: USAGE,
    errors.Unavailable: UNAVAILABLE,
    errors.WrongState: REFUSED,
    errors.Unauthenticated: REFUSED,
    errors.PermissionDenied: REFUSED,
}


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        output.note(record.getMessage())


class Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        log, handler = logging.getLogger("snapreg"), _Notes()
        log.addHandler(handler)
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            # Python flushes once more as it exits, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(128 + signal.SIGPIPE)
        except click.UsageError as error:
            raise click.UsageError(display.printable(error.format_message()), error.ctx) from None
        except UnicodeEncodeError as error:
            raise click.UsageError(f"{error.object!a} is not valid {error.encoding}") from None
        except (errors.Error, OSError) as error:
            output.note(f"Error: {error}")
            ctx.exit(next((n for kind, n in _CODES.items() if isinstance(error, kind)), FAILED))
        finally:
            log.removeHandler(handler)
