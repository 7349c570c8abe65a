"""Runs plans, blocking the calling thread."""

import time
from collections.abc import Coroutine, Generator
from typing import Any, TypeVar

import grpc

from snapreg._rpc.channels import Channels, translated
from snapreg._rpc.link import Unreachable
from snapreg._rpc.settings import Settings
from snapreg._rpc.steps import Call, Open, Plan, Receive, Sleep, Step, Work

T = TypeVar("T")


class Driver:
    def __init__(self, settings: Settings) -> None:
        self._channels = Channels(settings, grpc)

    def run(self, plan: Plan[T]) -> T:
        resume, value = plan.send, None
        try:
            while True:
                step = resume(value)
                try:
                    resume, value = plan.send, self._perform(step)
                except BaseException as error:  # Ctrl-C too, so that the plan can tidy up
                    resume, value = plan.throw, error
        except StopIteration as done:
            result: T = done.value
            return result
        finally:
            plan.close()

    def close(self) -> None:
        for channel in self._channels.detach():
            channel.close()

    def _perform(self, step: Step) -> Any:
        if isinstance(step, Work):
            result = step.function()  # outside the `try`, since a user's RpcError is not ours
            if isinstance(result, Coroutine | Generator):  # its body has not run
                result.close()
                raise TypeError("a build must do its work when called; snapreg.aio awaits one")
            return result
        channels = self._channels
        try:
            match step:
                case Call(address, method, request, timeout):
                    return channels.method(address, method)(request, timeout, channels.metadata)
                case Open(address, method, request):
                    return channels.method(address, method)(request, None, channels.metadata)
                case Receive(stream):
                    return next(stream)
                case Sleep(seconds):
                    return time.sleep(seconds)
        except grpc.RpcError as error:
            raise translated(error) from None
        except StopIteration:
            raise Unreachable("the stream ended") from None
