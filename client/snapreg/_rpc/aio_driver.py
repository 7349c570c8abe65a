"""Runs plans on an asyncio event loop."""

import asyncio
import inspect
from typing import Any, TypeVar

import grpc

from snapreg._rpc.channels import Channels, translated
from snapreg._rpc.link import Unreachable
from snapreg._rpc.settings import Settings
from snapreg._rpc.steps import Call, Open, Plan, Receive, Sleep, Step, Work

T = TypeVar("T")


class AioDriver:
    def __init__(self, settings: Settings) -> None:
        self._channels = Channels(settings, grpc.aio)

    async def run(self, plan: Plan[T]) -> T:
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
        for channel in self._channels.detach():
            await channel.close()

    async def _perform(self, step: Step) -> Any:
        if isinstance(step, Work):
            result = await asyncio.to_thread(step.function)
            return await result if inspect.isawaitable(result) else result  # an `async def` build
        method, metadata = self._channels.method, self._channels.metadata
        try:
            match step:
                case Call(address, name, request, timeout):
                    return await method(address, name)(request, timeout=timeout, metadata=metadata)
                case Open(address, name, request):
                    return _Stream(method(address, name)(request, metadata=metadata))
                case Receive(stream):
                    return await stream.read()
                case Sleep(seconds):
                    return await asyncio.sleep(seconds)
        except grpc.RpcError as error:
            raise translated(error) from None


class _Stream:
    """gRPC reports a cancelled call as if the reading task had been cancelled; this does not."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self._loop = asyncio.get_running_loop()
        self._cancelled = False

    def cancel(self) -> None:
        self._cancelled = True
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._call.cancel)

    async def read(self) -> Any:
        try:
            if (response := await self._call.read()) is not grpc.aio.EOF:
                return response
        except asyncio.CancelledError:
            if not self._cancelled:
                raise
        raise Unreachable("the stream ended")
