"""Claims, leases and pins, driven by hand on a clock that the tests move."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import snapreg
from snapreg import ABANDONED, DUPLICATE, FINALIZED, ExecutionState
from snapreg.v1.registry_pb2 import CLAIM_OUTCOME_BUSY as BUSY
from snapreg.v1.registry_pb2 import CLAIM_OUTCOME_GRANTED as GRANTED
from snapreg.v1.registry_pb2 import CLAIM_OUTCOME_MISSING as MISSING
from snapreg.v1.registry_pb2 import CLAIM_OUTCOME_REUSE as REUSE
from snapreg_server.store.session import SECOND
from tests.support.calls import done, record, refused
from tests.support.processes import eventually

DAY = 86_400


@pytest.fixture
def held(calls):
    """Execution "a" (lease 100 s) holds "h" as claim "mine"; "b" has the longest lease."""
    calls.start("b", lease=DAY)
    granted = calls.claim(calls.start("a"), "h", "mine")
    assert granted.outcome == GRANTED
    return granted.snapshot


@pytest.fixture
def waiter(server, calls):
    """Has an execution wait for "h" on the server, and gives the future of its answer."""
    with ThreadPoolExecutor() as pool:

        def wait(execution, claim_id=None):
            answer = pool.submit(calls.claim, execution, "h", claim_id, wait_seconds=3600)
            eventually(server.running.registry.signals.waiters)
            return answer

        yield wait


def state_of(calls, snapshot):
    return calls.GetSnapshot(snapshot_id=snapshot.id).snapshot.state


def test_the_loser_learns_who_holds_the_claim(calls, held):
    calls.Heartbeat(execution_id="a", held=[{"claim_id": "mine", "progress": {"elements": 7}}])
    busy = calls.claim("b", "h", wait_seconds=0.05)
    assert (busy.outcome, busy.snapshot.id, busy.snapshot.run_id) == (BUSY, held.id, "a")
    assert busy.snapshot.writer.progress.elements == 7
    assert calls.claim("a", "h").outcome == BUSY  # a second claim of the same execution
    assert calls.claim("b", "h", volume="other").outcome == GRANTED


def test_a_grant_says_whether_the_key_has_a_past(calls, held):
    calls.AbortSnapshot(snapshot_id=held.id)
    assert calls.claim("b", "new").is_first
    again = calls.claim("b", "h")
    assert again.outcome == GRANTED and not again.is_first


def test_finalize_wakes_waiters_and_pins(calls, held, waiter):
    answer = waiter("b")
    calls.FinalizeSnapshot(snapshot_id=held.id)
    assert (answer.result().outcome, answer.result().snapshot.id) == (REUSE, held.id)
    found = calls.GetSnapshot(snapshot_id=held.id)
    assert [execution.id for execution in found.pinned_by] == ["a", "b"]
    assert [reader.run_id for reader in found.readers] == ["b"]
    assert found.snapshot.used_at > found.snapshot.finalized_at and found.snapshot.reuse_count == 1


def test_any_finalize_wakes_waiters_and_the_claim_gets_the_winner(registry, calls, held, waiter):
    answer = waiter("b")
    winner = registry.register(done("h"))
    assert answer.result().snapshot.id == winner.id
    late = calls.FinalizeSnapshot(snapshot_id=held.id)
    assert (late.snapshot.state, late.winner.id) == (DUPLICATE, winner.id)
    assert [e.id for e in calls.GetSnapshot(snapshot_id=winner.id).pinned_by] == ["a", "b"]


def test_an_unleased_snapshot_blocks_nobody(registry, calls):
    registry.register(record("h"))
    assert calls.claim(calls.start("a"), "h").outcome == GRANTED


@pytest.mark.parametrize("how", ["abort", "end", "give up", "lapse"])
def test_a_waiter_takes_over_and_the_old_writer_is_fenced(server, calls, held, waiter, how):
    answer = waiter("b")
    if how == "abort":
        calls.AbortSnapshot(snapshot_id=held.id, reason="abort")
    elif how == "end":
        calls.EndExecution(execution_id="a")
    elif how == "give up":
        calls.Heartbeat(execution_id="a", given_up=[{"claim_id": "mine", "reason": "give up"}])
    else:
        server.advance(101)
    assert answer.result().outcome == GRANTED
    with refused("LEASE_LOST", how):
        calls.FinalizeSnapshot(snapshot_id=held.id)
    assert state_of(calls, held) == ABANDONED


def test_a_lapse_without_takeover_costs_nothing(server, calls, held):
    server.advance(DAY - 100)
    execution = calls.GetSnapshot(snapshot_id=held.id).execution
    assert execution.state == ExecutionState.EXECUTION_STATE_LAPSED
    assert calls.FinalizeSnapshot(snapshot_id=held.id).snapshot.state == FINALIZED


def test_heartbeats_hold_a_claim_for_hours(server, calls):
    calls.claim(calls.start("a", lease=3600), "h", "mine")
    for _ in range(30):
        server.advance(3500)
        assert calls.claim(calls.start("b"), "h").outcome == BUSY
        assert not calls.Heartbeat(execution_id="a", held=[{"claim_id": "mine"}]).lost_claim_ids


def test_a_late_heartbeat_revives_and_names_what_was_lost(server, calls, held):
    calls.claim("a", "kept", "also mine")
    server.advance(101)
    calls.claim("b", "h")
    beat = calls.Heartbeat(execution_id="a", held=[{"claim_id": "mine"}, {"claim_id": "also mine"}])
    assert beat.lost_claim_ids == ["mine"]
    assert calls.claim("b", "kept").outcome == BUSY


def test_a_waiter_that_froze_is_not_granted_the_key(server, calls, held, waiter):
    answer = waiter(calls.start("frozen", lease=50))
    server.advance(101)
    assert answer.result().outcome == BUSY
    assert calls.claim("frozen", "h").outcome == GRANTED  # asking again shows that it is alive
    assert calls.claim("b", "h").outcome == BUSY


def test_those_who_waited_through_three_failed_builds_are_told_why(server, calls, held):
    def fail(execution, claim_id, *, failed=True):
        given_up = {"claim_id": claim_id, "reason": f"KeyError: {claim_id}", "failed": failed}
        calls.Heartbeat(execution_id=execution, given_up=[given_up])

    def wait(claim_id, since=held.created_at):
        return calls.claim("b", "h", claim_id, waiting_since=since)

    fail("a", "mine")
    second = wait("second").snapshot
    fail("b", "second")
    calls.claim("a", "h")
    server.advance(101)  # a killed writer does not count, nor does one that was stopped
    assert wait("stopped").outcome == GRANTED
    fail("b", "stopped", failed=False)
    assert wait("third").outcome == GRANTED
    fail("b", "third")
    with refused("BUILD_FAILED", "run 'a': KeyError: mine; run 'b': KeyError: second; run 'b'"):
        wait("fourth")
    assert calls.claim("b", "h", volume="other", waiting_since=held.created_at).outcome == GRANTED
    assert wait("came later", second.created_at).outcome == GRANTED


def test_a_waiter_may_take_over_from_a_writer_whose_progress_has_stopped(server, calls, held):
    def after(seconds, elements):
        server.advance(seconds)
        progress = {"claim_id": "mine", "progress": {"elements": elements}}
        calls.Heartbeat(execution_id="a", held=[progress])
        assert calls.claim("b", "h").outcome == BUSY
        return calls.claim("b", "h", stall_seconds=500).outcome

    assert after(900, 0) == BUSY  # it has never reported
    assert [after(300, elements) for elements in (1, 2, 2, 2)] == [BUSY, BUSY, BUSY, GRANTED]
    with refused("LEASE_LOST", "progress stopped for 500 s"):
        calls.FinalizeSnapshot(snapshot_id=held.id)


def test_a_retry_gets_its_own_grant_or_is_decided_afresh(server, calls, held):
    assert calls.claim("a", "h", "mine").snapshot == held
    assert calls.claim("b", "h", "mine").outcome == BUSY
    server.advance(101)
    successor = calls.claim("b", "h").snapshot
    again = calls.claim("a", "h", "mine")
    assert (again.outcome, again.snapshot.id) == (BUSY, successor.id)


def test_a_claim_given_up_before_it_arrives_is_not_orphaned(calls, held, waiter):
    answer = waiter("b", "late")
    calls.Heartbeat(execution_id="b", given_up=[{"claim_id": "late"}])
    calls.AbortSnapshot(snapshot_id=held.id)
    with refused("WRONG_STATE", "given up"):
        answer.result()
    assert calls.claim("a", "h").outcome == GRANTED


@pytest.mark.parametrize("outage", ["restart", "silence"])
def test_an_outage_gives_every_lease_its_full_time(server, calls, held, outage):
    if outage == "restart":
        server.stop()
        server.clock.offset += 5000 * SECOND
        server.start()
    else:
        server.advance(5000)
        server.clock.outage, usual = -SECOND, server.clock.outage
        calls.Heartbeat(execution_id="b")  # finds a gap in the last-alive time
        server.clock.outage = usual
    server.advance(60)
    assert calls.claim("b", "h").outcome == BUSY
    server.advance(41)
    assert calls.claim("b", "h").outcome == GRANTED


def test_a_day_of_silence_ends_an_execution(server, registry, calls, held):
    pinned = registry.register(done("pinned"))
    calls.claim("a", "pinned")
    server.advance(DAY)
    for snapshot in (held, pinned):
        with refused("IN_USE"):
            calls.DeleteSnapshot(snapshot_id=snapshot.id)
    server.advance(101)
    assert state_of(calls, held) == ABANDONED
    assert registry.delete(pinned.id).state == snapreg.DELETED
    with refused("EXECUTION_ENDED"):
        calls.Heartbeat(execution_id="a")


def test_delete_spares_what_was_used_since_it_was_chosen(registry, calls):
    snapshot = registry.register(done("h"))
    calls.claim(calls.start("a"), "h")
    calls.EndExecution(execution_id="a")
    with pytest.raises(snapreg.InUse, match="just been used"):
        registry.delete(snapshot.id, if_unused_since=snapshot.used_at)
    registry.delete(snapshot.id, if_unused_since=registry.lookup("h").used_at)
    assert registry.lookup("h") is None
    assert [s.id for s in registry.list_snapshots(read_by="a")] == [snapshot.id]


def test_an_invalid_key_can_be_claimed_again(registry, calls):
    registry.invalidate(registry.register(done("h")).id, "a shard is missing")
    assert calls.claim(calls.start("a"), "h", reuse_only=True).outcome == MISSING
    assert calls.claim("a", "h").outcome == GRANTED


def test_the_database_itself_refuses_two_winners_or_two_claims(server, calls, held):
    database = server.running.registry.database
    connection = database.dialect.connect(writer=True)
    server.stop()
    insert = "INSERT INTO snapshots VALUES ({0}, '{0}', 'h', '', {1}, 0, 'a', 'c', '', 0)"
    connection.execute(insert.format(1, 2))
    for state in (1, 2):
        with pytest.raises(Exception, match=r"(?i)unique"):
            connection.execute(insert.format(2, state))
    connection.close()
