"""Filters and pages."""

from datetime import datetime, timedelta

import pytest

import snapreg
from snapreg import Snapshot
from snapreg_server.store.session import Session
from tests.support.calls import done, record, refused


def test_filters(server, registry):
    tags = {"tags": snapreg.VarLenFeatureProto(dtype=7)}
    other = server.client(run_id="other")
    registry.register(done("a", run_id="123"), name="train", labels={"x": "1", "y": "2"})
    b = registry.register(record("b"), name="train", labels={"x": "1"}, volume="v")
    registry.finalize(b.id, features=tags)
    other.register(record("c"), name="test", labels={"x": "2"}, features=tags)
    for reader in (other, server.client(run_id="third")):
        reader.reuse("a")

    def found(**filters):
        return "".join(s.record.graph_hash for s in registry.list_snapshots(**filters, page_size=1))

    assert found() == "cba"
    assert [found(run_id=run) for run in ("job", "123", "other", "nobody")] == ["ba", "a", "c", ""]
    assert [found(read_by=run) for run in ("other", "job")] == ["a", ""]
    assert (found(graph_hash="b"), found(volume="v"), found(name="train")) == ("b", "b", "ba")
    assert (found(state=snapreg.FINALIZED), found(state="Writing")) == ("ba", "c")
    assert (found(labels={"x": "1"}), found(labels={"x": "1", "y": "2"})) == ("ba", "a")
    assert (found(feature="tags"), found(pinned=True)) == ("cb", "a")
    assert (found(since=b.created_at), found(before=b.created_at)) == ("cb", "a")
    assert found(since=datetime.now() + timedelta(hours=1)) == ""
    assert found(feature="tags", state="finalized", run_id="job") == "b"
    assert (found(graph_hash="a", pinned=True), found(graph_hash="b", pinned=True)) == ("a", "")
    assert (found(pinned=True, name="train"), found(graph_hash="a", name="test")) == ("a", "")


def test_pages_are_stable_while_snapshots_arrive(registry):
    first = registry.register_many(record(f"h{n}") for n in range(10))
    seen = []
    for snapshot in registry.list_snapshots(page_size=3):
        seen.append(snapshot)
        registry.register(record("late"))
    assert seen == first[::-1]


def test_a_hash_lists_its_finalized_and_other_snapshots_as_one(registry):
    attempts = [
        Snapshot(record=(done if n % 3 else record)("h"), volume=f"v{n % 7}") for n in range(30)
    ]
    stored = registry.register_many(attempts)[::-1]
    assert {s.state for s in stored} == {snapreg.WRITING, snapreg.FINALIZED, snapreg.DUPLICATE}
    for size in (1, 4, 100):
        assert list(registry.list_snapshots(graph_hash="h", page_size=size)) == stored
    window = {"since": stored[25].created_at, "before": stored[2].created_at}
    assert list(registry.list_snapshots(graph_hash="h", page_size=4, **window)) == stored[3:26]


def test_pages_are_bounded_by_bytes(registry, calls):
    large = snapreg.DataServiceMetadata(element_spec=bytes(250_000))
    registry.register_many(Snapshot(record=record("h"), metadata=large) for _ in range(40))
    page = calls.ListSnapshots()  # a default stub refuses more than 4 MB
    assert len(page.snapshots) < 40 and page.next_page_token
    assert len({snapshot.id for snapshot in registry.list_snapshots()}) == 40


def test_a_token_belongs_to_its_filters(registry, calls):
    registry.register_many([record("a"), record("b"), record("c")])
    token = calls.ListSnapshots(run_id="job", page_size=1).next_page_token
    assert len(calls.ListSnapshots(run_id="job", page_token=token).snapshots) == 2
    for bad in (token, token[:-1], "nonsense", "é"):
        with refused("INVALID_ARGUMENT", "page_token"):
            calls.ListSnapshots(page_token=bad)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_hundred_thousand(registry):
    for start in range(0, 100_000, 1000):
        registry.register_many(done(str(n)) for n in range(start, start + 1000))
    listed = [int(s.record.graph_hash) for s in registry.list_snapshots(run_id="job")]
    assert listed == list(reversed(range(100_000)))


def test_a_page_takes_little_more_from_the_database_than_it_gives(server, calls, monkeypatch):
    """PostgreSQL's driver holds every row of a result, however few of them are read."""
    labels = {f"label{n}": "x" * 1000 for n in range(60)}
    for first in range(0, 200, 50):
        new = [{"record": done(f"h{n}"), "labels": labels} for n in range(first, first + 50)]
        calls.RegisterSnapshots(snapshots=new)
    fetched, execute = [0], Session._execute

    def counting(*arguments):
        cursor = execute(*arguments)
        fetched.append(cursor.rowcount)
        return cursor

    monkeypatch.setattr(Session, "_execute", counting)
    page = calls.ListSnapshots()
    assert page.next_page_token and max(fetched) <= len(page.snapshots) + 1
    assert [s.record.graph_hash for s in page.snapshots[:2]] == ["h199", "h198"]


@pytest.mark.parametrize("filters", [{"run_id": "job"}, {"state": "finalized"}, {"name": "n"}])
def test_parts_and_other_snapshots_come_in_one_order(registry, filters):
    def snapshot(n):
        large = {f"{k}": "x" * 1000 for k in range(200)}  # so that their size ends a page
        labels = {"part_of": "n"} if n % 3 else {}
        return snapreg.Snapshot(record=done(f"h{n}"), name="n", labels=labels, ingredients=large)

    ids = [s.id for s in reversed(registry.register_many(map(snapshot, range(36))))]
    for page_size in (5, 1000):
        assert [s.id for s in registry.list_snapshots(**filters, page_size=page_size)] == ids
