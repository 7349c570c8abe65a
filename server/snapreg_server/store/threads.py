"""Threads that run blocking calls for an event loop.

`run_in_executor` takes two futures and several locks for each call, and passes the GIL back and
forth more often. That came to about 6% of the server's work for a lone writer.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

type _Call = tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]


class Threads:
    def __init__(self, count: int, name: str) -> None:
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def run[T](self, function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        """A call that is cancelled before its turn is not made."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.put((future, function, arguments))
        return future

    async def close(self) -> None:
        """Lets the calls so far finish."""
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            await asyncio.to_thread(thread.join)

    def _serve(self) -> None:
        while call := self._calls.get():
            future, outcome = call[0], None
            if not future.cancelled():
                outcome = _attempt(*call[1:])
                with suppress(RuntimeError):  # its loop has closed
                    future.get_loop().call_soon_threadsafe(_settle, future, *outcome)
            del call, future, outcome  # or an idle thread would keep a large request or answer


def _attempt(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    try:
        return function(*arguments), None
    except BaseException as error:
        return None, error


def _settle(future: asyncio.Future[Any], result: object, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
