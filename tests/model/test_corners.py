"""Histories that are too rare to leave to chance."""

import pytest

from snapreg.v1 import registry_pb2 as rpc
from snapreg_server.store import uses
from tests.support.calls import done


@pytest.mark.parametrize("how", ["end", "give up"])
def test_one_claim_id_on_two_keys_leaves_neither_held(calls, how):
    calls.start("a"), calls.start("b")
    calls.claim("a", "h1", "same"), calls.claim("a", "h2", "same")
    if how == "end":
        calls.EndExecution(execution_id="a")
    else:
        calls.Heartbeat(execution_id="a", given_up=[{"claim_id": "same"}])
    assert {calls.claim("b", key).outcome for key in ("h1", "h2")} == {rpc.CLAIM_OUTCOME_GRANTED}


def test_giving_up_a_claim_refuses_no_other(calls):
    calls.start("a"), calls.start("a:b")
    calls.Heartbeat(execution_id="a", given_up=[{"claim_id": "b:c"}])
    granted = calls.claim("a:b", "h", "c")
    assert granted.outcome == rpc.CLAIM_OUTCOME_GRANTED
    for request_id in ("given up:a:b:c", "given up 1 a b:c"):
        calls.AbortSnapshot(snapshot_id=granted.snapshot.id, request_id=request_id)


def test_a_duplicate_saves_no_time_and_pins_whichever_winner_it_is_given(server, calls):
    def register():
        return calls.RegisterSnapshots(snapshots=[{"record": done("h")}]).snapshots[0].id

    own = calls.claim(calls.start("a"), "h").snapshot.id
    first = register()
    assert calls.FinalizeSnapshot(snapshot_id=own).winner.id == first
    (totals,) = server._run(server.running.registry.database.read(uses.totals))
    assert (totals.hits, totals.misses) == (0, 1)
    calls.InvalidateSnapshot(snapshot_id=first)
    second = register()
    assert calls.FinalizeSnapshot(snapshot_id=own).winner.id == second
    assert [pin.id for pin in calls.GetSnapshot(snapshot_id=second.upper()).pinned_by] == ["a"]
