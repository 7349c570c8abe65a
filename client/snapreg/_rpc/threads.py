"""Blocking work, awaited."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any


async def in_thread[T](function: Callable[..., T], *arguments: Any) -> T:
    """`asyncio.to_thread` with a new thread, since long waits would fill its pool."""
    loop = asyncio.get_running_loop()
    # As a value, since a future cannot hold a StopIteration as its exception.
    outcome: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def settle(result: Any, error: BaseException | None) -> None:
        if not outcome.done():
            outcome.set_result((result, error))

    def work() -> None:
        result = error = None
        try:
            result = function(*arguments)
        except BaseException as caught:
            error = caught
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle, result, error)

    run = contextvars.copy_context().run
    threading.Thread(target=run, args=[work], name="snapreg-worker", daemon=True).start()
    value: T
    value, error = await outcome
    if error is not None:
        raise error
    return value
