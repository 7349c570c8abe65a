"""A forked child's way to the registry: a new process that makes the child's calls for it.

Each child starts one relay, at its first call. Only single attempts pass through it. Retries, the
lease and its heartbeat stay in the child, so a child that stops or dies loses its claims as any
job does. The relay exits when the child does.

Each call in progress has a line to itself: one end of a socket pair, which the child hands over on
a control socket. On a line the child sends its settings, then steps, and gets each one's outcome.
"""

import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from snapreg._rpc.settings import Settings
from snapreg._rpc.spawning import spawn
from snapreg._rpc.statuses import Unreachable
from snapreg._rpc.steps import Call, Open, Receive
from snapreg._rpc.transport import GrpcTransport, Transport
from snapreg.errors import Error, Misuse
from snapreg.v1 import registry_pb2


class RelayTransport(Transport):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lines: weakref.WeakSet[_Line] = weakref.WeakSet()
        self._idle: list[_Line] = []
        self._lock = threading.Lock()
        self._closed = False

    def call(self, step: Call) -> Any:
        try:
            line = self._idle.pop()
        except IndexError:
            line = self._new_line()
        try:
            return line.ask(step, step.method)
        finally:
            if line.usable:
                self._idle.append(line)

    def open(self, step: Open) -> Any:
        return _Stream(self._new_line(), step)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._idle.clear()
            for line in self._lines:
                line.hang_up()

    def _new_line(self) -> _Line:
        with self._lock:
            if self._closed:
                raise Misuse("this client is closed")
            line = _Line(self._settings)
            self._lines.add(line)
            return line


class _Line:
    def __init__(self, settings: Settings) -> None:
        self._socket = _relay.connect()
        self._pipe = Connection(os.dup(self._socket.fileno()))
        weakref.finalize(self, self._socket.close).atexit = False
        self._unsent: Settings | None = settings
        self.usable = True

    def ask(self, step: Call | Open | Receive, method: str) -> Any:
        self.usable = False  # after Ctrl-C the answer would still come, to the next caller
        try:
            self._pipe.send((self._unsent, step))
            outcome = self._pipe.recv()
        except OSError, EOFError:
            raise Unreachable("the process that relays this forked child's calls hung up") from None
        self._unsent, self.usable = None, True
        if isinstance(outcome, Error):
            raise outcome
        return getattr(registry_pb2, f"{method}Response").FromString(outcome)

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class _Stream:
    def __init__(self, line: _Line, opening: Open) -> None:
        self._line = line
        self._method = opening.method
        self._next: Open | Receive = opening

    def cancel(self) -> None:
        self._line.hang_up()

    def read(self) -> Any:
        step, self._next = self._next, Receive(None)
        return self._line.ask(step, self._method)


class _Relay:
    """The child's hold on its relay process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._control: socket.socket | None = None

    def connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        with self._lock, theirs:
            try:
                self._control = self._control or self._start()
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            except OSError as error:
                self.forget()  # the next attempt starts another
                ours.close()
                raise Unreachable(f"cannot relay this forked child's calls: {error}") from None
        return ours

    def forget(self) -> None:
        if self._control:
            self._control.close()
        self._control = None

    @staticmethod
    def _start() -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            # The fork keeps it out of the way of a program that waits for its own children.
            program = f"import os\nif os.fork() == 0: from {__name__} import serve; serve()"
            descriptor = theirs.fileno()
            arguments = (program, descriptor, os.getpid())
            spawn(*arguments, pass_fds=[descriptor], stdout=subprocess.DEVNULL).wait()
        return ours


_relay = _Relay()


def _leave_the_parents_relay() -> None:
    global _relay
    _relay.forget()
    _relay = _Relay()


os.register_at_fork(after_in_child=_leave_the_parents_relay)


def serve() -> None:
    """The relay's main function."""
    control = socket.socket(fileno=int(sys.argv[1]))
    control.setblocking(True)
    transports: weakref.WeakValueDictionary[Settings, GrpcTransport] = weakref.WeakValueDictionary()
    threading.Thread(target=_follow, args=(int(sys.argv[2]), transports)).start()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        os.set_blocking(descriptors[0], True)
        threading.Thread(target=_answer, args=(Connection(descriptors[0]), transports)).start()
    os._exit(0)


def _follow(child: int, transports: weakref.WeakValueDictionary[Settings, GrpcTransport]) -> None:
    """An open stream tells the server that the child runs, so none may stay open while it stops."""
    time.sleep(1)  # the import must not slow the first call
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(child)
        while True:
            time.sleep(1)
            if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                for reference in transports.valuerefs():
                    if transport := reference():
                        transport.close_streams()
                    del transport


def _answer(
    pipe: Connection, transports: weakref.WeakValueDictionary[Settings, GrpcTransport]
) -> None:
    with pipe, suppress(OSError, EOFError):
        settings, step = pipe.recv()
        transport = transports.setdefault(settings, GrpcTransport(settings))
        while True:
            try:
                if isinstance(step, Open):
                    stream = transport.open(step)
                response = transport.call(step) if isinstance(step, Call) else stream.read()
                pipe.send(response.SerializeToString())
            except Error as error:
                pipe.send(error)
            _, step = pipe.recv()
