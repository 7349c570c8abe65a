"""What the pages say, over plain HTTP, on both databases."""

import re
from concurrent.futures import ThreadPoolExecutor

from snapreg.v1.resources_pb2 import File, Snapshot
from snapreg.v1.tensorflow_pb2 import ResourceHandleProto, SnapShot
from tests.support.calls import done, record
from tests.web.dashboard import scenes
from tests.web.dashboard.pages import Page


def test_a_busy_registry(server, calls, get):
    with ThreadPoolExecutor(3) as pool:
        rebuilt = scenes.busy(scenes.Team(server, calls), pool)
        overview = get("")
        snapshot = get("snapshot", id=rebuilt.id[:8].upper())
        run = get("run", id="sweep7/trial1")
        runs = get("runs")
        server.stop()

    assert overview.text("live") == "Live writers 2 1 lapsed"
    assert overview.text("waiting") == "Waiting 3 processes"
    assert overview.text("hit-rate") == "Hit rate 84% 37 of 44 claims"
    assert re.search("15 h (58|59) min", overview.text("saved"))  # 18 of 49 min and 19 of 4 min
    assert overview.text("stored") == "Stored 366.0 GB 4 finalized"
    assert re.search(
        r"librispeech-mel .* live .* 191,244 of 281,241 elements \(68%\), 42.0 GB last .* 3 .*"
        r"clicks-features .* cpu-11, pid \d+ lapsed .* 2,400,000 elements, 3.1 GB "
        "last progress 5 minutes ago 0 ",
        overview.text("writers"),
    )
    assert "/mnt/shared/snapshots as seen from gpu-02 299.0 GB 2 18" in overview.text("volumes")
    assert "s3://team-data/snapshots 61.0 GB" in overview.text("volumes")

    assert "The input files changed." in snapshot.text("miss")
    assert "graph: same input_files: changed" in snapshot.text("miss")
    assert re.search("Elements 1,281,167 Dtypes float32, 2 . int64", snapshot.text("record"))
    assert "Labels split=a Written by sweep7/trial1 Process gpu-02" in snapshot.text("entry")
    assert "tokens string parse:1" in snapshot.text("features")
    assert snapshot.text("readers").startswith("Readers 18 Run First read sweep7/trial10")
    assert snapshot.text("pins").startswith("Pinned by 19 ")
    assert "00003.blocks 37.8 GB" in snapshot.text("files")

    assert run.ids("written") == [rebuilt.id]
    assert re.search("imagenet-val .* finalized", run.text("read"))
    assert "peak 10.4 GB at action count 9,625" in run.text("memory")
    assert re.search(r"gpu-02, pid \d+ live", run.text("executions"))
    assert re.search(r"dense/kernel live float32 \[\?, 128\]", run.text("handles"))
    assert re.search(r"clicks/daily cpu-11, pid \d+ lapsed", runs.text())


def test_one_box_finds_by_anything(registry, get):
    described = {"name": "cafe", "labels": {"a b": "c=d"}, "volume": "s3://v", "run_id": "r/1"}
    wanted, other, same_word = registry.register_many(
        [
            Snapshot(id="ab12" * 8, record=done("77aa00", run_id="9"), **described),
            Snapshot(id="ab13" * 8, record=record("Other Hash"), features={"tokens": {}}),
            Snapshot(id="cafe" * 8, record=record("x"), name=" padded ", run_id="cafe"),
        ]
    )
    for text in ["ab12", " AB12AB ", wanted.id, "77aa00", "77AA", "r/1", "9", "a b=c=d", "s3://v"]:
        assert get("snapshots", q=text).ids() == [wanted.id], text
    for text in ["Other Hash", "tokens"]:
        assert get("snapshots", q=text).ids() == [other.id], text
    assert get("snapshots", q=" padded ").ids() == [same_word.id]
    assert get("snapshots", q="cafe").ids() == [same_word.id, wanted.id]
    assert get("snapshots", q="cafe", state="Finalized").ids() == [wanted.id]
    assert get("snapshots", state="writing").ids() == [same_word.id, other.id]
    for text in ["ab1", "%", "' OR 1=1 --", "\U0010ffff"]:
        assert "Nothing matches" in get("snapshots", q=text).text(), text


def test_pages_of_a_search_miss_nothing_and_repeat_nothing(registry, get):
    def snapshot(n):
        # "beef" is a name, a run, the start of a hash, or several of these.
        return Snapshot(
            record=record(f"beef{n}" if n % 7 == 0 else f"h{n}", finalized=n in (1, 2)),
            name="beef" if n > 120 or n % 2 else "",
            run_id="beef" if n % 3 == 2 else "other",
        )

    def fitting(snapshots):
        texts = {s.id: (s.name, s.run_id, s.record.graph_hash[:4], s.id[:4]) for s in snapshots}
        return [s.id for s in reversed(snapshots) if "beef" in texts[s.id]]

    few = registry.register_many(map(snapshot, range(120)))
    assert get("snapshots", q="beef").all_ids() == fitting(few)
    assert get("snapshots").all_ids() == [s.id for s in reversed(few)]

    registry.register_many(map(snapshot, range(120, 1120)))
    first, second = get("snapshots", q="beef", state="finalized").and_the_rest()
    assert "An older one may be" in first.text()
    assert second.ids() == [few[2].id, few[1].id]


