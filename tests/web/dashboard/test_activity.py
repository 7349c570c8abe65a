"""Waiters, hits, parts, failures and lineage, as the pages tell of them."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import snapreg
from snapreg._datasets import inspection
from snapreg_server.testing import Server
from tests.support import needs
from tests.support.calls import done
from tests.support.processes import eventually
from tests.web.dashboard import scenes
from tests.web.dashboard.pages import Page


def test_a_reuse_that_finds_a_file_missing_counts_for_nothing(server, get, tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "SAME_HOST_GRACE_SECONDS", 0)

    def build(directory):
        server.advance(10)
        Path(directory, "part").write_text("data")

    def job(run):
        with server.client(run_id=run) as registry:
            return registry.materialize("h", tmp_path / "root", build)

    first = job("builder")
    job("earlier")
    Path(first, "part").unlink()
    job("unlucky")
    assert (
        get("snapshot", id=first.snapshot.id)
        .text("readers")
        .startswith("Readers 1 Run First read earlier")
    )
    assert "Reuses 1" in get("snapshot", id=first.snapshot.id).text("entry")
    assert get("run", id="unlucky").ids("read") == []
    assert get("").text("hit-rate") == "Hit rate 33% 1 of 3 claims"
    assert re.match(r"Build time saved 1\d s ", get("").text("saved"))


def test_a_rebuild_does_not_count_what_it_retires_as_reused(server, get, tmp_path):
    for run in ("first", "second"):
        server.client(run_id=run).materialize("h", tmp_path / "root", id, rebuild=True)
    assert (get("").text("hit-rate"), get("run", id="second").ids("read")) == (
        "Hit rate 0% 0 of 2 claims",
        [],
    )


def test_undoing_a_reuse_leaves_the_runs_other_reuses(calls, registry):
    snapshot = registry.register(done("h"))
    for _ in range(2):
        registry.reuse("h")
    for request_id, left in [("a", 1), ("a", 1), ("b", 0), ("c", 0)]:
        calls.UndoReuse(snapshot_id=snapshot.id, run_id="job", request_id=request_id)
        found = registry.get_snapshot(snapshot.id)
        assert found.snapshot.reuse_count == len(found.readers) == left
        assert (
            calls.GetStatus().total.hits
            == len(list(registry.list_snapshots(read_by="job")))
            == left
        )


def test_a_wait_lasts_through_rounds_and_takeovers_and_ends_with_any_answer(server, calls, get):
    def waits():
        builds = calls.GetStatus().builds
        return [(w.execution.run_id, w.began_at) for build in builds for w in build.waiters]

    def wait(run, claim_id="first"):
        return calls.claim(run, "h", claim_id, wait_seconds=0.001).snapshot

    calls.claim(calls.start("writer"), "h", name="train")
    calls.claim(calls.start("elsewhere"), "h", volume="other")
    calls.claim(calls.start("just asks"), "h")
    for run, lease in [("a", 1000), ("b", 1000), ("killed", 10)]:
        claim = wait(calls.start(run, lease))
    a, b, _ = waits()
    server.advance(50)
    assert re.search(r"Waited a .* train 5\d s b ", get("").text("waiters"))
    assert get("snapshot", id=claim.id).text("waiters").startswith("Waiting 2 ")

    calls.Heartbeat(execution_id="a", given_up=[{"claim_id": "first"}])
    assert waits() == [b]
    wait("a", "second")
    wait("b")
    assert waits() == [a, b]

    server.advance(60)
    taken_over = wait("b")
    assert waits() == [a]
    calls.FinalizeSnapshot(snapshot_id=taken_over.id)
    wait("a", "second")
    calls.InvalidateSnapshot(snapshot_id=taken_over.id)
    calls.claim("b", "h")
    assert waits() == []


def test_two_replicas_name_the_same_waiters_and_sit_out_an_outage(postgres, postgres_url):
    def overviews():
        return [Page(replica.http_address, "") for replica in replicas]

    def wait(replica, run):
        return replica.client(run_id=run).claim("h").snapshot.id

    with Server(postgres_url) as one, Server(postgres_url) as two, ThreadPoolExecutor(2) as pool:
        replicas = (one, two)
        with one.client(run_id="writer").claim("h", name="train") as claim:
            waiting = [pool.submit(wait, one, "near"), pool.submit(wait, two, "far")]
            eventually(lambda: overviews()[0].text("waiting") == "Waiting 2 processes")
            for page in overviews():
                assert sorted(re.findall(r"(\w+) \S+, pid \d+ train", page.text("waiters"))) == [
                    "far",
                    "near",
                ]
            snapshot = claim.finalize()
        assert [each.result() for each in waiting] == [snapshot.id] * 2
        assert {page.text("waiting") for page in overviews()} == {"Waiting 0 processes"}

        postgres.stop("immediate")
        try:
            for path in ("", "snapshots", f"snapshot?id={snapshot.id}", "runs", "run?id=far"):
                page = Page(two.http_address, path)
                assert (page.status, "database cannot be used now" in page.text()) == (503, True)
            assert all("refresh.js" in page.source for page in overviews())
        finally:
            postgres.start()
        assert {page.text("hit-rate") for page in overviews()} == {"Hit rate 67% 2 of 3 claims"}


def test_a_writer_that_only_heartbeats_shows_how_long_since_its_progress(server, calls, get):
    team = scenes.Team(server, calls)
    claim = team.claim(team.start("stuck"), "train")
    team.report("stuck", "train", 5)
    server.advance(7200)
    team.report("stuck", "train", 5)
    assert re.search("live heard .* last progress 2 hours ago", get("").text("writers"))
    assert "last progress 2 hours ago" in get("snapshot", id=claim.id).text("entry")


def cells(page):
    return re.findall(r'<i data-kind="([^"]*)" title="([^"]*)"', page.source)


def test_a_dataset_in_parts_is_one_row_with_a_picture(server, calls, get):
    team = scenes.Team(server, calls)
    # An earlier version left this part, under other labels.
    calls.RegisterSnapshots(
        snapshots=[
            {
                "record": done(scenes.digest("web-tokens", 0)),
                "volume": scenes.SHARE,
                "labels": {"part_of": "old"},
            }
        ]
    )
    ann, bob, gone = team.start("ann"), team.start("bob"), team.start("gone", lease=10)
    claims = [team.part(run, n, 6).snapshot for n, run in enumerate([ann, ann, bob, gone, ann])]
    calls.FinalizeSnapshot(snapshot_id=claims[1].id)
    server.advance(20)
    for page in (get(""), get("snapshots"), get("snapshots", q="web-tokens"), get("run", id="bob")):
        assert [title for _, title in cells(page)] == [
            *("part 0: done", "part 1: done", "part 2: building by bob", "part 3: free"),
            *("part 4: building by ann", "part 5: free"),
        ]
        assert "2 of 6 parts done, 2 being built, 2 free" in page.text()
    assert get("snapshots").ids() == []

    for number in range(2, 6):
        calls.FinalizeSnapshot(snapshot_id=team.part(bob, number, 6).snapshot.id)
    assert cells(get("")) == []
    for claim in claims[1:3]:
        calls.InvalidateSnapshot(snapshot_id=claim.id)
    team.part(ann, 1, 6)
    assert [state for state, _ in cells(get(""))] == ["done", "building", *["free"] * 4]


def test_a_dataset_is_finished_though_its_parts_were_reached_out_of_order(server, calls, get):
    """As under an executor, whose job reuses the later parts before a worker claims the first."""
    team = scenes.Team(server, calls)
    run = team.start("job")
    made = [team.part(run, number, 3).snapshot.id for number in range(3)]
    for part in made:
        calls.FinalizeSnapshot(snapshot_id=part)
    calls.InvalidateSnapshot(snapshot_id=made[0])
    made[0] = calls.FinalizeSnapshot(snapshot_id=team.part(run, 0, 3).snapshot.id).snapshot.id
    assert cells(get(""))
    whole = team.claim(run, "web-tokens")
    calls.FinalizeSnapshot(snapshot_id=whole.id, inputs=made, format="snapreg-parts/1")
    assert cells(get("")) == []


def test_a_part_is_named_by_its_dataset_and_its_index(server, calls, get):
    team = scenes.Team(server, calls)
    team.part(team.start("job"), 2)
    assert "web-tokens part 2" in get("snapshots", q="part_of=web-tokens").text()


def test_labels_that_make_no_sense_as_a_part_leave_its_build_in_sight(calls, get):
    calls.start("job")
    for n, (part, plan) in enumerate([("2", "ab/2"), ("-1", "ab/2"), ("0", "ab/9999"), ("²", "x")]):
        calls.claim("job", f"h{n}", labels={"part_of": "a", "part": part, "part_plan": plan})
    assert (len(get("").ids("writers")), cells(get(""))) == (4, [])


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_rows_count_as_one_claim_and_save_the_time_of_all_their_parts(server, get, tmp_path):
    needs.package("pyarrow")
    seen = []

    def look(n):
        server.client().lookup("any")  # a call waits until the part before is finalized
        server.advance(600)
        seen.append([state[0] for state, _ in cells(get(""))])

    def job(run, inputs):
        registry = server.client(run_id=run, lease_ttl=86_400)
        snapreg.rows(
            lambda n: look(n) or {"x": n},
            inputs,
            tmp_path / "root",
            registry=registry,
            ignore=["look"],
        )

    job("first", [1, 2, 3])
    assert seen == [list("bff"), list("dbf"), list("ddb")]
    job("second", [1, 2, 3])
    assert get("").text("hit-rate") == "Hit rate 50% 1 of 2 claims"
    assert get("").text("saved").startswith("Build time saved 30 min")
    job("third", [1, 4, 3])
    assert get("").text("saved").startswith("Build time saved 50 min")
    assert (seen[3:], cells(get(""))) == ([list("dbf")], [])


def test_lineage_goes_both_ways_and_a_failure_shows_its_reason(server, calls, get):
    def names(page, part):
        return re.findall(r'class="node"><a [^>]*>([^<]*)', page.part(part))

    vocabulary = scenes.pipeline(scenes.Team(server, calls))
    page = get("snapshot", id=vocabulary.id)
    assert names(page, "made-from") == ["corpus", "blocklist", "crawl"]
    assert names(page, "used-for") == ["embeddings", "tokens", "packed"]
    chain = ["packed", "tokens", "vocabulary", "corpus", "blocklist", "crawl"]
    assert names(get("run", id="lm/train"), "lineage") == chain

    overview = get("")
    assert "scan-crops ocr/scans ValueError: bad image in 0413.png" in overview.text("failures")
    failed = get("snapshot", id=overview.ids("failures")[0])
    assert failed.text("reason") == "Its build failed: ValueError: bad image in 0413.png"
    assert "ValueError: bad image abandoned" in get("snapshots").text()


def test_lineage_that_is_a_cycle_or_very_wide_is_cut(registry, get):
    a, b = "a" * 32, "b" * 32
    registry.register_many(
        snapreg.Snapshot(id=own, record=done(own), inputs=[other, "unknown"])
        for own, other in [(a, b), (b, a)]
    )
    assert get("snapshot", id=a).ids("made-from") == [b, a]
    registry.register_many(snapreg.Snapshot(record=done(f"h{n}"), inputs=[a]) for n in range(60))
    page = get("snapshot", id=a)
    assert (len(page.ids("used-for")), "and more" in page.text("used-for")) == (50, True)
