"""The checker passes a sound history, and names what is wrong with each spoilt one."""

import pytest

import snapreg
from snapreg.v1.resources_pb2 import SnapshotState
from tests.faults import checker, data
from tests.faults.history import Seen
from tests.faults.workload import RETIRED
from tests.support.calls import record


def change(revision, snapshot_id, state, **fields):
    state = SnapshotState.Value(f"SNAPSHOT_STATE_{state}")
    return snapreg.Snapshot(
        id=snapshot_id, record=record("key"), state=state, revision=revision, writer={}, **fields
    )


# "a" is taken over by "b", which wins, is invalidated and is deleted.
LOG = [
    change(1, "a", "WRITING"),
    change(2, "a", "ABANDONED"),
    change(3, "b", "WRITING"),
    change(4, "b", "FINALIZED"),
    change(5, "b", "INVALID", reason=RETIRED),
    change(6, "b", "DELETED"),
]


def entry(time, op, *saw, job="job", **fields):
    times = {"start": time, "end": time + 0.5}
    return {"op": op, "job": job, "saw": list(map(Seen.of, saw)), **times, **fields}


HISTORY = [
    entry(0, "watch", after=0, state=None),
    entry(1, "event", LOG[0]),
    entry(2, "finalize", id="a", error="LeaseLost", message="taken over"),
    entry(3, "finalize", LOG[3], id="b", pinned="b"),
    entry(4, "lookup", LOG[3], key="key"),
    entry(5, "invalidate", LOG[4]),
    entry(6, "closing"),
    entry(7, "delete", LOG[5], job="other"),
]


def kinds(stranger, changes=(), entries=()):
    log = [*LOG, *changes]
    stored = list({snapshot.id: snapshot for snapshot in log}.values())
    evidence = checker.Evidence([*HISTORY, *entries], log, stored, stranger, mishaps=[])
    return {kind for kind, _ in checker.violations(evidence)}


def test_a_sound_history(tmp_path):
    assert not kinds(tmp_path)
    assert kinds(tmp_path / "gone") == {"unknown directory collected"}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gap in the log", [change(8, "c", "WRITING")]),
        ("illegal change", [change(7, "b", "FINALIZED")]),
        ("two winners", [change(7, "c", "FINALIZED"), change(8, "d", "FINALIZED")]),
        ("two claims", [change(7, "c", "WRITING"), change(8, "d", "WRITING")]),
        ("files lost", [change(7, "c", "FINALIZED", finalized_at=1, path="x", uri="/no/such")]),
        ("files lost", [change(7, "c", "FINALIZED"), change(8, "c", "INVALID", reason="short")]),
        (
            "write applied twice",
            [change(n, str(n), "DUPLICATE", name="registering-1") for n in (7, 8)],
        ),
    ],
)
def test_a_spoilt_log(kind, changes, tmp_path):
    assert kinds(tmp_path, changes=changes) == {kind}


@pytest.mark.parametrize(
    ("kind", "spoiler"),
    [
        ("write lost", entry(8, "register", change(7, "c", "FINALIZED"), names=[])),
        ("fenced finalize accepted", entry(8, "finalize", id="a")),
        ("finalize wrongly fenced", entry(8, "finalize", id="b", error="LeaseLost", message="")),
        ("stale read", entry(6, "lookup", LOG[3], key="key")),
        ("watch out of step", entry(8, "event", LOG[0])),
        ("watch out of step", entry(8, "event", LOG[2])),
        ("pinned snapshot collected", entry(4, "reuse", key="key", pinned="b", job="killed")),
        ("short or wrong read", entry(8, "read", flaw="short")),
        ("unexpected error", entry(8, "lookup", error="KeyError", message="")),
    ],
)
def test_a_spoilt_history(kind, spoiler, tmp_path):
    assert kinds(tmp_path, entries=[spoiler]) == {kind}


def test_a_snapshot_may_be_pinned_once_it_is_back(tmp_path):
    changes = [
        change(7, "c", "FINALIZED"),
        change(8, "c", "DELETED", recoverable=True),
        change(9, "c", "FINALIZED"),
    ]
    entries = [entry(8, "delete", changes[1]), entry(9, "reuse", key="key", pinned="c", job="k")]
    assert not kinds(tmp_path, changes, entries)


def test_a_reader_notices_one_wrong_byte(tmp_path):
    for name, content in data.files_of("key").items():
        (tmp_path / name).write_bytes(content)
    assert not data.flaw("key", tmp_path)
    (tmp_path / name).write_bytes(bytes([content[0] ^ 1]) + content[1:])
    assert data.flaw("key", tmp_path)
