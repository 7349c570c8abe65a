"""The Exchange stream as the server keeps it, driven by hand."""

import asyncio
import queue
import time
from contextlib import contextmanager

import pytest

from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import EXECUTION_STATE_LAPSED as LAPSED
from snapreg_server.registry import presence
from snapreg_server.testing import Server
from tests.support.calls import refused
from tests.support.exchange import PATH, open_exchange
from tests.support.processes import eventually
from tests.support.web import metric


@pytest.fixture
def server():
    with Server() as server:
        yield server


@contextmanager
def exchange(calls, process=None):
    """Gives a function that makes one call, and the stream."""
    requests = queue.SimpleQueue()
    metadata = process and [("snapreg-process", process)]
    stream = open_exchange(calls.channel, iter(requests.get, None), metadata=metadata)

    def ask(method, **fields):
        request = getattr(rpc, f"{method}Request")(**fields).SerializeToString()
        requests.put(rpc.ExchangeRequest(method=method, request=request))
        return next(stream)

    yield ask, stream
    stream.cancel()
    requests.put(None)


def test_an_error_leaves_the_stream_open_and_is_counted_under_its_method(server, calls):
    with exchange(calls) as (ask, _):
        missing = ask("GetRun", run_id="r")
        assert (missing.code, missing.reason) == ("NOT_FOUND", "NOT_FOUND")
        assert "no run has the id" in missing.message
        for method in ("Watch", "Exchange"):
            assert "must name a unary call" in ask(method).message
        assert not ask("StartExecution", run_id="r").reason
        assert rpc.GetRunResponse.FromString(ask("GetRun", run_id="r").response).run.id == "r"
    for code in ("NOT_FOUND", "OK"):
        assert metric(server, "calls_total", method="GetRun", code=code) == 1


def test_bytes_that_are_no_call(calls):
    unknown = rpc.ExchangeRequest(method="Nothing").SerializeToString()
    send = calls.channel.stream_stream(PATH, None, rpc.ExchangeResponse.FromString)
    answers = send(iter([b"\xff", b"", unknown]))
    assert [answer.reason for answer in answers] == ["INVALID_ARGUMENT"] * 3


def test_stopping_does_not_wait_for_idle_streams(server, calls):
    with exchange(calls) as (ask, stream):
        ask("ListRuns")
        server.stop()
        with refused("UNAVAILABLE", "shutting down"):
            next(stream)


def renewed_at(calls):
    return calls.GetRun(run_id="r").executions[0].renewed_at


def start(ask):
    ask("StartExecution", execution_id="e", run_id="r", lease_seconds=1)


def test_an_open_stream_renews_a_silent_lease_but_not_for_ever(server, calls, monkeypatch):
    monkeypatch.setattr(presence, "SILENT_LEASES", 2)
    with exchange(calls, "me") as (ask, _):
        start(ask)
        first = renewed_at(calls)
        eventually(lambda: renewed_at(calls) > first)
        eventually(lambda: not server.running.registry.presence.watched)
        assert renewed_at(calls) - first < 3_000_000


def test_a_moment_between_two_streams_does_not_end_the_renewals(server, calls):
    async def replace_the_stream():
        watching.opened("me")
        watching.heard("r", "me", renewed=True)
        watching.closed("me")
        await asyncio.sleep(0.1)
        watching.opened("me")

    watching = server.running.registry.presence
    calls.start("r", lease=2)
    first = renewed_at(calls)
    server._run(replace_the_stream())
    eventually(lambda: renewed_at(calls) > first, 10)


@pytest.mark.parametrize("process", [None, "me"], ids=["nameless", "closed"])
def test_other_streams_renew_nothing(calls, process):
    with exchange(calls, process) as (ask, stream):
        start(ask)
        if process:
            stream.cancel()
        eventually(lambda: calls.GetRun(run_id="r").executions[0].state == LAPSED, 10)
        last = renewed_at(calls)
        time.sleep(0.6)
        assert renewed_at(calls) == last
