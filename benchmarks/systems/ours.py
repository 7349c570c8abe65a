"""snapreg with its default settings, through its public clients."""

import asyncio
import subprocess
from contextlib import ExitStack, asynccontextmanager, contextmanager

import grpc

import snapreg
import snapreg.aio
from benchmarks.systems import common
from snapreg.v1 import registry_pb2, registry_pb2_grpc
from tests.support.postgres import Postgres
from tests.support.processes import ServerProcess, server_command


@contextmanager
def start(directory, *, client="blocking", secure=False, postgres=False):
    with ExitStack() as stack:
        database, pids, flags, options = f"sqlite:///{directory}/snapreg.db", [], [], {}
        if postgres:
            cluster = stack.enter_context(Postgres(fsync=True))
            database = cluster.new_database()
            pids.append(int((cluster.directory / "data/postmaster.pid").read_text().split()[0]))
        if secure:
            keys = directory / "keys"
            subprocess.run(server_command("credentials", keys), check=True, capture_output=True)
            flags = ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]
            flags += ["--token-file", keys / "tokens"]
            options = {
                "ca_cert": keys / "ca.pem",
                "token": (keys / "tokens").read_text().split()[1],
            }
        server = stack.enter_context(ServerProcess(database, *flags, stderr=subprocess.DEVNULL))
        blocking = stack.enter_context(snapreg.Client(server.address, **options))
        fill(blocking, common.stored_snapshots, common.STORED)
        kind = {"blocking": Blocking, "asyncio": Asyncio, "stub": Stub}[client]
        system = kind(stack, server.address, options)
        system.pids = [server.process.pid, *pids]
        yield system


def fill(client, snapshots, count):
    for first in range(0, count, 1000):
        client.register_many(snapshots(first, first + 1000))


class Blocking:
    def __init__(self, stack, address, options):
        self._client = stack.enter_context(snapreg.Client(address, **options))
        self._address, self._options = address, options

    def lookup(self):
        assert self._client.lookup(common.some_hash()).uri

    def write(self):
        with self._client.claim(common.new_hash()) as claim:
            claim.finalize(uri="/x", num_elements=50_000)

    def list_run(self):
        assert len(list(self._client.list_snapshots(run_id=common.some_run()))) == common.RUN_SIZE

    def lookup_many(self, hashes):
        assert len(self._client.lookup_many(hashes)) == len(hashes)

    def register_many(self, records):
        self._client.register_many(records)

    @asynccontextmanager
    async def caller(self):
        async with snapreg.aio.Client(self._address, **self._options) as client:
            yield _Caller(client)


class _Caller:
    def __init__(self, client):
        self._client = client

    async def lookup(self):
        assert (await self._client.lookup(common.some_hash())).uri

    async def write(self):
        async with self._client.claim(common.new_hash()) as claim:
            await claim.finalize(uri="/x", num_elements=50_000)

    async def list_run(self):
        found = [s async for s in self._client.list_snapshots(run_id=common.some_run())]
        assert len(found) == common.RUN_SIZE

    async def lookup_many(self, hashes):
        assert len(await self._client.lookup_many(hashes)) == len(hashes)

    async def register_many(self, records):
        await self._client.register_many(records)


class Asyncio:
    """One call at a time, each including a turn of the event loop."""

    def __init__(self, stack, address, options):
        run = asyncio.get_event_loop().run_until_complete
        client = snapreg.aio.Client(address, **options)
        stack.callback(lambda: run(client.close()))
        for name in ("lookup", "write", "list_run", "lookup_many", "register_many"):
            call = getattr(_Caller(client), name)
            setattr(self, name, lambda *arguments, call=call: run(call(*arguments)))


class Stub:
    """The server with no snapreg client, by unary calls."""

    def __init__(self, stack, address, options):
        channel = stack.enter_context(grpc.insecure_channel(address))
        self._registry = registry_pb2_grpc.RegistryServiceStub(channel)

    def lookup(self):
        request = registry_pb2.LookupByGraphHashRequest(graph_hash=common.some_hash())
        assert self._registry.LookupByGraphHash(request).snapshot.uri
