import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from snapreg._common.addresses import Address
from snapreg.errors import NotFound
from snapreg_server.errors import SetupError
from snapreg_server.metrics import Metrics
from snapreg_server.testing import Server
from tests.support.calls import done
from tests.support.postgres import Postgres
from tests.support.processes import eventually
from tests.support.web import get, metric


@pytest.fixture
def database(tmp_path):
    return f"sqlite:///{tmp_path}/snapreg.db"


def test_calls_and_lookups_are_counted_for_each_server(server, registry):
    registry.register(done("there"))
    for graph_hash in ("there", "there", "absent"):
        registry.lookup(graph_hash)
    registry.lookup_many(["there", "absent", "missing", "gone"])
    with pytest.raises(NotFound):
        registry.get_snapshot("ffff0000")

    lookups = {"method": "LookupByGraphHash"}
    assert metric(server, "lookups_total", result="hit") == 3
    assert metric(server, "lookups_total", result="miss") == 4
    assert metric(server, "calls_total", code="OK", **lookups) == 3
    assert metric(server, "calls_total", method="GetSnapshot", code="NOT_FOUND") == 1
    assert metric(server, "call_seconds_bucket", le="60.0", **lookups) == 3
    assert metric(server, "call_seconds_count", **lookups) == 3
    assert metric(server, "call_seconds_sum", **lookups) > 0
    assert metric(server, "calls_running") == 0
    with Server() as other:
        assert metric(other, "calls_total") == 0


def test_waiters_watchers_and_takeovers(server, registry, calls, caplog):
    key = "key\nforged line"
    calls.claim(calls.start("first", lease=10), key)
    with registry.watch(), ThreadPoolExecutor() as pool:
        waiting = pool.submit(calls.claim, calls.start("second"), key, wait_seconds=50)
        eventually(lambda: metric(server, "waiters") == 1)
        assert metric(server, "watchers") == 1
        assert metric(server, "takeovers_total") == 0
        server.advance(11)
        calls.FinalizeSnapshot(snapshot_id=waiting.result().snapshot.id, uri="/data")
    calls.claim("first", key)

    eventually(lambda: metric(server, "watchers") == 0)
    assert metric(server, "waiters") == 0
    assert metric(server, "takeovers_total") == 1
    assert metric(server, "claims_total", outcome="granted") == 2
    assert metric(server, "claims_total", outcome="reuse") == 1
    assert metric(server, "calls_total", method="Watch", code="CANCELLED") == 1
    assert caplog.messages == [r"run 'second' took over 'key\nforged line'"]


def test_a_stuck_scrape_delays_no_call(server, registry, monkeypatch):
    entered, release = threading.Event(), threading.Event()
    monkeypatch.setattr(Metrics, "scrape", lambda self: entered.set() or str(release.wait(30)))
    with ThreadPoolExecutor() as pool:
        scrape = pool.submit(get, server, "/metrics")
        assert entered.wait(30)
        assert registry.lookup("none") is None
        assert get(server, "/healthz").status == 200
        release.set()
        assert scrape.result().text == "True"


def test_health_follows_the_database(postgres, caplog):
    def health():
        answer = stub.Check(health_pb2.HealthCheckRequest())
        serving = answer.status == answer.SERVING
        return serving, get(server, "/healthz").status, metric(server, "database_up")

    caplog.set_level("INFO")
    with (
        Postgres() as own,
        Server(own.new_database().replace("@", ":hunter2@")) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        stub = health_pb2_grpc.HealthStub(channel)
        assert health() == (True, 200, 1)
        own.stop()
        eventually(lambda: health() == (False, 503, 0))
        own.start()
        eventually(lambda: health() == (True, 200, 1))
        assert urlsplit(server.settings.database).password not in caplog.text
    assert "database cannot be used" in caplog.text
    assert "the database is back" in caplog.text


def test_a_taken_http_port_is_named(server):
    taken = f"{server.http_address}: Address already in use.*--http"
    with pytest.raises(SetupError, match=taken), Server(http=Address.parse(server.http_address)):
        pass
