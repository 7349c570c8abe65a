"""Busy streams must not keep unary calls, such as heartbeats, waiting inside gRPC."""

import asyncio

import grpc

from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.registry_pb2_grpc import RegistryServiceStub
from tests.support.processes import ServerProcess

STREAMS, UNARY = 100, 200


def test_unary_calls_get_a_fair_share_beside_busy_streams(tmp_path):
    lookup = rpc.LookupByGraphHashRequest(graph_hash="h")
    wrapped = rpc.ExchangeRequest(method="LookupByGraphHash", request=lookup.SerializeToString())
    answered = 0

    async def keep_busy(stub):
        nonlocal answered
        # Requests sent ahead keep the server busy even if this process is the slower one.
        async for _ in stub.Exchange(iter(lambda: wrapped, None)):
            answered += 1

    async def streamed_meanwhile(address):
        async with grpc.aio.insecure_channel(address) as channel:
            stub = RegistryServiceStub(channel)
            streams = [asyncio.create_task(keep_busy(stub)) for _ in range(STREAMS)]
            while answered < 20 * STREAMS:
                await asyncio.sleep(0.01)
            before = answered
            await asyncio.gather(*(stub.LookupByGraphHash(lookup) for _ in range(UNARY)))
            for stream in streams:
                stream.cancel()
            return answered - before

    with ServerProcess(tmp_path / "snapreg.db") as server:
        count = asyncio.run(streamed_meanwhile(server.address))
    assert count < STREAMS / 2 * UNARY  # or each would have waited for a round of all streams
