"""A TCP proxy on loopback that can drop a connection just as the server answers a call."""

import socket
import threading
from contextlib import suppress

_PREFACE, _HEADER, _DATA = 24, 9, 0  # of HTTP/2: two lengths, and a type of frame


class Proxy:
    def __init__(self):
        self.upstream = None  # a port, or None while its server is down
        self.marker = None  # bytes: the next call whose request holds them loses its reply
        self.dropped = 0
        self._links = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for link in list(self._links):
            _hang_up(*link)

    def close(self):
        _hang_up(self._listener)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, socket.socket() as server, suppress(OSError):
            if not (port := self.upstream):
                return
            server.connect(("127.0.0.1", port))
            doomed = set()

            def request(stream, payload):
                if (marker := self.marker) and marker in payload:
                    self.marker = None
                    doomed.add(stream)
                return True

            def reply(stream, payload):
                # The server has answered, so whatever this call did has been committed.
                self.dropped += stream in doomed
                return stream not in doomed

            self._links.add((client, server))
            requests = threading.Thread(
                target=_relay, args=[client, server, _PREFACE, request], daemon=True
            )
            requests.start()
            _relay(server, client, 0, reply)
            requests.join()
            self._links.remove((client, server))


def _relay(source, target, preface, allow):
    """Passes on whole frames, until `allow` refuses a DATA frame."""
    pending, end = b"", preface
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := source.recv(1 << 16):
            pending += chunk
            while len(header := pending[end : end + _HEADER]) == _HEADER:
                after = end + _HEADER + int.from_bytes(header[:3], "big")
                if after > len(pending):
                    break
                if header[3] == _DATA and not allow(header[5:], pending[end:after]):
                    raise ConnectionAbortedError
                end = after
            target.sendall(pending[:end])
            pending, end = pending[end:], max(0, end - len(pending))
    _hang_up(source, target)


def _hang_up(*sockets):
    for one in sockets:
        with suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
