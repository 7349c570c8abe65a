"""No request, however malformed, is the server's fault, splits the databases or exhausts memory.

SNAPREG_TEST_ROUNDS sets how many random requests each RPC gets.
"""

import math
import os
import re
import sys
from collections import defaultdict
from contextlib import ExitStack

import grpc
import psutil
import pytest
from google.protobuf import text_format
from google.protobuf.message import DecodeError
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from snapreg._common import limits
from snapreg.errors import REASON_TRAILER
from snapreg.v1 import registry_pb2 as rpc
from snapreg_server.registry import pages
from snapreg_server.rpc.constraints import most_entries
from snapreg_server.store.session import Clock
from snapreg_server.testing import Server
from tests.support.calls import Calls, done, record, refused
from tests.support.exchange import both_transports
from tests.support.processes import ServerProcess

ROUNDS = int(os.environ.get("SNAPREG_TEST_ROUNDS", "50"))
SERVICE = rpc.DESCRIPTOR.services_by_name["RegistryService"]
METHODS = [method.name for method in SERVICE.methods if not method.client_streaming]

rounds = settings(
    max_examples=ROUNDS,
    phases=[Phase.generate],  # the servers have moved on, so there is nothing to shrink against
    suppress_health_check=list(HealthCheck),
)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content=b""):
    return varint(number << 3 | 2) + varint(len(content)) + content


def groups(depth):
    return varint(99 << 3 | 3) * depth + varint(99 << 3 | 4) * depth


def send(calls, method, data, **options):
    path = f"/{SERVICE.full_name}/{method}"
    options = {"timeout": 60, "wait_for_ready": True, **options}
    if method != "Watch":
        return calls.channel.unary_unary(path)(data, **options)
    stream = calls.channel.unary_stream(path)(data, **options)
    first = next(stream)
    stream.cancel()
    return first


# Random requests

LAST_GRANT = "c" * 32  # stands for an id that each server chose for itself
IDS = [digit * 32 for digit in "0123456789"]
LIKELY = {
    "id": ["", *IDS],
    "snapshot_id": [LAST_GRANT, LAST_GRANT, *IDS, "0" * 12],
    **dict.fromkeys(
        ["pin_snapshot_ids", "snapshot_ids", "inputs", "made_from"], (LAST_GRANT, *IDS)
    ),
    "execution_id": ["e", "e", "e", "e:", "f"],
    "run_id": ["r", "r", "r", "é"],
    "request_id": ["", "", "", "again"],
    "page_token": [""],
    "epoch": [""],
    "lease_seconds": [0, 1, 86_400],
}
WORDS = ["a", "b", "A", "a ", "e\u0301", "é", "\uffff", "\U0001f600", "%", "_", "'", '"', "\\u0000"]
ODD_TEXT = [
    "",
    "\0",
    "a\0b",
    "=",
    "..",
    "/",
    "a//b",
    "\ufeff",
    "\r\n",
    "\U0010ffff",
    "{a,b}",
    "NULL",
]
ODD_TEXT += ["1", "1e3", "%s", ":a", "$1", "\x7f", "\\"]
ODD_TEXT += [
    "".join(chr(0x21 + (n * n) % 90) for n in range(size + extra)).replace("/", "x")
    for size in (limits.ID_BYTES, limits.KEY_BYTES, limits.TEXT_BYTES, limits.PATH_BYTES)
    for extra in (0, 1)
]
ODD_INTEGERS = [
    -1,
    -2,
    -3,
    7,
    999,
    1001,
    2**31 - 1,
    -(2**31),
    2**53,
    2**63 - 1,
    -(2**63),
    2**64 - 1,
]
ODD_FLOATS = [math.nan, math.inf, -math.inf, -0.0, 5e-324, 0.999, 86_400.001, 1e308]
UNKNOWN = [field(77, b"new"), b"\xe8\x04\x01", b"\xed\x04abcd", b"\x08\x01", groups(1), groups(98)]


