"""Judges a run from the clients' history, the registry's log of changes, and the files."""

import errno
import math
import os
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from tests.faults import data
from tests.faults.history import Seen
from tests.faults.workload import RETIRED

_NEXT_STATES = {
    None: {"WRITING", "FINALIZED", "DUPLICATE"},
    "WRITING": {"FINALIZED", "DUPLICATE", "ABANDONED"},
    "FINALIZED": {"INVALID", "DELETED"},
    "DUPLICATE": {"INVALID", "DELETED"},
    "ABANDONED": {"DELETED"},
    "INVALID": {"DELETED"},
    "DELETED": set(),
}
_FINISHED = {"FINALIZED", "DUPLICATE"}
# The last is of a whole, one of whose parts a collection is about to take.
_HARMLESS_REASONS = [RETIRED, "it was made from", "it is not marked complete"]

# Besides Unavailable, which any call may give.
_EXPECTED_ERRORS = {
    "claim": {"Busy"},
    "materialize": {"Busy", "LeaseLost"},
    "materialize in a child": {"Busy", "LeaseLost"},
    "rows": {"Busy", "LeaseLost", "InputsChanged"},  # the last if a part is retired meanwhile
    "streamed rows": {"Busy", "LeaseLost", "InputsChanged"},
    "finalize": {"LeaseLost"},
    "reuse": {"NotFound"},
    "delete": {"InUse"},
}


@dataclass
class Evidence:
    history: list  # of dicts, as workload.py and worker.py write them
    log: list  # every change, as a Snapshot
    stored: list  # every snapshot, as listed at the end
    stranger: Path  # a file under the root that snapreg did not write
    mishaps: list  # processes that died or hung

    def __post_init__(self):
        self.changes = [Seen.of(snapshot) for snapshot in self.log]
        self.states = defaultdict(set)  # all that each snapshot has been in
        for change in self.changes:
            self.states[change.id].add(change.state)

    def entries(self, *ops):
        return [entry for entry in self.history if entry["op"] in ops]


def violations(evidence):
    """A list of (kind, detail)."""
    checks = (_log, _writes, _fences, _reads, _watches, _pins, _files, _errors)
    return [violation for check in checks for violation in check(evidence)]


def after_restores(evidence, answers):
    """Judges what a new job got from each backup."""
    retired = {seen.id for entry in evidence.entries("invalidate") for seen in entry["saw"]}
    for snapshot_id, flaw in answers:
        if snapshot_id in retired:
            yield "retired snapshot revived", snapshot_id
        if flaw:
            yield "short or wrong read", f"after a restore: {flaw}"


def _log(evidence):
    """Replays it: each step is legal, and a key never has two winners or two claims."""
    latest, winners, claims = {}, defaultdict(set), defaultdict(set)
    recoverable = set()
    for number, (snapshot, change) in enumerate(
        zip(evidence.log, evidence.changes, strict=True), 1
    ):
        if change.revision != number:
            yield "gap in the log", f"change {number} is {change}"
        before = latest.get(change.id)
        may_return = change.id in recoverable and change.state in {*_FINISHED, before.state}
        if change.state not in _NEXT_STATES[before and before.state] and not may_return:
            yield "illegal change", f"{before} became {change}"
        if before and before.state in _FINISHED and before.contents != change.contents:
            yield "illegal change", f"the contents of {before} changed"
        latest[change.id] = change
        (recoverable.add if snapshot.recoverable else recoverable.discard)(change.id)
        key = (snapshot.volume, change.key)
        for kind, holders, holds in (
            ("two winners", winners[key], change.state == "FINALIZED"),
            ("two claims", claims[key], change.state == "WRITING" and snapshot.HasField("writer")),
        ):
            (holders.add if holds else holders.discard)(change.id)
            if holds and len(holders) > 1:
                yield kind, f"{change.key} has {sorted(holders)} at revision {number}"
    for seen in set(map(Seen.of, evidence.stored)) ^ set(latest.values()):
        yield "log and table differ", str(seen)


def _writes(evidence):
    """All that a client was told is in the log, and each registration is there at most once."""
    logged = set(evidence.changes)
    for entry in evidence.history:
        for seen in entry["saw"]:
            if seen not in logged:
                yield "write lost", f"{entry['op']} gave {entry['job']} {seen}"
    names = Counter(s.name for s in evidence.stored if s.name.startswith("registering"))
    for name, count in names.items():
        if count > 1:
            yield "write applied twice", f"{name} is stored {count} times"
    for entry in evidence.entries("register"):
        if len({name in names for name in entry["names"]}) > 1:
            yield "batch applied in part", str(entry["names"])


def _fences(evidence):
    for snapshot_id, states in evidence.states.items():
        if "ABANDONED" in states and states & _FINISHED:
            yield "fenced finalize accepted", f"{snapshot_id} was abandoned, then finished"
    for entry in evidence.entries("finalize"):
        states = evidence.states[entry["id"]]
        if "error" not in entry and "ABANDONED" in states:
            yield "fenced finalize accepted", f"{entry['job']} was told {entry['saw']}"
        elif "error" not in entry and not states & _FINISHED:
            yield "write lost", f"{entry['job']} finalized {entry['id']}"
        elif entry.get("error") == "LeaseLost" and "ABANDONED" not in states:
            yield "finalize wrongly fenced", f"{entry['id']}: {entry['message']}"


