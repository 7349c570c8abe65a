"""The steps that a plan yields. Its driver sends back the result, or throws the error in."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from snapreg._common.addresses import Address

T = TypeVar("T")


class Call(NamedTuple):
    """One attempt at an RPC. Gives the response."""

    address: Address
    method: str
    request: bytes
    timeout: float


class Open(NamedTuple):
    """Starts a streaming RPC. Gives a stream, which has `cancel()`."""

    address: Address
    method: str
    request: bytes


class Receive(NamedTuple):
    """Gives a stream's next response."""

    stream: Any


class Sleep(NamedTuple):
    seconds: float


class Work(NamedTuple):
    """Something that blocks, such as file I/O or the user's build. Gives what it returns."""

    function: Callable[[], Any]


Step = Call | Open | Receive | Sleep | Work
Plan = Generator[Step, Any, T]


def work(function: Callable[..., T], *arguments: Any) -> Plan[T]:
    result: T = yield Work(lambda: function(*arguments))
    return result
