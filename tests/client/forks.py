"""Forks again and again beside a busy heartbeat: python -m tests.client.forks COUNT [tls]"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from contextlib import suppress
from pathlib import Path

import grpc

import snapreg
from tests.support.processes import ServerProcess, server_command


def child(registry, number):
    signal.alarm(120)  # a hang becomes an exit code
    assert registry.lookup("missing") is None
    with registry.claim(f"child{number}") as claim:
        claim.finalize()
    with suppress(snapreg.Busy):
        registry.claim("parent", timeout=0)
        raise AssertionError("the parent's claim was lost")


def run(count, address):
    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
    registry = snapreg.Client(address, lease_ttl=6)
    done = threading.Event()

    def keep_busy():
        while not done.wait(0.005):
            with registry.claim("busy"):  # leaving it sends a heartbeat
                claim.report_progress(1)

    with registry.claim("parent") as claim, registry.watch(state="finalized") as watch:
        busy = threading.Thread(target=keep_busy, daemon=True)
        busy.start()
        for number in range(count):
            if not (pid := os.fork()):
                child(registry, number)
                # Both ways out: at once, and through the `with` blocks and exit handlers.
                (os._exit if number % 2 else sys.exit)(0)
            assert os.waitpid(pid, 0)[1] == 0, f"child {number} failed"
            assert next(watch).record.graph_hash == f"child{number}"
        assert busy.is_alive()
        done.set(), busy.join()
        assert claim.finalize().state == snapreg.FINALIZED
    print(f"{count} forks on grpcio {grpc.__version__}")


def main(count, tls=False):
    with tempfile.TemporaryDirectory() as scratch:
        flags, variables = [], dict(os.environ)
        if tls:
            keys = f"{scratch}/keys"
            subprocess.run(server_command("credentials", keys), check=True, capture_output=True)
            flags = ["--tls-cert", f"{keys}/server.pem", "--tls-key", f"{keys}/server.key"]
            variables["SNAPREG_CA_CERT"] = f"{keys}/ca.pem"
        with ServerProcess(f"{scratch}/snapreg.db", *flags) as server:
            # In a process of its own, since its children leave through every enclosing block.
            code = f"from {__spec__.name} import run; run({count}, {server.address!r})"
            subprocess.run(
                [sys.executable, "-c", code],
                env=variables,
                cwd=Path(__file__).parents[2],
                check=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1]), tls="tls" in sys.argv)
