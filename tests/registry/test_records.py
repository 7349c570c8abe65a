"""Registering, finalizing and looking up."""

from pathlib import Path

import pytest

import snapreg
from snapreg import DUPLICATE, FINALIZED, WRITING, Snapshot
from tests.support.calls import done, record, refused

MESSAGES = Path(__file__).parents[1] / "samples/messages"
UNKNOWN_FIELD = b"\xc2\x3e\x03new"  # field 1000 is taken in a record, so that gets 999
UNKNOWN_IN_RECORD = b"\xba\x3e\x03new"


def sample(kind, name, extra=b""):
    return kind.FromString((MESSAGES / f"{name}.pb").read_bytes() + extra)


def test_tensorflows_messages_come_back_equal_after_a_restart(server, registry):
    real = sample(snapreg.SnapshotMetadataRecord, "snapshot_metadata_record")
    future = sample(snapreg.SnapshotMetadataRecord, "snapshot_metadata_record", UNKNOWN_IN_RECORD)
    future.graph_hash = "future"
    future.dtype.append(77)
    metadata = {
        path.stem: sample(snapreg.DataServiceMetadata, path.stem, UNKNOWN_FIELD)
        for path in MESSAGES.glob("data_service_metadata_*")
    }
    feature = sample(snapreg.VarLenFeatureProto, "var_len_feature", UNKNOWN_FIELD)
    handles = [
        sample(snapreg.ResourceHandleProto, f"resource_handle_{kind}", UNKNOWN_FIELD)
        for kind in ("variable", "table")
    ]
    memory = sample(snapreg.SnapShot, "snap_shot_synthetic", UNKNOWN_FIELD)
    assert len(metadata) == 5 and handles[0].hash_code > 2**63

    registry.register(real, features={"tags": feature})
    registry.register(future)
    for name, message in metadata.items():
        registry.register(done(name), metadata=message)
    registry.put_handles(handles)
    registry.report_memory([memory])
    registry.report_memory(sample(snapreg.MemoryDump, "memory_dump"))  # a real one has no samples

    for _ in range(2):
        found = registry.lookup(real.graph_hash)
        assert (found.record, found.features["tags"]) == (real, feature)
        assert registry.lookup("future").record.SerializeToString() == future.SerializeToString()
        assert {name: registry.lookup(name).metadata for name in metadata} == metadata
        assert [item.handle for item in registry.list_handles(run_id="job")] == handles
        assert list(registry.get_run().memory) == [memory]
        server.stop()
        server.start()


def test_register_then_finalize(registry):
    snapshot = registry.register(record("h", version=2), uri=Path("/data/h"))
    assert (snapshot.state, snapshot.record.run_id, snapshot.uri) == (WRITING, "job", "/data/h")
    assert snapshot.record.creation_timestamp > 1.7e15
    assert registry.lookup("h") is None

    final = registry.finalize(snapshot.id, num_elements=50_000, files={"a": 3, "b/c": 4})
    assert (final.state, final.record.finalized, final.record.version) == (FINALIZED, True, 2)
    assert (final.record.num_elements, final.file_count, final.total_bytes) == (50_000, 2, 7)
    assert final.revision > snapshot.revision and not final.files
    assert registry.lookup("h") == final


def test_a_finalized_record_is_final_at_once_and_the_second_is_a_duplicate(registry):
    first, second = registry.register_many([done("h"), done("h")])
    third = registry.finalize(registry.register(record("h")).id)
    assert [first.state, second.state, third.state] == [FINALIZED, DUPLICATE, DUPLICATE]
    assert registry.lookup("h") == first
    assert list(registry.list_snapshots(run_id="job")) == [third, second, first]


def test_finalizing_again_succeeds_only_with_the_same_values(registry):
    written = snapreg.SnapshotMetadataRecord.FromString(UNKNOWN_IN_RECORD)
    written.dtype.append(9)
    values = {"num_elements": 5, "files": {"a": 1}, "record": written}
    snapshot = registry.finalize(registry.register(record("h")).id, **values)
    assert registry.finalize(snapshot.id, **values) == snapshot
    assert registry.finalize(snapshot.id) == snapshot
    for other in ({"num_elements": 6}, {"files": {"b": 1}}, {"uri": "/elsewhere"}):
        with pytest.raises(snapreg.WrongState, match="other values"):
            registry.finalize(snapshot.id, **other)
    assert registry.lookup("h") == snapshot


def test_finalize_takes_the_record_that_tensorflow_wrote(registry):
    snapshot = registry.register(record("h", run_id="111", dtype=[1]))
    with pytest.raises(snapreg.InvalidArgument, match=r"record\.graph_hash"):
        registry.finalize(snapshot.id, record=record("other"))
    final = registry.finalize(snapshot.id, record=record("h", run_id="222", dtype=[9, 9]))
    assert list(final.record.dtype) == [9, 9]
    found = {run: list(registry.list_snapshots(run_id=run)) for run in ("job", "111", "222")}
    assert found == {"job": [final], "111": [], "222": [final]}


def test_each_volume_has_its_own_answer(registry):
    older = registry.register(record("h"), volume="b")
    on_a = registry.register(done("h"), volume="a")
    on_b = registry.finalize(older.id)
    assert [registry.lookup("h", volume=v) for v in ("a", "b", "c", "")] == [on_a, on_b, None, on_b]
    assert registry.lookup_many(["h", "h", "missing"]) == {"h": on_b}
    assert registry.lookup_many(["h"], volume="a") == {"h": on_a}


