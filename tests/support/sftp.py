"""OpenSSH's SFTP server, behind an SSH server on loopback that admits one password."""

import os
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

import fsspec
import pytest

from tests.support import needs

_PROGRAMS = ["/usr/lib/openssh/sftp-server", "/usr/libexec/sftp-server"]


def _spawn(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _pump(read, write, done):
    with suppress(OSError, EOFError, ValueError):
        while data := read(65536):
            write(data)
    with suppress(OSError, EOFError):
        done()


@contextmanager
def sftp_server():
    """Yields the start of its URLs, and a function that cuts every connection."""
    paramiko = needs.package("paramiko")
    program = next(filter(os.path.exists, _PROGRAMS), None) or needs.missing("sftp-server")
    key, transports, children = paramiko.ECDSAKey.generate(), [], []

    class Door(paramiko.ServerInterface):
        def check_auth_password(self, user, password):
            return paramiko.AUTH_SUCCESSFUL if password == "sesame" else paramiko.AUTH_FAILED

        def check_channel_request(self, kind, number):
            return paramiko.OPEN_SUCCEEDED

        def check_channel_subsystem_request(self, channel, name):
            child = subprocess.Popen(program, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            children.append(child)
            _spawn(_pump, channel.recv, child.stdin.write, child.stdin.close)
            _spawn(_pump, child.stdout.read, channel.sendall, channel.close)
            return True

    def accept():
        with suppress(OSError):
            while connection := listener.accept()[0]:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                transports.append(transport := paramiko.Transport(connection))
                transport.add_server_key(key)
                transport.start_server(threading.Event(), Door())

    def cut():
        for transport in transports:
            transport.close()

    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, "sftp", {"allow_agent": False, "look_for_keys": False})
        _spawn(accept)
        try:
            yield f"sftp://job:sesame@127.0.0.1:{listener.getsockname()[1]}", cut
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            cut()
            for child in children:
                child.kill(), child.wait()
