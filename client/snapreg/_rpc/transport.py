"""Runs plans, blocking the calling thread."""

import time
from abc import ABC, abstractmethod
from typing import Any

import grpc

from snapreg._rpc import forks
from snapreg._rpc.channels import Channels
from snapreg._rpc.exchange import Exchange, suits
from snapreg._rpc.settings import Settings
from snapreg._rpc.statuses import Unreachable, translated
from snapreg._rpc.steps import Block, Call, Open, Plan, Receive, Sleep, Step


class Transport(ABC):
    """Threads may share one. It serves only the process that made it."""

    def run[T](self, plan: Plan[T]) -> T:
        resume, value = plan.send, None
        try:
            while True:
                step = resume(value)
                try:
                    resume, value = plan.send, self.perform(step)
                except BaseException as error:  # Ctrl-C too, so that the plan can tidy up
                    resume, value = plan.throw, error
        except StopIteration as done:
            result: T = done.value
            return result
        finally:
            plan.close()

    def perform(self, step: Step) -> Any:
        match step:
            case Call():
                return self.call(step)
            case Open():
                return self.open(step)
            case Receive(stream):
                return stream.read()
            case Sleep(seconds):
                return time.sleep(seconds)
            case Block(function):
                return function()

    @abstractmethod
    def call(self, step: Call) -> Any: ...

    @abstractmethod
    def open(self, step: Open) -> Any: ...

    @abstractmethod
    def close(self) -> None:
        """Calls in progress fail, and later ones raise Misuse."""


class GrpcTransport(Transport):
    def __init__(self, settings: Settings) -> None:
        self._channels = Channels(settings, grpc)
        self._exchanges = {
            address: Exchange(self._channels, address) for address in settings.addresses
        }

    def call(self, step: Call) -> Any:
        exchange = self._exchanges[step.address]
        if suits(step) and exchange.in_use.acquire(blocking=False):
            try:
                if exchange.is_wanted(step):
                    return exchange.call(step)
            finally:
                exchange.in_use.release()
        if step.method == "ClaimSnapshot":  # it may be granted long after the stream's last call
            exchange.keep_for(step.timeout)
        method = self._channels.method(step.address, step.method)
        try:
            return method(step.request, step.timeout, self._channels.metadata)
        except grpc.RpcError as error:
            raise translated(error) from None

    def open(self, step: Open) -> Any:
        method = self._channels.method(step.address, step.method)
        return forks.never_freed_in_a_child(
            _Stream(method(step.request, None, self._channels.metadata))
        )

    def close_streams(self) -> None:
        """Until the next call, the server no longer sees that this process runs."""
        for exchange in self._exchanges.values():
            exchange.close()

    def close(self) -> None:
        for channel in self._channels.detach():
            channel.close()


class _Stream:
    def __init__(self, call: Any) -> None:
        self._call = call

    def cancel(self) -> None:
        self._call.cancel()

    def read(self) -> Any:
        try:
            return next(self._call)
        except grpc.RpcError as error:
            raise translated(error) from None
        except StopIteration:
            raise Unreachable("the stream ended") from None