def test_a_prefix_that_fits_too_many_says_so(registry, get):
    registry.register_many(record(f"0000{n:04}") for n in range(1000))
    assert "Type more digits" in get("snapshots", q="0000").text()
    assert "Type more digits" not in get("snapshots", q="000001").text()


def test_long_lists_come_in_pages(registry, get):
    files = [File(path=f"f{n:05}", size=n) for n in range(50_000)]
    big = registry.register(done("big"), files=files)
    page = get("snapshot", id=big.id)
    assert "Files 50,000" in page.text("files")
    assert len(page.source) < 20_000
    last_two = get("snapshot", id=big.id, files=49_900).and_the_rest("files")
    paths = [path for page in last_two for path in re.findall(r"f\d{5}", page.text("files"))]
    assert paths == [file.path for file in files[49_900:]]
    assert "ends before this point" in get("snapshot", id=big.id, files=50_000).text()

    small = registry.register_many(done(f"h{n}") for n in range(55))
    for snapshot in small:
        registry.reuse(snapshot.record.graph_hash)
    registry.put_handles(ResourceHandleProto(name=f"v{n}") for n in range(55))
    run = get("run", id="job")
    assert run.all_ids("read") == [s.id for s in reversed(small)]
    assert run.all_ids("written") == [*run.all_ids("read"), big.id]
    assert [p.text("handles").count(" live") for p in run.and_the_rest("handles")] == [50, 5]

    registry.register_many(Snapshot(record=done("y"), run_id=f"r{n}") for n in range(55))
    listed = [p.source.count('href="run?id=') for p in get("runs").and_the_rest()]
    assert (listed[0], sum(listed)) == (50, len(list(registry.list_runs())))


def test_a_miss_is_explained_by_the_same_part(server, calls, get):
    team = scenes.Team(server, calls)
    run = team.start("job")
    old = [team.build(run, "train", labels={"part": str(n)}) for n in range(2)]
    new = team.build(run, "train", labels={"part": "0"}, graph="new", version="2")
    page = get("snapshot", id=new.id)
    assert "The graph and the version changed." in page.text("miss")
    assert page.ids("miss") == [old[0].id]
    assert "No earlier snapshot" in get("snapshot", id=old[1].id).text("miss")

    calls.InvalidateSnapshot(snapshot_id=old[1].id, reason="a file is short")
    again = team.claim(team.start("next"), "train", labels={"part": "1"})
    assert "the earlier snapshot was invalidated" in get("snapshot", id=again.id).text("miss")
    assert get("snapshot", id=old[1].id).text("reason") == "Reason: a file is short"


def test_odd_values_are_shown_as_they_are(registry, get):
    odd = record("h", creation_timestamp=-(2**63), dtype=[77], num_elements=-2)
    text = get("snapshot", id=registry.register(odd).id).text("record")
    assert "not counted Dtypes dtype 77" in text
    assert f"{-(2**63)} microseconds" in text
    for count, size in [(5, 0), (6, -(2**63)), (2**64 - 1, 2**63 - 1)]:
        registry.report_memory([SnapShot(action_count=count, size=size)])
        points = re.search('points="([^"]*)"', get("run", id="job").source)[1]
        assert all(0 <= float(n) <= 100 for n in re.split("[ ,]", points.strip()))


def test_bad_input_is_named(server, registry, get):
    registry.register_many(Snapshot(id=f"abcd{n:028}", record=record("h")) for n in range(51))
    token = re.search(r"page=([^#]*)", get("snapshots").source)[1]
    for path, status, message in [
        ("snapshots?q=a%00", 400, "q: must not contain NUL"),
        ("snapshots?q=" + "%C3%A9" * 641, 400, "q: is over the limit of 1,281 bytes"),
        ("snapshots?state=done", 400, "state: 'done' is not one of writing, finalized"),
        ("snapshots?page=%F0%9F%92%A5", 400, "not from an earlier page"),
        (f"snapshots?q=h&page={token}", 400, "not from an earlier page"),
        ("snapshots?q=%FF%ED%A0%80", 200, "Nothing matches"),
        ("snapshot", 400, "id: must not be empty"),
        ("snapshot?id=abcd", 400, "give more digits"),
        ("snapshot?id=ffff", 404, "no snapshot has the id 'ffff'"),
        ("snapshot?id=abcd%00", 400, "NUL"),
        ("snapshot?id=abcd&files=-1", 400, "files: must be a whole number"),
        ("snapshot?id=abcd&files=%C2%B2", 400, "files: must be a whole number"),
        ("runs?page=x", 400, "not from an earlier page"),
        ("run?id=nobody", 404, "no run has the id 'nobody'"),
        ("run?id=" + "r" * 257, 400, "over the limit of 256 bytes"),
        ("run?id=job&handles=x", 400, "not from an earlier page"),
        ("static/%00", 404, "Not Found"),
        ("static/..%2Frouting.py", 404, "Not Found"),
    ]:
        page = Page(server.http_address, path)
        assert (page.status, message in page.text()) == (status, True), path