class Maker:
    """Mostly plausible values, so that a request with one odd value gets as far as the rules."""

    def __init__(self, random, texts):
        self.random = random
        self.texts = texts
        self.oddness = random.choice([0, 0.03, 0.1, 0.3])

    def odd(self):
        return self.random.random() < self.oddness

    def fill(self, message):
        for part in message.DESCRIPTOR.fields:
            needed = re.search("(?<!request)_id$|graph_hash|^(record|snapshots|path)$", part.name)
            if self.odd() if needed else self.random.random() < 0.6:
                continue
            target = getattr(message, part.name)
            for _ in range(self.random.randint(1, 3) if most_entries(part) else 1):
                self.put(message, part, target)
        if self.odd():
            message.MergeFromString(self.random.choice(UNKNOWN))
        return message

    def put(self, message, part, target):
        if part.message_type and part.message_type.GetOptions().map_entry:
            key, value = part.message_type.fields
            if value.message_type:
                self.fill(target[self.value(key)])
            else:
                target[self.value(key)] = self.value(value)
        elif part.message_type:
            self.fill(target.add() if most_entries(part) else target)
        else:
            try:
                if most_entries(part):
                    target.append(self.value(part))
                else:
                    setattr(message, part.name, self.value(part))
            except ValueError:
                pass  # too wide for this field

    def value(self, part):
        likely, odd = {
            part.TYPE_STRING: (WORDS, ODD_TEXT + self.texts),
            part.TYPE_BYTES: ([b"\0\xff"], [b"", bytes(limits.SNAPSHOT_BYTES)]),
            part.TYPE_BOOL: ([True], [False]),
            part.TYPE_DOUBLE: ([0.001], ODD_FLOATS),
        }.get(part.type, ([0, 1, 2], ODD_INTEGERS))
        return self.random.choice(odd if self.odd() else LIKELY.get(part.name, likely))

    def damaged(self, data):
        for _ in range(self.random.randint(1, 3)):
            at = self.random.randint(0, len(data))
            head, byte, tail = data[:at], self.random.randbytes(1), data[at:]
            options = [head, head + byte + tail, head + byte + tail[1:], data + tail, data * 2]
            data = self.random.choice(options)
        return data


class Twins:
    """Servers that differ in database or transport. Sent the same bytes, they must answer alike."""

    def __init__(self, all_calls):
        self.grants = dict.fromkeys(all_calls, LAST_GRANT)
        self.reasons = defaultdict(set)

    def send(self, method, data):
        if method == "ClaimSnapshot":
            data = _impatient(data)
        first, *others = (self._outcome(calls, method, data) for calls in self.grants)
        assert others == [first] * len(others), (method, data)
        self.reasons[method].add(first[0])
        return first[0]

    def call(self, method, **fields):
        return self.send(method, getattr(rpc, f"{method}Request")(**fields).SerializeToString())

    def _outcome(self, calls, method, data):
        data = data.replace(LAST_GRANT.encode(), self.grants[calls].encode())
        try:
            response = getattr(rpc, f"{method}Response").FromString(send(calls, method, data))
        except grpc.RpcError as error:
            assert error.code().name not in ("INTERNAL", "UNKNOWN", "UNAVAILABLE"), (method, data)
            return dict(error.trailing_metadata())[REASON_TRAILER], _masked(error.details())
        if method == "ClaimSnapshot" and response.outcome == rpc.CLAIM_OUTCOME_GRANTED:
            self.grants[calls] = response.snapshot.id
        if method == "BatchLookupByGraphHash":
            response.snapshots.sort(key=lambda snapshot: snapshot.revision)
        if method == "GetStatus":
            response.database = ""
            for volume in (response.total, *response.volumes):
                volume.saved_seconds = 0
        return "OK", _masked(text_format.MessageToString(response, print_unknown_fields=True))


def _impatient(data):
    try:
        waits = 0.01 < rpc.ClaimSnapshotRequest.FromString(data).wait_seconds <= limits.WAIT_SECONDS
    except DecodeError:
        return data
    return data + rpc.ClaimSnapshotRequest(wait_seconds=0.001).SerializeToString() * waits


def _masked(text):
    """Hides times, random ids, and the page tokens made of times."""
    return re.sub(r"(?<=next_page_token: ).*|[0-9a-f]{16,}", "*", text)