def _reads(evidence):
    """An answer for a key was that key's answer at some moment during the call."""
    answers = defaultdict(lambda: [(0, None)])  # by key: from which revision, which id
    for change in evidence.changes:
        timeline = answers[change.key]
        if change.state == "FINALIZED":
            timeline.append((change.revision, change.id))
        elif change.id == timeline[-1][1]:
            timeline.append((change.revision, None))

    # A call sees all that anyone saw before it began, and nothing registered after it ended.
    told = sorted((e["end"], s.revision) for e in evidence.history for s in e["saw"])
    floors = [0, *accumulate((revision for _, revision in told), max)]
    made = sorted((e["start"], s.revision) for e in evidence.entries("register") for s in e["saw"])
    ceilings = [*accumulate((r for _, r in reversed(made)), min, initial=math.inf)][::-1]

    for entry in evidence.entries("lookup", "reuse", "claim", "materialize"):
        granted = entry["op"] == "claim" and "pinned" not in entry
        if granted or entry.get("error") not in (None, "NotFound"):
            continue
        got = entry.get("pinned") or next((seen.id for seen in entry["saw"]), None)
        floor = floors[bisect_left(told, (entry["start"],))]
        ceiling = ceilings[bisect_left(made, (entry["end"],))]
        timeline = answers[entry["key"]]
        first = bisect_right(timeline, floor, key=lambda step: step[0]) - 1
        last = bisect_left(timeline, ceiling, key=lambda step: step[0])
        if got not in [snapshot_id for _, snapshot_id in timeline[first:last]]:
            yield "stale read", f"{entry['op']} of {entry['key']} gave {got} at revision {floor}"


def _watches(evidence):
    """Each watcher got exactly the log from where it began: no gap, repeat or disorder."""
    expected = {}
    for entry in evidence.entries("watch", "event"):
        job = entry["job"]
        if "after" in entry and job not in expected:
            rest = evidence.changes[entry["after"] :]
            expected[job] = iter([c for c in rest if entry["state"] in (None, c.state)])
        elif (
            entry["saw"] and expected[job] and (due := next(expected[job], None)) != entry["saw"][0]
        ):
            yield "watch out of step", f"{job} got {entry['saw'][0]}, not {due}"
            expected[job] = None


def _pins(evidence):
    """A job's pins hold until it closes, and so to the end if it was killed."""
    closed = {entry["job"]: entry["start"] for entry in evidence.entries("closing")}
    # A job that finds the files of a collected snapshot whole brings it back, and pins it then.
    finished = {s.id: s.revision for s in evidence.changes if s.state in _FINISHED}

    def is_gone(seen):
        return seen.state == "DELETED" and seen.revision > finished.get(seen.id, 0)

    deleted = {s.id: math.inf for s in evidence.changes if is_gone(s)}  # by when
    for entry in evidence.history:
        for seen in entry["saw"]:
            if seen.id in deleted and is_gone(seen):
                deleted[seen.id] = min(deleted[seen.id], entry["end"])
    for job, pinned in {(e["job"], e["pinned"]) for e in evidence.history if "pinned" in e}:
        if pinned in deleted and deleted[pinned] <= closed.get(job, math.inf):
            yield "pinned snapshot collected", f"{pinned}, while {job} had it"


def _files(evidence):
    for entry in evidence.history:
        if entry.get("flaw"):
            yield "short or wrong read", f"{entry['job']}: {entry['flaw']}"
    for snapshot in evidence.stored:
        kept = snapshot.finalized_at and "DELETED" not in evidence.states[snapshot.id]
        if kept and snapshot.path and (flaw := _flaw(snapshot)):
            yield "files lost", flaw
    for snapshot, change in zip(evidence.log, evidence.changes, strict=True):
        harmless = any(words in snapshot.reason for words in _HARMLESS_REASONS)
        if change.state == "INVALID" and not harmless:  # a rebuild would hide it
            yield "files lost", f"a job found {change.id} damaged: {snapshot.reason}"
    if not evidence.stranger.exists():
        yield "unknown directory collected", str(evidence.stranger)


def _flaw(snapshot):
    if snapshot.record.graph_hash in data.KEYS:
        return data.flaw(snapshot.record.graph_hash, snapshot.uri)
    sizes = [file.stat().st_size for file in Path(snapshot.uri).glob("*")]
    whole = sizes and (len(sizes), sum(sizes)) == (snapshot.file_count, snapshot.total_bytes)
    return None if whole else f"{snapshot.uri} holds files of {sizes} bytes"


def _errors(evidence):
    for mishap in evidence.mishaps:
        yield "process failed", mishap
    for entry in evidence.history:
        expected = {None, "Unavailable", *_EXPECTED_ERRORS.get(entry["op"], ())}
        if entry.get("error") not in expected and not _is_disk_trouble(entry.get("message")):
            yield "unexpected error", f"{entry['op']}: {entry['error']}: {entry['message']}"
        if entry.get("failure") and not _is_disk_trouble(entry["failure"]):
            yield "unexpected error", f"{entry['op']}: {entry['failure']}"


def _is_disk_trouble(message):
    return any(os.strerror(code) in message for code in (errno.EFBIG, errno.ENOSPC, errno.EIO))
