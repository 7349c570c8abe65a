"""gRPC alone: a grpc.aio server that does no work, called on one stream through raw stubs.

Its answers are fixed, and about as large as snapreg's. Any server on grpc.aio pays this much.
"""

import asyncio
import os
import queue
import sys
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import grpc
import uvloop

from benchmarks.systems import common
from snapreg import Snapshot
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.registry_pb2_grpc import RegistryServiceStub
from tests.support.processes import free_port

_SNAPSHOTS_IN_ANSWER = {
    "LookupByGraphHash": 1,
    "ListSnapshots": common.RUN_SIZE,
    "BatchLookupByGraphHash": 1000,
    "RegisterSnapshots": 500,
    "ClaimSnapshot": 0,
    "FinalizeSnapshot": 1,
}


@contextmanager
def start(directory):
    address = f"127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", __name__, address]
    with (
        common.serving(command, port, directory, PYTHONPATH=os.getcwd()) as process,
        grpc.insecure_channel(address) as channel,
    ):
        yield Floor(process.pid, address, _Stream(channel))


class _Stream:
    """Looks like a stub, but sends each call on one Exchange stream."""

    def __init__(self, channel):
        self._requests = queue.SimpleQueue()
        self._stream = RegistryServiceStub(channel).Exchange(iter(self._requests.get, None))

    def __getattr__(self, method):
        call = partial(self._call, method, getattr(rpc, f"{method}Response").FromString)
        setattr(self, method, call)
        return call

    def _call(self, method, parse, request):
        self._requests.put(rpc.ExchangeRequest(method=method, request=request.SerializeToString()))
        return parse(next(self._stream).response)


class _AsyncStream(_Stream):
    def __init__(self, channel):
        self._stream = RegistryServiceStub(channel).Exchange()

    async def _call(self, method, parse, request):
        data = request.SerializeToString()
        await self._stream.write(rpc.ExchangeRequest(method=method, request=data))
        return parse((await self._stream.read()).response)


def _lookup():
    return rpc.LookupByGraphHashRequest(graph_hash=common.some_hash())


def _claim_and_finalize(stub):
    yield stub.ClaimSnapshot(rpc.ClaimSnapshotRequest(graph_hash=common.new_hash()))
    yield stub.FinalizeSnapshot(rpc.FinalizeSnapshotRequest(uri="/x", num_elements=50_000))


class Floor:
    def __init__(self, pid, address, stub):
        self.pids = [pid]
        self._address = address
        self._stub = stub

    def lookup(self):
        assert self._stub.LookupByGraphHash(_lookup()).snapshot.uri

    def write(self):
        list(_claim_and_finalize(self._stub))

    def list_run(self):
        response = self._stub.ListSnapshots(rpc.ListSnapshotsRequest(run_id=common.some_run()))
        assert len(list(response.snapshots)) == common.RUN_SIZE

    def lookup_many(self, hashes):
        request = rpc.BatchLookupByGraphHashRequest(graph_hashes=hashes)
        found = self._stub.BatchLookupByGraphHash(request).snapshots
        assert len({s.record.graph_hash: s for s in found}) == len(hashes)

    def register_many(self, records):
        request = rpc.RegisterSnapshotsRequest()
        for record in records:
            request.snapshots.add().record.CopyFrom(record)
        assert len(list(self._stub.RegisterSnapshots(request).snapshots)) == len(records)

    @asynccontextmanager
    async def caller(self):
        async with grpc.aio.insecure_channel(self._address, common.OWN_CONNECTION) as channel:
            yield _Caller(_AsyncStream(channel))


class _Caller:
    def __init__(self, stub):
        self._stub = stub

    async def lookup(self):
        assert (await self._stub.LookupByGraphHash(_lookup())).snapshot.uri

    async def write(self):
        for call in _claim_and_finalize(self._stub):
            await call


def _answer(count):
    response = rpc.ListSnapshotsResponse()  # the others hold their snapshots in field 1 too
    for snapshot in common.stored_snapshots(0, count):
        snapshot.MergeFrom(Snapshot(id="0" * 32, created_at=2**50, finalized_at=2**50))
        response.snapshots.append(snapshot)
    return rpc.ExchangeResponse(response=response.SerializeToString()).SerializeToString()


async def _serve(address):
    answers = {name: _answer(count) for name, count in _SNAPSHOTS_IN_ANSWER.items()}

    async def exchange(requests, context):
        while (request := await context.read()) is not grpc.aio.EOF:
            await context.write(answers[request.method])

    handler = grpc.stream_stream_rpc_method_handler(exchange, rpc.ExchangeRequest.FromString)
    methods = {"Exchange": handler}
    service = grpc.method_handlers_generic_handler("snapreg.v1.RegistryService", methods)
    server = grpc.aio.server(handlers=[service], options=[("grpc.enable_channelz", 0)])
    server.add_insecure_port(address)
    await server.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1]))
