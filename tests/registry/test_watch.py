"""Watches deliver every change once, in order."""

import threading
from itertools import islice

import pytest

import snapreg
from snapreg import FINALIZED, INVALID, WRITING, Cursor
from tests.support.calls import done, record


def test_each_change_arrives_as_it_was(registry):
    registry.register(done("before"))
    with registry.watch() as watch:
        writing = registry.register(record("h"))
        changes = [writing, registry.finalize(writing.id, num_elements=3)]
        registry.reuse("h")  # use is not a change
        changes.append(registry.invalidate(writing.id))
        assert list(islice(watch, 3)) == changes
    assert [s.state for s in changes] == [WRITING, FINALIZED, INVALID]
    assert [s.revision for s in changes] == [2, 3, 4]


def test_filters(server, registry):
    filters = {
        "graph_hash": "wanted",
        "volume": "v",
        "name": "n",
        "labels": {"k": "v"},
        "run_id": "other",
        "state": "finalized",
    }
    watches = [registry.watch(**{field: value}) for field, value in filters.items()]
    registry.register(record("h"), volume="w", name="m", labels={"k": "w"})
    wanted = registry.register(
        done("wanted", run_id="other"), volume="v", name="n", labels={"k": "v"}
    )
    assert [next(watch) for watch in watches] == [wanted] * len(filters)


def test_it_resumes_by_itself_and_from_a_cursor(server, registry):
    watch = registry.watch()
    for _ in range(3):
        registry.register_many(record("h") for _ in range(900))
    seen = [s.revision for s in islice(watch, 10)]
    cursor = watch.cursor
    server.stop()
    server.start()
    registry.register(record("last"))
    seen += [s.revision for s in islice(watch, 2691)]
    assert seen == list(range(1, 2702))
    assert next(registry.watch(cursor=cursor)).revision == 11


def test_it_says_when_history_is_gone(server, registry):
    registry.register_many([record("a"), record("b")])
    server.advance(6 * 86_400)
    kept = registry.register(record("c"))
    assert next(registry.watch(cursor=Cursor(revision=0))).revision == 1
    server.advance(2 * 86_400)
    assert next(registry.watch(cursor=Cursor(revision=2))) == kept
    with pytest.raises(snapreg.HistoryGone, match="no longer kept"):
        registry.watch(cursor=Cursor(revision=1))
    for foreign in (Cursor(epoch="other", revision=3), Cursor(revision=4)):
        with pytest.raises(snapreg.HistoryGone, match="restored"):
            registry.watch(cursor=foreign)


def test_closing_ends_the_iteration(registry):
    watch = registry.watch()
    threading.Timer(0.1, watch.close).start()
    assert list(watch) == []
