"""Runs the end of one build on a thread, while the job starts the next.

That end is flushing or uploading, and then finalizing. It mostly waits for a disk or a server.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

BRIEF_SECONDS = 1.0  # how long a fork or an exit waits for one

_running: set[Task] = set()


class Task:
    """Not on an executor: that delays Ctrl-C, and refuses work once the main thread has ended."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._run, args=[work], name="snapreg-finishing", daemon=True, context=Context()
        )
        _running.add(self)
        try:
            self._thread.start()
        except RuntimeError:  # no thread is to be had
            _running.discard(self)
            work()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def wait(self, timeout: float | None = None) -> None:
        if self.is_running and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def join(self) -> None:
        """Waits, and raises what the work raised."""
        self.wait()
        if self._error:
            raise self._error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error
        _running.discard(self)


def _before_fork() -> None:
    """A child must not inherit a lock that one of these holds. None delays more than one fork."""
    with suppress(KeyError):
        while True:
            _running.pop().wait(BRIEF_SECONDS)


os.register_at_fork(before=_before_fork)
