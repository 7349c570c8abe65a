"""The client behind a real proxy, before a frozen server, and when a name moves."""

import signal
import socket
import subprocess
import sys
import textwrap
import threading
from contextlib import closing, contextmanager, suppress

import pytest

import snapreg
from tests.support import needs
from tests.support.calls import done
from tests.support.clients import Awaited
from tests.support.processes import ServerProcess, eventually, free_port
from tests.support.web import metric

pytestmark = pytest.mark.parametrize("database", ["sqlite"], indirect=True)

# With this timeout, a call that is retried in vain outlasts its test.
FOR_EVER = 3600


@contextmanager
def nginx(directory, rules):
    port = free_port()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (directory / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {"".join(f"{kind}_temp_path .;" for kind in kinds)}
            server {{ listen 127.0.0.1:{port} http2; location / {{ {rules} }} }}
        }}
    """)

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    command = [needs.program("nginx"), "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as process:
        try:
            eventually(listens)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("status", "error"),
    [(401, snapreg.Unauthenticated), (403, snapreg.PermissionDenied), (400, snapreg.Error)],
)
def test_a_proxys_refusal_is_named_and_not_retried(database, tmp_path, status, error):
    with (
        nginx(tmp_path, f"return {status};") as address,
        snapreg.Client(address, timeout=FOR_EVER) as client,
    ):
        for call in (lambda: client.lookup("h"), client.watch):
            with pytest.raises(error, match=f"proxy .* answered {status}"):
                call()


def test_a_request_too_large_for_a_proxy_says_so(server, tmp_path):
    files = {f"{number:0100}": 1 for number in range(20_000)}
    with (
        nginx(tmp_path, f"grpc_pass {server.address};") as address,
        snapreg.Client(address) as client,
        client.claim("h") as claim,
        pytest.raises(snapreg.InvalidArgument, match="client_max_body_size"),
    ):
        claim.finalize(files=files)


def test_a_wait_outlasts_a_proxys_limit_on_calls(server, registry, tmp_path):
    held = registry.claim("h")
    with (
        nginx(tmp_path, f"grpc_pass {server.address}; grpc_read_timeout 1s;") as address,
        snapreg.Client(address) as client,
    ):
        with pytest.raises(snapreg.Busy):
            client.claim("h", timeout=4)
        threading.Timer(2.5, held.finalize).start()
        assert not client.claim("h").granted


@pytest.mark.parametrize("kind", [snapreg.Client, Awaited])
def test_a_stream_outlasts_a_proxys_limits_on_size_and_idleness(server, tmp_path, kind):
    rules = f"grpc_pass {server.address}; grpc_read_timeout 300ms; client_body_timeout 300ms;"
    hashes = [f"{number:0200}" for number in range(500)]
    with nginx(tmp_path, rules + "error_log errors;") as address, closing(kind(address)) as client:
        snapshot = client.register(done("h"))
        for _ in range(30):  # three times nginx's megabyte
            assert client.lookup_many([*hashes, "h"]) == {"h": snapshot}
        eventually(lambda: not metric(server, "streams"))
        assert client.lookup("h") == snapshot
    assert "too large" not in (tmp_path / "errors").read_text()


def test_a_watch_on_a_frozen_server_keeps_to_its_timeout(database):
    with ServerProcess(database) as server, snapreg.Client(server.address, timeout=2) as client:
        client.register(done("connected"))
        server.process.send_signal(signal.SIGSTOP)
        # Without a deadline it would still be waiting then, and would get its answer.
        thaw = threading.Timer(15, server.process.send_signal, [signal.SIGCONT])
        thaw.start()
        try:
            with pytest.raises(snapreg.Unavailable, match="Deadline"):
                client.watch()
        finally:
            thaw.cancel()


@pytest.mark.parametrize("kind", [snapreg.Client, Awaited])
def test_a_first_call_to_a_frozen_replica_goes_on_to_the_next(kind, server):
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        address = f"127.0.0.1:{frozen.getsockname()[1]},{server.address}"
        for _ in range(10):  # each starts at a replica of its own choice
            with closing(kind(address, lease_ttl=1)) as client:
                assert client.lookup("any") is None


def test_a_name_that_moves_is_followed(database, tmp_path):
    """On a network of its own, with a hosts file of its own."""
    code = """
        import pathlib, snapreg
        from snapreg_server.testing import Address, Server

        def serve(host):
            pathlib.Path("hosts").write_text(f"{host} registry.test\\n")
            return Server("snapreg.db", listen=Address(host, 7070), insecure=True)

        client = snapreg.Client("registry.test:7070", timeout=15)  # half of gRPC's own interval
        for host in ("127.0.0.2", "127.0.0.3"):
            with serve(host):
                print(client.lookup("h"))
    """
    isolated = [needs.program("unshare"), "--map-root-user", "--mount", "--net"]
    if subprocess.run([*isolated, "true"]).returncode:
        needs.missing("namespaces")
    (tmp_path / "hosts").touch()
    script = f'{needs.program("ip")} link set lo up && mount --bind hosts /etc/hosts && "$@"'
    command = [*isolated, "sh", "-c", script, "sh", sys.executable, "-c", textwrap.dedent(code)]
    direct = ["env", "no_grpc_proxy=registry.test"]
    assert subprocess.check_output([*direct, *command], cwd=tmp_path) == b"None\nNone\n"
