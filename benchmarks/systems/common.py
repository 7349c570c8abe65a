"""What every system is given: the same records, and the same way to start a server."""

import os
import random
import secrets
import socket
import subprocess
from contextlib import contextmanager

import snapreg
from tests.support.processes import eventually

STORED = 10_000
RUN_SIZE = 100
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]


def stored_hash(number):
    return f"{number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128:032x}" * 2


def some_hash(stored=STORED):
    return stored_hash(random.randrange(stored))


def some_run(stored=STORED):
    return f"sweep/trial{random.randrange(stored // RUN_SIZE)}"


def new_hash():
    return secrets.token_hex(32)


def record(graph_hash, run_id=""):
    return snapreg.SnapshotMetadataRecord(
        graph_hash=graph_hash,
        run_id=run_id,
        version=2,
        dtype=[3, 9],
        num_elements=50_000,
        finalized=True,
    )


def stored_snapshots(start, stop):
    for number in range(start, stop):
        run_id = f"sweep/trial{number // RUN_SIZE}"
        yield snapreg.Snapshot(
            record=record(stored_hash(number), run_id), run_id=run_id, uri=f"/data/{number}"
        )


@contextmanager
def serving(command, port, directory, **environment):
    """Runs a peer until the block ends."""

    def listening():
        assert process.poll() is None, (directory / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        open(directory / "log", "w") as log,
        subprocess.Popen(
            command, cwd=directory, stdout=log, stderr=log, env={**os.environ, **environment}
        ) as process,
    ):
        try:
            eventually(listening, 120)
            yield process
        finally:
            process.terminate()
