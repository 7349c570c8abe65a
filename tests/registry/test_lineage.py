"""Inputs, recovery and relocation, as the registry keeps them."""

import pytest

import snapreg
from tests.support.calls import done, record, refused


def state(registry, snapshot):
    return registry.get_snapshot(snapshot.id).snapshot.state


@pytest.fixture
def chain(registry):
    """Three snapshots, each made from the one before."""
    first = registry.register(done("first"))
    second = registry.finalize(registry.register(record("second")).id, inputs=[first.id])
    return first, second, registry.register(done("third"), inputs=[second.id])


def test_what_was_made_from_a_snapshot_is_listed(registry, chain):
    first, second, third = chain
    assert list(registry.list_snapshots(made_from=first.id)) == [second]
    assert list(registry.list_snapshots(made_from=third.id)) == []


def test_inputs_stay_while_what_needs_them_is_finalized_or_pinned(server, registry, calls, chain):
    first, second, third = chain
    calls.InvalidateSnapshot(snapshot_id=second.id, recoverable=True)
    with pytest.raises(snapreg.InUse, match=third.id):
        registry.delete(first.id)
    with snapreg.Client(server.address) as reader:
        reader.reuse("third")
        registry.invalidate(third.id)
        with pytest.raises(snapreg.InUse, match=third.id):
            registry.delete(first.id)
    assert registry.delete(first.id).state == snapreg.DELETED


def test_invalidating_an_input_invalidates_what_was_made_from_it(registry, calls, chain):
    calls.InvalidateSnapshot(snapshot_id=chain[0].id, recoverable=True)
    assert set(registry.lookup_many(["first", "second", "third"])) == {"second", "third"}
    registry.invalidate(chain[0].id)
    assert [state(registry, each) for each in chain] == [snapreg.INVALID] * 3
    with pytest.raises(snapreg.WrongState, match="inputs"), registry.claim("late") as claim:
        claim.finalize(inputs=[chain[2].id])


def test_inputs_in_a_cycle_end(registry):
    a, b = "a" * 32, "b" * 32
    pairs = [(a, b), (b, a)]
    both = registry.register_many(
        snapreg.Snapshot(id=x, record=done(x), inputs=[y]) for x, y in pairs
    )
    registry.invalidate(a)
    assert [registry.delete(each.id).state for each in both] == [snapreg.DELETED] * 2


@pytest.mark.parametrize("method", ["InvalidateSnapshot", "DeleteSnapshot"])
@pytest.mark.parametrize("rebuilt", [False, True])
def test_what_one_process_saw_can_be_undone(registry, calls, method, rebuilt):
    snapshot = registry.register(done("h"), files={"part": 7})
    lost = getattr(calls, method)(snapshot_id=snapshot.id, recoverable=True).snapshot
    assert lost.recoverable and registry.lookup("h") is None
    winner = registry.register(done("h")) if rebuilt else snapshot
    with refused("WRONG_STATE", "has changed"):
        calls.RecoverSnapshot(snapshot_id=lost.id, if_revision=snapshot.revision)
    back = calls.RecoverSnapshot(snapshot_id=lost.id, if_revision=lost.revision).snapshot
    assert back.state == (snapreg.DUPLICATE if rebuilt else snapreg.FINALIZED)
    assert registry.lookup("h").id == winner.id and not back.recoverable
    assert registry.get_snapshot(back.id, files=True).snapshot.files[0].size == 7
    with pytest.raises(snapreg.InUse):  # a collection that had planned to take it
        registry.delete(back.id, if_unused_since=lost.used_at)


@pytest.mark.parametrize("retired", ["itself", "its successor"])
def test_an_invalidation_cannot_be_undone(registry, calls, retired):
    first = registry.register(done("h"))
    calls.InvalidateSnapshot(snapshot_id=first.id, recoverable=True)
    registry.invalidate((first if retired == "itself" else registry.register(done("h"))).id)
    deleted = calls.DeleteSnapshot(snapshot_id=first.id, recoverable=True).snapshot
    with refused("WRONG_STATE", "cannot be recovered"):
        calls.RecoverSnapshot(snapshot_id=first.id, if_revision=deleted.revision)


def test_relocating_changes_only_the_uri(registry, calls):
    before = registry.register(done("h"), uri="/old/h/data", path="h/data")
    calls.RelocateSnapshots(snapshot_ids=[before.id, "unknown"], root_uri="/new")
    before.uri = "/new/h/data"
    assert registry.lookup("h") == before
