"""The generated stub, for tests that drive executions and request ids by hand."""

import itertools
from contextlib import contextmanager

import grpc
import pytest

from snapreg import SnapshotMetadataRecord
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.registry_pb2_grpc import RegistryServiceStub
from tests.support.exchange import TRANSPORTS

_ids = (f"claim{n}" for n in itertools.count())


def record(graph_hash, **fields):
    return SnapshotMetadataRecord(graph_hash=graph_hash, **fields)


def done(graph_hash, **fields):
    return record(graph_hash, finalized=True, **fields)


class Calls:
    """`calls.GetRun(run_id="a")` builds the request and sends it."""

    def __init__(self, address, transport="unary"):
        channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
        self.channel = TRANSPORTS[transport](channel)
        self.stub = RegistryServiceStub(self.channel)

    def __getattr__(self, method):
        request_type = getattr(rpc, f"{method}Request")
        return lambda **fields: getattr(self.stub, method)(
            request_type(**fields), timeout=60, wait_for_ready=True
        )

    def start(self, name, lease=100):
        """An execution that sends no heartbeats. Its id and run are both `name`."""
        self.StartExecution(execution_id=name, run_id=name, lease_seconds=lease)
        return name

    def claim(self, execution, graph_hash, claim_id=None, **fields):
        return self.ClaimSnapshot(
            execution_id=execution, graph_hash=graph_hash, claim_id=claim_id or next(_ids), **fields
        )


@contextmanager
def refused(reason, match=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert dict(caught.value.trailing_metadata()).get("snapreg-reason") == reason, caught.value
    assert match in caught.value.details()
