"""Runs plans on an asyncio event loop."""

import asyncio
from contextlib import suppress
from typing import Any

import grpc

from snapreg._rpc import exchange, forks
from snapreg._rpc.channels import Channels
from snapreg._rpc.session import Session
from snapreg._rpc.statuses import Unreachable, translated
from snapreg._rpc.steps import Call, Open, Plan, Receive, Sleep, Step
from snapreg._rpc.threads import in_thread
from snapreg.errors import Misuse


class AioTransport:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._loop: asyncio.AbstractEventLoop | None = None

    async def run[T](self, plan: Plan[T]) -> T:
        resume, value = plan.send, None
        try:
            while True:
                step = resume(value)
                try:
                    resume, value = plan.send, await self._perform(step)
                except BaseException as error:  # cancellation too, so that the plan can tidy up
                    resume, value = plan.throw, error
        except StopIteration as done:
            result: T = done.value
            return result
        finally:
            plan.close()

    async def close(self) -> None:
        if not forks.is_child():
            self._follow_loop()
            for channel in self._channels.detach():
                await channel.close()

    def _follow_loop(self) -> None:
        """A channel belongs to one event loop, and each `asyncio.run` has its own."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            if self._loop and not self._loop.is_closed():
                raise Misuse("another event loop has this client. Make one for each loop.")
            settings = self._session.settings
            self._loop, self._channels = loop, Channels(settings, grpc.aio)
            self._exchanges = {each: _Exchange(self._channels) for each in settings.addresses}

    async def _perform(self, step: Step) -> Any:
        cancellations = _cancellations()
        try:
            return await self._dispatch(step)
        except asyncio.CancelledError:
            if _cancellations() != cancellations:
                raise
            # gRPC reports a call that a timer or `close` ended as if this task had been cancelled.
            raise Unreachable(exchange.TOO_LATE) from None

    async def _dispatch(self, step: Step) -> Any:
        if isinstance(step, Sleep):
            return await asyncio.sleep(step.seconds)
        if not forks.is_child():
            self._follow_loop()
            method, metadata = self._channels.method, self._channels.metadata
            match step:
                case Call(address, name, request, timeout):
                    stream: Any = self._exchanges[address]
                    if exchange.suits(step) and not stream.in_use:
                        return await stream.call(step)
                    try:
                        return await method(address, name)(
                            request, timeout=timeout, metadata=metadata
                        )
                    except grpc.RpcError as error:
                        raise translated(error) from None
                case Open(address, name, request):
                    stream = _Stream(method(address, name)(request, metadata=metadata))
                    return forks.never_freed_in_a_child(stream)
                case Receive(stream):
                    return await stream.read()
        return await in_thread(self._session.connection.transport.perform, step)


class _Exchange:
    """As `exchange.Exchange`, for one event loop."""

    def __init__(self, channels: Channels) -> None:
        self.in_use = False
        self._channels = channels
        self._call: Any = None
        self._sent = 0
        self._timer: asyncio.TimerHandle
        forks.never_freed_in_a_child(self)

    async def call(self, step: Call) -> Any:
        request, call = exchange.wrapped(step), self._call
        self._sent += len(request)
        if is_new := call is None or call.done() or self._sent > exchange.STREAM_BYTES:
            if call:
                call.cancel()
            method = self._channels.method(step.address, "Exchange")
            call = self._call = method(metadata=self._channels.metadata)
            self._sent = len(request)
        self.in_use = True
        self._timer = asyncio.get_running_loop().call_later(step.timeout, self._expire)
        try:
            if is_new:
                await _started_or_ended(call)
            # A write fails only if the stream has ended, and the read then says why.
            with suppress(asyncio.InvalidStateError, grpc.RpcError):
                await call.write(request)
            answer = await call.read()
        except BaseException as error:
            call.cancel()
            if isinstance(error, grpc.RpcError):
                raise translated(error) from None
            raise
        finally:
            self._timer.cancel()
            self.in_use = False
        if answer is grpc.aio.EOF:
            raise Unreachable("the stream ended")
        return exchange.unwrapped(step, answer)

    def _expire(self) -> None:
        loop = asyncio.get_running_loop()
        grace = exchange.grace(loop.time() - self._timer.when())
        self._timer = loop.call_later(grace, self._call.cancel)


def _cancellations() -> int:
    task = asyncio.current_task()
    return task.cancelling() if task else 0


async def _started_or_ended(call: Any) -> None:
    """A write waits for its stream to start, and never wakes if that is cancelled first."""

    async def start() -> None:
        with suppress(grpc.RpcError):
            await call.wait_for_connection()

    starting = asyncio.create_task(start())
    call.add_done_callback(lambda _: starting.cancel())
    await asyncio.wait([starting])


class _Stream:
    def __init__(self, call: Any) -> None:
        self._call = call
        self._loop = asyncio.get_running_loop()

    def cancel(self) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._call.cancel)

    async def read(self) -> Any:
        try:
            if (response := await self._call.read()) is not grpc.aio.EOF:
                return response
        except grpc.RpcError as error:
            raise translated(error) from None
        raise Unreachable("the stream ended")
