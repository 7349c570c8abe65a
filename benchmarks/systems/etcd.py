"""etcd, one node, through raw stubs: one shared lease, a key for each hash and one for each run."""

import secrets
from contextlib import asynccontextmanager, contextmanager

import grpc

from benchmarks.systems import common
from snapreg import Snapshot
from tests.support.processes import free_port

pb, services = grpc.protos_and_services("benchmarks/systems/etcd.proto")


@contextmanager
def start(directory):
    port, peer = free_port(), f"http://127.0.0.1:{free_port()}"
    url = f"http://127.0.0.1:{port}"
    command = [
        *("etcd", "--data-dir=data", "--max-txn-ops=2000"),
        *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
        *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        f"--initial-cluster=default={peer}",
    ]
    address = f"127.0.0.1:{port}"
    with common.serving(command, port, directory), grpc.insecure_channel(address) as channel:
        for first in range(0, common.STORED, 500):
            _register(services.KVStub(channel), common.stored_snapshots(first, first + 500))
    # After large transactions etcd 3.4 reads at about half its speed, until it is restarted.
    with (
        common.serving(command, port, directory) as process,
        grpc.insecure_channel(address, common.OWN_CONNECTION) as channel,
    ):
        yield Etcd(process.pid, address, channel)


def _key(graph_hash):
    return b"hash/" + graph_hash.encode()


def _store(request, snapshot):
    snapshot.id = snapshot.id or secrets.token_hex(16)
    value = snapshot.SerializeToString()
    for key in (_key(snapshot.record.graph_hash), f"run/{snapshot.run_id}/{snapshot.id}".encode()):
        put = request.then.add().put
        put.key, put.value = key, value


def _register(kv, snapshots):
    request = pb.TxnRequest()
    for snapshot in snapshots:
        _store(request, snapshot)
    assert kv.Txn(request, wait_for_ready=True).succeeded


def _claim_and_finalize(lease):
    """Two transactions: take the key if it is free, then publish if it is still ours."""
    graph_hash, attempt = common.new_hash(), secrets.token_hex(16)
    answer, claim = _key(graph_hash), b"claim/" + graph_hash.encode()
    yield pb.TxnRequest(
        when=[pb.Compare(key=key, version=0) for key in (answer, claim)],
        then=[pb.Operation(put=pb.Put(key=claim, value=attempt.encode(), lease=lease))],
        otherwise=[pb.Operation(range=pb.RangeRequest(key=key)) for key in (answer, claim)],
    )
    request = pb.TxnRequest(
        when=[pb.Compare(key=claim, target=pb.Compare.VALUE, value=attempt.encode())],
        then=[pb.Operation(delete=pb.Delete(key=claim))],
    )
    _store(request, Snapshot(id=attempt, record=common.record(graph_hash), run_id="job", uri="/x"))
    yield request


class Etcd:
    def __init__(self, pid, address, channel):
        self.pids = [pid]
        self._address = address
        self._kv = services.KVStub(channel)
        grant = services.LeaseStub(channel).LeaseGrant
        self._lease = grant(pb.Grant(seconds=3600), wait_for_ready=True).id

    def lookup(self):
        response = self._kv.Range(pb.RangeRequest(key=_key(common.some_hash())))
        assert Snapshot.FromString(response.entries[0].value).uri

    def write(self):
        for request in _claim_and_finalize(self._lease):
            assert self._kv.Txn(request).succeeded

    def list_run(self):
        prefix = f"run/{common.some_run()}".encode()
        response = self._kv.Range(pb.RangeRequest(key=prefix + b"/", end=prefix + b"0"))
        assert len([Snapshot.FromString(e.value) for e in response.entries]) == common.RUN_SIZE

    def lookup_many(self, hashes):
        request = pb.TxnRequest()
        for graph_hash in hashes:
            request.then.add().range.key = _key(graph_hash)
        results = self._kv.Txn(request).results
        found = {
            graph_hash: Snapshot.FromString(result.range.entries[0].value)
            for graph_hash, result in zip(hashes, results, strict=True)
        }
        assert len(found) == len(hashes)

    def register_many(self, records):
        _register(self._kv, (Snapshot(record=record, run_id="job") for record in records))

    @asynccontextmanager
    async def caller(self):
        async with grpc.aio.insecure_channel(self._address, common.OWN_CONNECTION) as channel:
            yield _Caller(services.KVStub(channel), self._lease)


class _Caller:
    def __init__(self, kv, lease):
        self._kv = kv
        self._lease = lease

    async def lookup(self):
        response = await self._kv.Range(pb.RangeRequest(key=_key(common.some_hash())))
        assert Snapshot.FromString(response.entries[0].value).uri

    async def write(self):
        for request in _claim_and_finalize(self._lease):
            assert (await self._kv.Txn(request)).succeeded
