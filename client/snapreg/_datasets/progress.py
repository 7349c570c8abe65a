"""Shows a build or a wait: as a bar on a terminal, and as log lines anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Any

from snapreg.v1.resources_pb2 import Progress

log = logging.getLogger("snapreg.progress")
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)  # a job that waits for hours must not look hung

_LOG_SECONDS = 30

_reporter: ContextVar[Callable[[Progress], None] | None] = ContextVar("reporter", default=None)
_muted = ContextVar("muted", default=False)


def report_progress(elements: int, *, total: int = 0, bytes: int = 0) -> None:
    """Call it inside a `build` to show how far it is, here and to the jobs that wait.

    It raises LeaseLost if another job has taken over. Outside a build it does nothing.
    """
    if reporter := _reporter.get():
        reporter(Progress(elements=elements, total_elements=total, bytes=bytes))


@contextmanager
def reporting_to(reporter: Callable[[Progress], None]) -> Iterator[None]:
    before = _reporter.get()
    _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.set(before)


@contextmanager
def muted() -> Iterator[None]:
    """Within it builds show no lines of their own."""
    with _muted.set(True):
        yield


def say(text: str) -> None:
    """One line, which a job that has not set up logging shows too."""
    if log.hasHandlers():
        log.info("snapreg: %s", text)
    else:
        print(f"snapreg: {text}", file=sys.stderr)


class Tally:
    """One line for many builds."""

    def __init__(self, title: str, total: int, count_done: Callable[[], int]) -> None:
        self._title, self._total, self._count_done = title, total, count_done
        self._display = Display(is_outer=True)

    @contextmanager
    def shown(self) -> Iterator[None]:
        with closing(self._display), muted():
            yield

    def show(self, doing: str) -> None:
        done = Progress(elements=self._count_done(), total_elements=self._total)
        self._display.show(f"{doing} {self._title}", done)


class Display:
    def __init__(self, *, is_outer: bool = False) -> None:
        self._is_outer = is_outer
        self._title = ""
        self._bar: Any = None
        self._due = 0.0

    def show(self, title: str, progress: Progress) -> None:
        if _muted.get() and not self._is_outer:
            return
        if title != self._title:
            self.close()
            self._title, self._due = title, 0
        if not log.isEnabledFor(logging.INFO):
            return
        if sys.stderr and sys.stderr.isatty():
            self._draw(progress)
        elif time.monotonic() >= self._due:
            self._due = time.monotonic() + _LOG_SECONDS
            total = f" of {progress.total_elements:,}" if progress.total_elements else ""
            say(title + f": {progress.elements:,}{total}" * bool(progress.elements))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _draw(self, progress: Progress) -> None:
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(desc=self._title, initial=progress.elements, leave=False, miniters=0)
        self._bar.total = progress.total_elements or None
        self._bar.update(progress.elements - self._bar.n)
