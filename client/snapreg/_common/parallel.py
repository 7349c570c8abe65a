"""`map` on threads, since a disk or a store overlaps requests."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import Any

_BLOCK = 128
_QUICK_SECONDS = 0.0005  # under a request to a disk or a server, and over an answer from a cache


def each[T, R](
    function: Callable[[T], R],
    items: Sequence[T],
    threads: int = 16,
    progress: Callable[[int], None] | None = None,
) -> list[R]:
    """An error or Ctrl-C drops what has not started. `progress` runs on the calling thread.

    Not on an executor, which refuses work once the main thread has ended, and so at exit.
    """
    results: list[Any] = [None] * len(items)
    indexes = iter(range(len(items)))
    errors: list[BaseException] = []

    def work(report: Callable[[int], None] | None = None) -> None:
        try:
            for index in indexes:
                if errors:
                    return
                results[index] = function(items[index])
                if report:
                    report(index + 1)
        except BaseException as error:
            errors.append(error)

    helpers = []
    with suppress(RuntimeError):  # no thread is to be had, so this one does more
        for _ in range(min(threads, len(items)) - 1):
            helper = threading.Thread(
                target=work, name="snapreg-files", daemon=True, context=copy_context()
            )
            helper.start()
            helpers.append(helper)
    work(progress)
    if not errors or isinstance(errors[0], Exception):  # Ctrl-C does not wait for a long transfer
        try:
            for helper in helpers:
                helper.join()
        except BaseException as error:
            errors.insert(0, error)
    if errors:
        raise errors[0]
    return results


def each_if_slow[T, R](
    function: Callable[[T], R],
    items: Sequence[T],
    threads: int = 16,
    progress: Callable[[int], None] | None = None,
) -> list[R]:
    """For work that a cache may answer, where threads would only fight for the interpreter.

    It times the first item of each block, and gives the rest to threads only if that was slow.
    """
    results = []
    for start in range(0, len(items), _BLOCK):
        started = time.perf_counter()
        results.append(function(items[start]))
        rest = items[start + 1 : start + _BLOCK]
        is_quick = time.perf_counter() - started < _QUICK_SECONDS
        results += map(function, rest) if is_quick else each(function, rest, threads)
        if progress:
            progress(len(results))
    return results
