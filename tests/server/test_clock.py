"""Steps of the database's wall clock decide no lease, and make no snapshot look old."""

import time

import pytest

from snapreg.v1.registry_pb2 import CLAIM_OUTCOME_BUSY as BUSY
from snapreg.v1.registry_pb2 import CLAIM_OUTCOME_GRANTED as GRANTED
from snapreg_server.store.dialects import Sqlite
from snapreg_server.store.session import SECOND, Clock
from snapreg_server.testing import Server
from tests.support.calls import Calls, done
from tests.support.clocks import postgres_clock, with_wrong_clock

HOUR, DAY = 3600, 86_400


@pytest.fixture
def set_clock(database, monkeypatch):
    """Sets the database's wall clock to this many seconds from the true time."""
    if database.startswith("postgres"):
        return postgres_clock(database)
    errors = [0]
    monkeypatch.setattr(Sqlite, "connect", with_wrong_clock(lambda: errors[-1]))
    return errors.append


@pytest.fixture
def server(database, set_clock):
    with Server(database, clock=Clock(outage=60 * SECOND)) as server:
        yield server


@pytest.mark.parametrize("errors", [[-2 * HOUR], [2 * DAY, 0], [50]], ids=str)
def test_a_lease_runs_its_own_length(server, calls, set_clock, errors):
    calls.claim(calls.start("writer", lease=100), "h")
    for error in errors:
        set_clock(error)
        server.advance(0)
    server.advance(70)
    assert calls.claim(calls.start("waiter"), "h").outcome == BUSY
    server.advance(31)
    assert calls.claim("waiter", "h").outcome == GRANTED


def test_a_restart_on_an_earlier_clock_gives_one_more_lease(server, calls, set_clock):
    calls.claim(calls.start("writer", lease=100), "h")
    server.stop()
    set_clock(-2 * HOUR)
    server.start()
    assert calls.claim(calls.start("waiter"), "h").outcome == BUSY
    server.advance(101)
    assert calls.claim("waiter", "h").outcome == GRANTED
    assert calls.GetTime().now / SECOND == pytest.approx(time.time() - 2 * HOUR + 101, abs=60)


@pytest.mark.parametrize("error", [-2 * HOUR, 2 * DAY])
def test_times_stay_true(server, registry, set_clock, error, caplog):
    set_clock(error)
    snapshot = registry.register(done("h"))
    for at in (snapshot.created_at, snapshot.used_at):
        assert at / SECOND == pytest.approx(time.time(), abs=60)
    assert "the wall clock stepped" in caplog.text


def test_a_step_forward_drops_no_pin(server, registry, calls, set_clock):
    snapshot = registry.register(done("h"))
    calls.claim(calls.start("paused"), "h")
    set_clock(2 * DAY)
    server.advance(0)
    server.advance(101)
    assert [pin.id for pin in registry.get_snapshot(snapshot.id).pinned_by] == ["paused"]


def test_a_restart_on_a_later_clock_drops_no_pin(server, registry, calls, set_clock):
    snapshot = registry.register(done("h"))
    calls.claim(calls.start("paused"), "h")
    set_clock(2 * DAY)
    server.advance(0)
    server.stop()
    server.start()
    server.advance(101)
    assert [pin.id for pin in registry.get_snapshot(snapshot.id).pinned_by] == ["paused"]
    server.advance(DAY)
    assert not registry.get_snapshot(snapshot.id).pinned_by


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_replicas_count_a_step_once(server, calls, database, set_clock):
    with Server(database) as other, (other_calls := Calls(other.address)).channel:
        set_clock(-2 * HOUR)
        for replica in (calls, other_calls, calls):
            replica.start("job")
            assert replica.GetTime().now / SECOND == pytest.approx(time.time(), abs=60)