@pytest.fixture(scope="module")
def twins(postgres):
    with ExitStack() as stack:
        url = postgres.new_database()
        stack.callback(postgres.drop_database, url)
        # Every moment counts as an outage, so no lease lapses on one server before the other.
        all_calls = [
            Calls(stack.enter_context(Server(database, clock=Clock(outage=-1))).address, transport)
            for database, transport in [(None, "unary"), (url, "unary"), (None, "stream")]
        ]
        for calls in all_calls:
            stack.enter_context(calls.channel)
        twins = Twins(all_calls)
        snapshots = [{"id": IDS[0], "record": done("a")}, {"id": IDS[1], "record": record("b")}]
        twins.call("RegisterSnapshots", snapshots=snapshots)
        twins.call("RegisterSnapshots", snapshots=[{"id": i, "record": done(i)} for i in IDS[2:4]])
        for snapshot_id in IDS[2:4]:
            twins.call("DeleteSnapshot", snapshot_id=snapshot_id)
        twins.call("InvalidateSnapshot", snapshot_id=IDS[0], recoverable=True)
        revision = all_calls[0].GetSnapshot(snapshot_id=IDS[0]).snapshot.revision
        twins.call("RecoverSnapshot", snapshot_id=IDS[0], if_revision=revision)
        twins.call("StartExecution", execution_id="e", run_id="r")
        twins.call("PutResourceHandles", run_id="r", handles=[{"name": "a"}, {"name": "b"}])
        yield twins


@pytest.mark.timeout(180 + ROUNDS)
def test_random_requests_and_damaged_copies(twins):
    @rounds
    @given(st.randoms(use_true_random=True), st.lists(st.text(), min_size=3, max_size=9))
    def one_round(random, texts):
        for method in METHODS:
            maker = Maker(random, texts)
            request = maker.fill(getattr(rpc, f"{method}Request")())
            if method == "EndExecution" and request.execution_id == "e":
                request.execution_id = "f"  # the other calls need one that stays open
            if method == "FinalizeSnapshot":  # so that there is a claim that it could finalize
                key = {"graph_hash": request.record.graph_hash, "volume": str(random.random())}
                twins.call("ClaimSnapshot", execution_id="e", claim_id=key["volume"], **key)
            data = request.SerializeToString()
            twins.send(method, data)
            # Damage could make a server's own id be read as tags, which differ between servers.
            twins.send(method, maker.damaged(data.replace(LAST_GRANT.encode(), IDS[1].encode())))

    one_round()
    for method in METHODS:
        assert twins.reasons[method] >= {"OK", "INVALID_ARGUMENT"}, method
    # Whatever was accepted can still be read.
    for method in ("ListSnapshots", "ListResourceHandles", "ListRuns"):
        assert twins.call(method) == "OK"


@rounds
@given(
    method=st.sampled_from(["ListSnapshots", "ListResourceHandles", "ListRuns"]),
    position=st.sampled_from([-(2**63), -1, 0, 2**63 - 1]),
    at=st.integers(0, 16),
    text=st.text(max_size=20),
)
def test_page_tokens(twins, method, position, at, text):
    token = pages._token(getattr(rpc, f"{method}Request")(), position)
    for changed in (token, text, token[:at] + text + token[at + 1 :], token + text):
        expected = "OK" if changed in (token, "") else "INVALID_ARGUMENT"
        assert twins.call(method, page_size=1, page_token=changed) == expected


# What is stored must stay readable, and within its limits


def test_nothing_stored_nests_deeper_than_an_answer_can(calls):
    snapshot = calls.RegisterSnapshots(snapshots=[{"record": record("h")}]).snapshots[0]
    finalize = rpc.FinalizeSnapshotRequest(snapshot_id=snapshot.id).SerializeToString()
    for depth in (1, 97, 98, 99, 100, 5000):
        deep = groups(depth)
        for part in (field(5, deep), field(6, deep), field(7, field(1, b"f") + field(2, deep))):
            with refused("INVALID_ARGUMENT"):
                send(calls, "FinalizeSnapshot", finalize + part)
        with refused("INVALID_ARGUMENT"):
            send(calls, "PutResourceHandles", field(1, b"r") + field(3, deep))
    extra = groups(97) + field(77, bytes(limits.SNAPSHOT_BYTES))
    send(calls, "FinalizeSnapshot", finalize + field(10, field(1, b"f") + extra))
    (file,) = calls.GetSnapshot(snapshot_id=snapshot.id, include_files=True).snapshot.files
    assert file.SerializeToString() == field(1, b"f")


def test_a_label_cannot_pass_unchecked_as_an_unknown_field(calls):
    label = field(8, field(1, b"a=b") + field(2, b"\0") + field(3))
    with refused("INVALID_ARGUMENT", "snapshots[0].labels"):
        send(calls, "RegisterSnapshots", field(1, field(2, field(1, b"h")) + label))


