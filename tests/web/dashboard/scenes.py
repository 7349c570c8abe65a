"""Registries worth looking at."""

import hashlib
import math
import time

from snapreg.v1.resources_pb2 import File, Progress, Snapshot
from snapreg.v1.tensorflow_pb2 import ResourceHandleProto, SnapShot
from tests.support.calls import done

SHARE, DISK, BUCKET = "dir:5f0c2a9e41d7", "dir:b83e7716c0aa", "s3://team-data/snapshots"
ROOTS = {SHARE: "/mnt/shared/snapshots", DISK: "/scratch/snapshots", BUCKET: BUCKET}
DAY = 86_400

HOSTILE = '"><img src=x><script>document.title=1</script>\x1b[31m\u202e[b]&amp;#?'
SHOWN = HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class Team:
    """Plays a team's jobs through the stub, with the server's clock under control."""

    def __init__(self, server, calls):
        self.server, self.calls = server, calls

    def start(self, run, host="gpu-01", lease=DAY):
        pid = int(digest(run)[:4], 16)
        self.calls.StartExecution(
            execution_id=run, run_id=run, host=host, pid=pid, lease_seconds=lease
        )
        return run

    def claim(self, run, name, volume=SHARE, labels=None, wait=0, **ingredients):
        ingredients = {"graph": name, "element_spec": "a", "input_files": "a"} | ingredients
        return self.calls.claim(
            run,
            digest(sorted(ingredients.items()), labels),
            claim_id=f"{digest(run, name, volume, labels, ingredients)}",
            volume=volume,
            name=name,
            labels=labels,
            ingredients=ingredients,
            wait_seconds=wait,
        ).snapshot

    def report(self, run, name, elements, total=0, size=0, volume=SHARE, labels=None):
        ingredients = {"graph": name, "element_spec": "a", "input_files": "a"}
        progress = Progress(elements=elements, total_elements=total, bytes=size)
        claim_id = digest(run, name, volume, labels, ingredients)
        self.calls.Heartbeat(execution_id=run, held=[{"claim_id": claim_id, "progress": progress}])

    def build(self, run, name, seconds=60, gigabytes=1, volume=SHARE, **details):
        claim = self.claim(run, name, volume, **details)
        self.server.advance(seconds)
        path = f"{claim.record.graph_hash[:16]}/{claim.id}"
        return self.calls.FinalizeSnapshot(
            snapshot_id=claim.id,
            num_elements=1_281_167,
            record={"dtype": ["DT_FLOAT", "DT_INT64", "DT_INT64"], "version": 1},
            uri=f"{ROOTS[volume]}/{path}",
            path=path,
            format="snapreg-blocks/1",
            features={"tokens": {"dtype": "DT_STRING", "values_output_tensor_name": "parse:1"}},
            files=[File(path=f"{n:05}.blocks", size=gigabytes * 10**9 // 4) for n in range(4)],
        ).snapshot

    def part(self, run, number, count=24, name="web-tokens", **fields):
        labels = {"part": str(number), "part_of": name, "part_plan": f"{digest(name)[:16]}/{count}"}
        key = digest(name, number)
        return self.calls.claim(
            run, key, name=f"{name} (part)", labels=labels, volume=SHARE, **fields
        )

    def made(self, run, name, *inputs, **fields):
        claim = self.claim(run, name)
        inputs = [snapshot.id for snapshot in inputs]
        return self.calls.FinalizeSnapshot(snapshot_id=claim.id, inputs=inputs, **fields).snapshot

    def fail(self, run, name, reason):
        claim = self.calls.claim(run, digest(name), claim_id="fails", name=name, volume=SHARE)
        given_up = {"claim_id": "fails", "reason": reason, "failed": True}
        self.calls.Heartbeat(execution_id=run, given_up=[given_up])
        return claim.snapshot

    def wait_for(self, runs, name, pool):
        """Leaves each run waiting on the server until it stops."""
        for run in runs:
            pool.submit(self.claim, self.start(run), name, wait=50)
        while sum(self.server.running.registry.signals.waiters().values()) < len(runs):
            time.sleep(0.01)


def busy(team, pool):
    """Returns a snapshot that was rebuilt because its input files changed."""
    first = team.start("resnet/baseline")
    team.build(first, "imagenet-train", 2820, 148)
    team.build(first, "imagenet-val", 240, 6, DISK)
    team.build(team.start("bert/pretrain", "gpu-04"), "wiki-tokens", 5400, 61, BUCKET)
    trial = team.start("sweep7/trial1", "gpu-02")
    rebuilt = team.build(trial, "imagenet-train", 2940, 151, input_files="b", labels={"split": "a"})
    for n in range(2, 20):
        run = team.start(f"sweep7/trial{n}", f"gpu-0{n % 4 + 1}")
        team.claim(run, "imagenet-train", input_files="b", labels={"split": "a"})
        team.claim(run, "imagenet-val", DISK)
    team.claim(trial, "imagenet-val", DISK)
    sizes = (min(n, 40) * 2e8 + 9e8 * math.sin(n / 7) ** 2 + n * 4e6 for n in range(400))
    samples = [SnapShot(action_count=25 * n, size=int(size)) for n, size in enumerate(sizes)]
    team.calls.ReportMemory(run_id=trial, samples=samples)
    kernel = ResourceHandleProto(
        name="dense/kernel",
        container="localhost",
        device="/job:localhost/replica:0/task:0/device:GPU:0",
        dtypes_and_shapes=[{"dtype": "DT_FLOAT", "shape": {"dim": [{"size": -1}, {"size": 128}]}}],
    )
    team.calls.PutResourceHandles(run_id=trial, execution_id=trial, handles=[kernel])

    team.claim(team.start("asr/train", "gpu-03"), "librispeech-mel")
    team.server.advance(700)
    stalled = team.start("clicks/daily", "cpu-11", lease=30)
    team.claim(stalled, "clicks-features")
    team.report(stalled, "clicks-features", 2_400_000, size=31 * 10**8)
    team.server.advance(200)
    team.claim(team.start("detect/coco", "gpu-01"), "coco-crops", DISK)
    team.server.advance(95)
    team.report("asr/train", "librispeech-mel", 191_244, 281_241, 42 * 10**9)
    team.report("detect/coco", "coco-crops", 27_500, 118_287, 47 * 10**8, DISK)
    team.wait_for(["asr/eval", "asr/distil", "asr/tune"], "librispeech-mel", pool)
    return rebuilt


def pipeline(team):
    """Adds a chain of datasets, a failure, and a dataset in parts. Returns the chain's middle."""
    run, finalize = team.start("lm/prepare", "cpu-02"), team.calls.FinalizeSnapshot
    corpus = team.made(run, "corpus", team.made(run, "crawl"), team.made(run, "blocklist"))
    vocabulary = team.made(run, "vocabulary", corpus)
    parts = [
        finalize(
            snapshot_id=team.part(run, n, 3, "tokens").snapshot.id, inputs=[vocabulary.id]
        ).snapshot
        for n in range(3)
    ]
    team.made(run, "packed", team.made(run, "tokens", *parts, format="snapreg-parts/1"))
    team.made(run, "embeddings", vocabulary)
    team.claim(team.start("lm/train", "gpu-05"), "packed")
    team.fail(
        team.start("ocr/scans", "cpu-07"), "scan-crops", "ValueError: bad image\n  in 0413.png"
    )
    for number in [*range(11), 12, 13]:
        finalize(snapshot_id=team.part(run, number).snapshot.id)
    team.part(run, 11)
    team.part(team.start("lm/helper", "cpu-03"), 14)
    return vocabulary


def hostile(calls):
    """Puts HOSTILE in every field that takes text, and returns the snapshot that has the most."""
    text, name = HOSTILE, HOSTILE.replace("=", "")
    calls.StartExecution(execution_id=text, run_id=text, host=text)
    described = {"name": text, "labels": {name: text, "part": text}, "volume": text}
    earlier = Snapshot(record=done("earlier"), run_id=text, ingredients={text: "1"}, **described)
    in_directory = Snapshot(record=done(text), volume="dir:" + text, uri=text + "/a", path="a")
    calls.RegisterSnapshots(snapshots=[earlier, in_directory])
    claim = calls.claim(text, text, ingredients={text: "2"}, **described).snapshot
    calls.FinalizeSnapshot(
        snapshot_id=claim.id,
        uri=text,
        format=text,
        content_digest=text,
        features={text: {"values_output_tensor_name": text}},
        files=[File(path=text, size=1, checksum=text)],
    )
    calls.claim(text, text, volume=text)
    calls.InvalidateSnapshot(snapshot_id=claim.id, reason=text)
    calls.claim(text, text, **described)
    calls.claim(text, text, volume=text, wait_seconds=0.001)
    calls.claim(text, "part", labels={"part": "0", "part_of": text, "part_plan": "ab/2"})
    calls.claim(text, "fails", "fails", name=text)
    calls.Heartbeat(
        execution_id=text, given_up=[{"claim_id": "fails", "reason": text, "failed": True}]
    )
    calls.ReportMemory(run_id=text, process=text, samples=[SnapShot(size=1)])
    calls.RegisterSnapshots(
        snapshots=[Snapshot(record=done("later"), name=text, inputs=[claim.id])]
    )
    handle = ResourceHandleProto(name=text, device=text, container=text, maybe_type_name=text)
    calls.PutResourceHandles(run_id=text, execution_id=text, handles=[handle])
    return claim