def test_lookup_changes_nothing(registry):
    snapshot = registry.register(done("h"))
    registry.lookup("h")
    found = registry.get_snapshot(snapshot.id)
    assert (found.snapshot, list(found.readers), list(found.pinned_by)) == (snapshot, [], [])
    assert not registry.get_run().executions


def test_a_batch_lookup_stays_within_a_default_stubs_limit(registry, calls):
    large = snapreg.DataServiceMetadata(element_spec=bytes(200_000))
    hashes = [f"h{n}" for n in range(30)]
    for volume in "ab":
        registry.register_many(
            Snapshot(record=done(h), metadata=large, volume=volume) for h in hashes
        )
    assert calls.BatchLookupByGraphHash(graph_hashes=hashes).unanswered
    found = registry.lookup_many(hashes + [f"missing{n}" for n in range(2500)])
    assert {h: s.volume for h, s in found.items()} == dict.fromkeys(hashes, "b")


def test_a_batch_keeps_text_that_bulk_loading_treats_specially(registry):
    words = ["\t", "a\nb", "\r", "\\", "\\N", "\\.", "\n\\.\n", "'", '"', "%s", "é", "\U0001f600"]
    with registry.watch() as watch:
        stored = registry.register_many(
            Snapshot(record=done(word), volume=word, name=word) for word in words
        )
        assert [next(watch) for _ in words] == stored
    assert registry.lookup_many(words) == dict(zip(words, stored, strict=True))
    for word, snapshot in zip(words, stored, strict=True):
        assert registry.lookup(word, volume=word) == snapshot
        assert list(registry.list_snapshots(name=word)) == [snapshot]


def test_a_batch_lookup_answers_a_repeated_hash_once(registry, calls):
    snapshot = registry.register(done("h"))
    assert list(calls.BatchLookupByGraphHash(graph_hashes=["h", "h"]).snapshots) == [snapshot]


def test_a_chosen_id_is_registered_once(registry):
    wanted = Snapshot(id="ab" * 16, record=done("h"), run_id="earlier", reuse_count=9)
    first, again = registry.register_many([wanted, wanted])
    assert (first.id, first.run_id, first.reuse_count) == (wanted.id, "earlier", 0)
    assert registry.register_many([wanted]) == [first] == [again]
    with pytest.raises(snapreg.AlreadyExists):
        registry.register_many([done("new"), Snapshot(id=wanted.id, record=done("other"))])
    assert list(registry.list_snapshots()) == [first]


def test_a_snapshot_is_found_by_an_unambiguous_prefix(registry):
    ids = ["abcd1" + "0" * 27, "abcd2" + "0" * 27]
    registry.register_many(Snapshot(id=id, record=record("h")) for id in ids)
    assert registry.get_snapshot("abcd2").snapshot.id == ids[1]
    with pytest.raises(snapreg.InvalidArgument, match="several"):
        registry.get_snapshot("abcd")
    with pytest.raises(snapreg.NotFound):
        registry.get_snapshot("abcd3")


def test_fifty_thousand_files(registry):
    files = {f"shard-{n // 100}/{'x' * 100}-{n}": n for n in range(50_000)}
    snapshot = registry.finalize(registry.register(record("h")).id, files=files)
    assert (snapshot.file_count, snapshot.total_bytes) == (50_000, sum(files.values()))
    read = registry.get_snapshot(snapshot.id, files=True).snapshot
    assert {file.path: file.size for file in read.files} == files
    assert registry.reuse("h", files=True).files == read.files
    assert not registry.lookup("h").files


def test_a_repeated_request_id_gets_the_first_answer(registry, calls):
    register = {"snapshots": [Snapshot(record=record("h"))], "request_id": "one"}
    (snapshot,) = calls.RegisterSnapshots(**register).snapshots
    first = calls.FinalizeSnapshot(snapshot_id=snapshot.id, request_id="two")
    registry.invalidate(snapshot.id)
    assert calls.FinalizeSnapshot(snapshot_id=snapshot.id, request_id="two") == first
    assert list(calls.RegisterSnapshots(**register).snapshots) == [snapshot]
    assert [s.state for s in registry.list_snapshots()] == [snapreg.INVALID]
    with refused("INVALID_ARGUMENT", "request_id"):
        calls.DeleteSnapshot(snapshot_id=snapshot.id, request_id="two")


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_which_states_allow_what(registry):
    def make(state):
        snapshot = registry.register(record(snapreg._rpc.retries.new_id()))
        steps = {
            "WRITING": [],
            "FINALIZED": ["finalize"],
            "ABANDONED": ["abort"],
            "INVALID": ["finalize", "invalidate"],
            "DELETED": ["finalize", "delete"],
        }
        for step in steps[state]:
            getattr(registry, step)(snapshot.id)
        return snapshot.id

    def outcome(state, action):
        try:
            result = getattr(registry, action)(make(state)).state
            return snapreg.SnapshotState.Name(result).removeprefix("SNAPSHOT_STATE_")
        except snapreg.Error as error:
            return error.reason

    no = "WRONG_STATE"
    expected = {
        "WRITING": ["FINALIZED", "ABANDONED", no, "IN_USE"],
        "FINALIZED": ["FINALIZED", no, "INVALID", "DELETED"],
        "ABANDONED": [no, "ABANDONED", no, "DELETED"],
        "INVALID": [no, no, "INVALID", "DELETED"],
        "DELETED": [no, no, "DELETED", "DELETED"],
    }
    actions = ["finalize", "abort", "invalidate", "delete"]
    assert {state: [outcome(state, a) for a in actions] for state in expected} == expected
