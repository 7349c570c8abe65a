"""Lets an asyncio task run blocking code that talks to the registry.

The code runs in a thread. Whatever it needs awaited, be it a call or a user's `async def`, it hands
back to the task and waits for. So the task owns the claims, and cancelling it reaches the code.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import Context, copy_context
from typing import Any

from snapreg._rpc.aio_transport import AioTransport
from snapreg._rpc.claims import Attempt
from snapreg._rpc.client import RegistryClient
from snapreg._rpc.session import Session, drop_all
from snapreg._rpc.steps import Plan
from snapreg._rpc.threads import in_thread

_Request = tuple[Callable[[], Awaitable[Any]], Context, Future[Any]]


class Bridge(RegistryClient):
    """A blocking client for one piece of work."""

    _calls_during_builds = False  # the task awaits one thing at a time

    def __init__(self, session: Session, transport: AioTransport) -> None:
        self._open(session)
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._requests: asyncio.Queue[_Request | None] = asyncio.Queue()
        self._lock = threading.Lock()
        self._unanswered: set[Future[Any]] = set()
        self._over = False
        self._attempts: list[Attempt] = []

    async def serve[T](self, work: Callable[[RegistryClient], T]) -> T:
        """Runs `work` with this client. If cancelled, it frees claims and pins, and leaves."""
        worker = asyncio.ensure_future(self._outcome(work))
        try:
            while request := await self._requests.get():
                await self._answer(*request)
            result: T
            result, error = await worker
        except BaseException as stop:
            worker.cancel()
            self._end()
            if drop_all(attempt.pin for attempt in self._attempts):
                await self._transport.run(self._session.execution.flush())
            for attempt in self._attempts:
                await self._transport.run(attempt.leave(stop))
            raise
        if error:
            raise error
        return result

    async def _outcome[T](self, work: Callable[[RegistryClient], T]) -> tuple[Any, Any]:
        def guarded() -> tuple[Any, Any]:
            try:
                return work(self), None
            except BaseException as error:  # as a value, or a SystemExit would stop the loop
                return None, error

        try:
            return await in_thread(guarded)
        finally:
            self._requests.put_nowait(None)

    async def _answer(
        self, function: Callable[[], Awaitable[Any]], context: Context, answer: Future[Any]
    ) -> None:
        tokens = [variable.set(value) for variable, value in context.items()]
        try:
            answer.set_result(await function())
        except Exception as error:
            answer.set_exception(error)
        finally:
            for token in tokens:
                token.var.reset(token)

    def _end(self) -> None:
        with self._lock:
            self._over = True
            for answer in self._unanswered:
                if not answer.done():
                    answer.set_exception(asyncio.CancelledError())

    def _await[T](self, function: Callable[[], Awaitable[T]]) -> T:
        answer: Future[T] = Future()
        with self._lock:
            if self._over:
                raise asyncio.CancelledError
            self._unanswered.add(answer)
        try:
            request = function, copy_context(), answer
            self._loop.call_soon_threadsafe(self._requests.put_nowait, request)
            return answer.result()
        finally:
            with self._lock:
                self._unanswered.discard(answer)

    def _run[T](self, plan: Plan[T]) -> T:
        async def run() -> T:
            result = await self._transport.run(plan)
            if isinstance(result, Attempt):
                self._attempts.append(result)
            return result

        return self._await(run)

    def _finish(self, result: Any) -> Any:
        return self._await(lambda: result) if isinstance(result, Awaitable) else result
