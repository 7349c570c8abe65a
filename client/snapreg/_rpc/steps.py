"""Plans: the protocol, written once for the blocking and the asyncio client.

A plan is a generator that does no I/O. Where it needs some, it yields one of the steps below. A
transport performs the step and sends the result back in, or throws the error in. The plan's return
value is the operation's result.

`transport.py` performs steps by blocking, and `aio_transport.py` by awaiting. Ctrl-C and
cancellation are thrown into the plan like any other error, so it can tidy up.

Only conversations with the registry are plans. Code that touches files or runs a user's build is
ordinary blocking Python, which calls a client.
"""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from snapreg._common.addresses import Endpoint


class Call(NamedTuple):
    """One attempt at an RPC. Gives the response."""

    address: Endpoint
    method: str
    request: bytes
    timeout: float
    routine: bool = False  # no reason by itself to keep a stream open


class Open(NamedTuple):
    """Starts a streaming RPC. Gives a stream, whose `cancel()` any thread may call."""

    address: Endpoint
    method: str
    request: bytes


class Receive(NamedTuple):
    """Gives a stream's next response."""

    stream: Any


class Sleep(NamedTuple):
    seconds: float


class Block(NamedTuple):
    """Calls a function that may block, such as one that starts the local server."""

    function: Callable[[], object]


Step = Call | Open | Receive | Sleep | Block
type Plan[T] = Generator[Step, Any, T]