def test_an_overview_of_many_writers_and_volumes_is_cut_short(calls, get):
    calls.start("idle")
    calls.start("job")
    for n in range(51):
        calls.claim("job", f"h{n}", volume=f"v{n}")
    page = get("")
    assert page.text("live") == "Live writers 51 0 lapsed"
    assert len(page.ids("writers")) == 50
    assert "There are more" in page.text("writers")
    assert "The largest 20 of 51 volumes" in page.text("volumes")


def test_lists_show_a_dataset_without_its_parts(registry, get):
    older = registry.register_many(done(f"old{n}") for n in range(60))
    labels = {"part_of": "tokens"}
    parts = [
        part
        for batch in range(6)
        for part in registry.register_many(
            Snapshot(record=done(f"p{batch}.{n}"), labels=labels) for n in range(1000)
        )
    ]
    (whole,) = registry.register_many(
        [
            Snapshot(
                record=done("whole"),
                name="tokens",
                format="snapreg-parts/1",
                labels={"parts_bytes": "7000000"},
                inputs=[part.id for part in parts[:3]],
                files=[File(path="parts.json", size=9)],
            )
        ]
    )
    assert get("snapshots").all_ids() == [s.id for s in (whole, *older[::-1])]
    assert "7.0 MB" in get("snapshots").text()
    assert get("snapshot", id=whole.id).text("parts") == "3 , 7.0 MB in all"
    assert parts[-1].id in get("snapshots", q="part_of=tokens").ids()


def test_keys_that_differ_at_their_end_are_told_apart_and_found(registry, get):
    digest = scenes.digest("key")
    keys = ["imagenet/train/v1/0", "imagenet/train/v1/1", f"{digest}/0", f"{digest}/1", "AB12" * 16]
    ids = [snapshot.id for snapshot in registry.register_many(map(done, keys))][::-1]
    shown = re.findall(r"<code[^>]*>([^<]*)", get("snapshots").source)
    assert shown == ["AB12AB12AB12…", *(f"{digest[:12]}…/{n}" for n in (1, 0)), *keys[1::-1]]
    for snapshot_id, text in zip(ids, shown, strict=True):
        assert snapshot_id in get("snapshots", q=text).ids()
    assert get("snapshots", q="imagenet/tra").ids() == ids[3:]
    assert get("snapshots", q="ab12ab12ab").ids() == ids[:1]


def test_a_run_is_live_while_any_of_its_processes_is(server, calls, get):
    for name, lease in [("chief", 1000), ("silent", 10), ("brief", 1000)]:
        calls.StartExecution(execution_id=name, run_id="job", host=name, lease_seconds=lease)
    calls.EndExecution(execution_id="brief")
    server.advance(20)
    assert "job chief, pid 0 live" in get("runs").text()
    calls.EndExecution(execution_id="chief")
    assert "job silent, pid 0 lapsed" in get("runs").text()
    calls.EndExecution(execution_id="silent")
    assert "job brief, pid 0 ended" in get("runs").text()


def test_a_list_leads_back_page_by_page(registry, get):
    registry.register_many(done(f"h{n}") for n in range(120))
    first, second, third = get("snapshots").and_the_rest()
    assert third.follow("prev").ids() == second.ids() != first.ids()
    assert third.follow("prev").follow("prev").ids() == first.ids()
    assert "Newer" in second.text() and not first.follow("prev")


def test_a_run_is_found_with_a_stray_space_and_if_it_only_read(server, registry, get):
    snapshot = registry.register(done("h"))
    padded = server.client(run_id="job ").register(done("g"))
    server.client(run_id="reader").reuse("h")
    assert get("run", id="reader ").ids("read") == [snapshot.id]
    assert get("run", id="job ").ids("written") == [padded.id]
    assert get("snapshots", q="reader").ids() == [snapshot.id]


def test_an_empty_registry_gives_its_address(server, get):
    for path in ("", "snapshots"):
        assert f"export SNAPREG_ADDRESS={server.address} " in get(path).text()
