"""A bad request names its field and changes nothing."""

import math

import grpc
import pytest

import snapreg
from tests.support.calls import refused
from tests.support.exchange import both_transports

GOOD = {"record": {"graph_hash": "good"}}
CLAIM = {"execution_id": "e", "claim_id": "c", "graph_hash": "h"}


def register(**fields):
    return "RegisterSnapshots", {"snapshots": [GOOD, {**GOOD, **fields}]}


CASES = [
    ("snapshots: must not", "RegisterSnapshots", {}),
    ("snapshots: has 1,001", "RegisterSnapshots", {"snapshots": [GOOD] * 1001}),
    ("snapshots[1].record.graph_hash: must not be", *register(record={})),
    (
        "snapshots[1].record.graph_hash: must not contain NUL",
        *register(record={"graph_hash": "\0"}),
    ),
    ("snapshots[1].record.graph_hash: is over", *register(record={"graph_hash": "é" * 129})),
    ("snapshots[1].id", *register(id="../up")),
    ("snapshots[1].uri", *register(uri="x" * 4097)),
    ("snapshots[1].path", *register(path="a/../../b")),
    ("snapshots[1].labels: has 65", *register(labels={str(n): "" for n in range(65)})),
    ("snapshots[1].labels['a=b']", *register(labels={"a=b": "c"})),
    ("snapshots[1].labels['']", *register(labels={"": "c"})),
    ("snapshots[1].labels['k']: must not contain NUL", *register(labels={"k": "\0"})),
    ("snapshots[1].files[0].path", *register(files=[{"path": "/etc/passwd"}])),
    ("snapshots[1].files[0].size", *register(files=[{"path": "a", "size": -1}])),
    ("snapshots[1].files: each", *register(files=[{"path": "a"}, {"path": "a"}])),
    ("snapshots[1]: takes", *register(metadata={"element_spec": bytes(300_000)})),
    ("snapshot_id", "FinalizeSnapshot", {}),
    ("num_elements", "FinalizeSnapshot", {"snapshot_id": "s", "num_elements": -3}),
    ("request_id", "AbortSnapshot", {"snapshot_id": "s", "request_id": "x" * 129}),
    ("graph_hash", "LookupByGraphHash", {}),
    ("graph_hashes[1]", "BatchLookupByGraphHash", {"graph_hashes": ["a", ""]}),
    ("graph_hashes: has", "BatchLookupByGraphHash", {"graph_hashes": ["a"] * 1001}),
    ("page_size", "ListSnapshots", {"page_size": -1}),
    ("state", "ListSnapshots", {"state": 99}),
    ("page_token", "ListRuns", {"page_token": "AAAAAAAAAAAAAAAA"}),
    ("lease_seconds", "StartExecution", {"run_id": "r", "lease_seconds": 0.5}),
    ("lease_seconds", "StartExecution", {"run_id": "r", "lease_seconds": math.nan}),
    ("wait_seconds", "ClaimSnapshot", {**CLAIM, "wait_seconds": math.inf}),
    ("claim_id", "ClaimSnapshot", {**CLAIM, "claim_id": ""}),
    ("held[0].claim_id", "Heartbeat", {"execution_id": "e", "held": [{}]}),
    ("run_id", "PutResourceHandles", {"handles": [{}]}),
    ("handles[0].name", "PutResourceHandles", {"run_id": "r", "handles": [{"name": "\0"}]}),
    ("samples: has", "ReportMemory", {"run_id": "r", "samples": [{}] * 1001}),
]


@both_transports
def test_each_is_refused_by_field(registry, calls):
    for field, method, fields in CASES:
        with refused("INVALID_ARGUMENT", field) as caught:
            getattr(calls, method)(**fields)
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert list(registry.list_snapshots()) == list(registry.list_runs()) == []


@both_transports
def test_bytes_that_are_no_request(calls):
    with refused("INVALID_ARGUMENT", "not a GetRunRequest"):
        calls.channel.unary_unary("/snapreg.v1.RegistryService/GetRun")(b"\x0a\x01\xff")


def test_text_at_the_limits_is_kept(registry):
    text = "".join(chr(0x4E00 + n * 37) for n in range(341))  # too varied to compress
    name = "'; DROP TABLE snapshots; -- %s :name \\ 🙂"
    snapshot = registry.register(
        snapreg.SnapshotMetadataRecord(graph_hash=text[:85], finalized=True),
        volume=text,
        name=name,
        labels={text[:85]: text},
    )
    assert registry.lookup_many([text[:85]], volume=text) == {text[:85]: snapshot}
    assert list(registry.list_snapshots(name=name, labels=dict(snapshot.labels))) == [snapshot]


def test_the_client_refuses_what_the_server_could_not_receive(registry):
    with pytest.raises(snapreg.InvalidArgument, match="limit is 33,554,432"):
        registry.finalize("id", files={f"{n:04000}": 0 for n in range(9000)})