def test_a_snapshot_at_the_size_limit_can_be_finalized(calls):
    def register(size):
        metadata = {"element_spec": bytes(size)}
        return calls.RegisterSnapshots(snapshots=[{"record": record("h"), "metadata": metadata}])

    with refused("INVALID_ARGUMENT", "the limit is 262,144") as caught:
        register(limits.SNAPSHOT_BYTES)
    taken = int(re.search(r"takes (\S+)", caught.value.details())[1].replace(",", ""))
    (snapshot,) = register(2 * limits.SNAPSHOT_BYTES - taken).snapshots
    for _ in range(2):
        assert calls.FinalizeSnapshot(snapshot_id=snapshot.id).snapshot.record.finalized


# Past the limits, under a memory cap


def filled(part):
    return part * ((limits.REQUEST_BYTES - 2**17) // len(part))


def past_each_limit():
    """Yields (method, request, words of the refusal)."""
    key = field(2, field(1, b"h"))
    huge = filled(b"x")
    for method in SERVICE.methods:
        for part in method.input_type.fields:
            if most := most_entries(part):
                yield method.name, filled(field(part.number)), f"the limit is {most:,}"
    for size, method, data in [
        (limits.ID_BYTES, "EndExecution", field(1, huge)),
        (limits.KEY_BYTES, "LookupByGraphHash", field(1, huge)),
        (limits.TEXT_BYTES, "AbortSnapshot", field(1, b"s") + field(2, huge)),
        (limits.PATH_BYTES, "FinalizeSnapshot", field(1, b"s") + field(10, field(1, huge))),
        (limits.SNAPSHOT_BYTES, "FinalizeSnapshot", field(1, b"s") + field(6, field(1, huge))),
        (limits.REQUEST_VALUES, "Watch", filled(b"\xe8\x04\x01")),
        (limits.SAMPLE_BYTES, "ReportMemory", field(1, b"r") + field(2, field(77, huge))),
        (limits.HANDLE_BYTES, "PutResourceHandles", field(1, b"r") + field(3, field(77, huge))),
        (limits.SNAPSHOT_BYTES, "RegisterSnapshots", field(1, key + field(77, huge))),
        (limits.LABELS, "RegisterSnapshots", field(1, key + filled(field(8)))),
        (limits.REQUEST_VALUES, "RegisterSnapshots", filled(field(1, key + field(14) * 99_999))),
        (limits.REQUEST_VALUES, "FinalizeSnapshot", field(5, field(5, huge))),
    ]:
        yield method, data, f"{size:,}"
    shapes = field(3, field(6, field(2, field(2) * 999)) * 999)
    yield "PutResourceHandles", field(1, b"r") + filled(shapes), f"{limits.REQUEST_VALUES:,}"


@pytest.fixture
def capped(tmp_path, monkeypatch, transport):
    """A server that may grow by 700 MB, with gRPC's buffers and its threads' stacks."""
    if sys.platform != "linux":
        pytest.skip("only Linux can cap another process's memory")
    monkeypatch.setenv("MALLOC_ARENA_MAX", "2")  # or what stays mapped grows with the cores
    with ServerProcess(tmp_path / "snapreg.db") as server:
        process = psutil.Process(server.process.pid)
        cap = process.memory_info().data + 700 * 2**20
        process.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        calls = Calls(server.address, transport)
        with calls.channel:
            yield calls


@both_transports
def test_input_past_each_limit_is_refused_in_little_memory(capped):
    for method, data, words in past_each_limit():
        with refused("INVALID_ARGUMENT", words):
            send(capped, method, data)

    # gRPC refuses these itself, before the server holds them.
    for compression in (None, grpc.Compression.Gzip):
        with pytest.raises(grpc.RpcError, match="larger than max") as caught:
            send(capped, "GetRun", bytes(limits.REQUEST_BYTES + 1), compression=compression)
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED

    # A small request must not call up a vast answer.
    small = {"id": IDS[0], "record": done("h")}
    large = {**small, "metadata": {"element_spec": bytes(250_000)}}
    for first in (large, small):
        with refused("INVALID_ARGUMENT", "Send fewer"):
            capped.RegisterSnapshots(snapshots=[first] + [small] * 999, request_id="r")
        capped.RegisterSnapshots(snapshots=[large])
    assert capped.LookupByGraphHash(graph_hash="h").snapshot.id == IDS[0]
