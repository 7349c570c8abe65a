"""Runs, handles and memory timelines."""

import pytest

import snapreg
from snapreg import ResourceHandleProto, SnapShot
from tests.support.calls import record, refused

DAY = 86_400


def test_each_execution_has_its_own_handles_which_outlive_it(server, registry):
    sibling = server.client(run_id="job")
    for client in (registry, sibling):
        client.put_handles([ResourceHandleProto(name="w/0", hash_code=1)])
    registry.put_handles([ResourceHandleProto(name="w/0", hash_code=2)])
    server.client(run_id="other").put_handles([ResourceHandleProto(name="elsewhere")])
    sibling.close()
    found = [(item.handle.hash_code, item.live) for item in registry.list_handles(run_id="job")]
    assert found == [(2, True), (1, False)]
    assert len(list(registry.list_handles(page_size=1))) == 3


def test_handles_need_no_execution_and_follow_their_lease(server, calls):
    handles = [ResourceHandleProto(name="w")]
    calls.PutResourceHandles(run_id="a", handles=handles)
    calls.PutResourceHandles(run_id="a", execution_id=calls.start("a"), handles=handles)
    with refused("INVALID_ARGUMENT", "execution_id"):
        calls.PutResourceHandles(run_id="b", execution_id="a", handles=handles)
    assert [h.live for h in calls.ListResourceHandles(run_id="a").handles] == [False, True]
    server.advance(101)
    assert [h.live for h in calls.ListResourceHandles(run_id="a").handles] == [False, False]


def test_more_handles_than_one_request_takes(registry):
    handles = [ResourceHandleProto(name=f"w{n}") for n in range(2500)]
    registry.put_handles(handles)
    assert [item.handle for item in registry.list_handles(run_id="job")] == handles


def test_a_long_timeline_is_bounded_and_keeps_its_ends_and_peaks(registry):
    peaks = {1234: 10**9, 15_000: 10**8}
    samples = [SnapShot(action_count=n, size=peaks.get(n, n % 97)) for n in range(20_000)]
    registry.report_memory(snapreg.MemoryDump(snap_shot=samples))
    timeline = {sample.action_count: sample.size for sample in registry.get_run().memory}
    assert 400 < len(timeline) <= 1000 and list(timeline) == sorted(timeline)
    assert (min(timeline), max(timeline)) == (0, 19_999) and peaks.items() <= timeline.items()


def test_runs_are_listed_newest_first(server, registry):
    server.client(run_id="first").register(record("h"))
    server.client(run_id="second").report_memory(SnapShot(size=1))
    server.client(run_id="first").put_handles([ResourceHandleProto()])
    assert [run.id for run in registry.list_runs(page_size=1)] == ["second", "first"]
    with pytest.raises(snapreg.NotFound, match="job"):
        registry.get_run()


def test_old_executions_and_timelines_go_but_lineage_stays(server, registry):
    with server.client(run_id="old") as old:
        with old.claim("h") as claim:
            claim.finalize()
        old.put_handles([ResourceHandleProto(name="w")])
        old.report_memory([SnapShot(size=1)])

    def kept():
        run = registry.get_run("old")
        return len(run.executions), len(run.memory)

    for days, expected in ((29, (1, 1)), (2, (0, 1)), (60, (0, 0))):
        server.advance(days * DAY)
        assert kept() == expected
    assert [s.writer.pid for s in registry.list_snapshots(run_id="old")] == [
        claim.snapshot.writer.pid
    ]
    assert [item.handle.name for item in registry.list_handles(run_id="old")] == ["w"]
