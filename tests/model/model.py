"""What the registry should answer, by the comments in `protos/`, in plain Python.

A method named after an RPC takes its request and gives its response, less the times. Time here is
`now`, in seconds, and `used_at` counts uses. `seen` counts the turns that a history has taken.
"""

from collections import Counter, defaultdict
from copy import deepcopy
from dataclasses import dataclass, field

from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1 import resources_pb2 as pb

DAY = 86_400
WRITING, FINALIZED, DUPLICATE, ABANDONED, INVALID, DELETED = pb.SnapshotState.values()[1:]
LIVE, LAPSED, ENDED = pb.ExecutionState.values()[1:]


class Refused(Exception):
    """Its argument is the error's reason."""


@dataclass
class Process:
    id: str
    run_id: str
    lease: float
    renewed: float
    ended: float | None = None
    given_up: dict = field(default_factory=dict)  # claim id to when


@dataclass
class Entry:
    snapshot: pb.Snapshot
    claim_id: str = ""
    files: list = field(default_factory=list)
    pins: set = field(default_factory=set)
    readers: set = field(default_factory=set)

    @property
    def state(self):
        return self.snapshot.state

    @property
    def key(self):
        return self.snapshot.record.graph_hash, self.snapshot.volume

    @property
    def owner(self):
        return self.snapshot.writer.execution_id

    @property
    def finished(self):
        return self.snapshot.record.finalized


class Model:
    def __init__(self, revision, seen):
        self.seen = seen
        self.now = self.resumed = 0
        self.revision = self.forgotten = revision
        self.entries = {}  # by id, oldest first
        self.processes = {}
        self.events = []  # (when, snapshot)
        self.answers = {}  # request id to (when, request, response)
        self.claims = Counter()  # by (volume, outcome)
        self.random_ids = []  # what the server chose, for the model to choose too

    def answer(self, method, request):
        request_id = getattr(request, "request_id", "")
        if request_id in self.answers:
            _, first, response = self.answers[request_id]
            if first != request:
                self.refuse("INVALID_ARGUMENT", "request id used twice")
            self.seen["first answer repeated"] += 1
            return response
        response = getattr(self, method)(request)
        if request_id:
            self.answers[request_id] = (self.now, request, response)
        return response

    def refuse(self, reason, turn):
        self.seen[turn] += 1
        raise Refused(reason)

    # Time

    def advance(self, seconds, *, outage=False):
        self.now += seconds
        if outage:
            lapsed = [claim for claim in self.in_force() if self.lapsed(claim.owner)]
            self.seen["claim saved by an outage"] += len(lapsed)
            self.resumed = self.now
        for process in list(self.processes.values()):
            silent_for = self.now - process.renewed - process.lease
            if self.lapsed(process.id) and silent_for > DAY:
                self.seen["ended by silence"] += 1
                self.end(process)
            elif process.ended is not None and self.now - process.ended > 30 * DAY:
                del self.processes[process.id]
            process.given_up = {c: at for c, at in process.given_up.items() if self.now - at < DAY}
        self.answers = {key: a for key, a in self.answers.items() if self.now - a[0] < DAY}
        for when, snapshot in self.events:
            if self.now - when > 7 * DAY:
                self.forgotten = snapshot.revision

    def describe(self, execution_id):
        process = self.processes[execution_id]
        live = self.now < max(process.renewed, self.resumed) + process.lease
        state = ENDED if process.ended is not None else LIVE if live else LAPSED
        return pb.Execution(
            id=process.id, run_id=process.run_id, lease_seconds=process.lease, state=state
        )

    def lapsed(self, execution_id):
        return self.describe(execution_id).state == LAPSED

    # Executions

    def open(self, execution_id):
        process = self.processes.get(execution_id)
        if process is None or process.ended is not None:
            self.refuse("EXECUTION_ENDED", "call from an ended execution")
        return process

    def end(self, process):
        for claim in self.in_force():
            if claim.owner == process.id:
                self.seen["claim ended with its execution"] += 1
                self.change(claim, ABANDONED)
        for entry in self.entries.values():
            entry.pins.discard(process.id)
        process.ended = self.now

    def StartExecution(self, request):
        name = request.execution_id
        new = Process(name, request.run_id, request.lease_seconds, self.now)
        if self.processes.setdefault(name, new).run_id != request.run_id:
            raise Refused("ALREADY_EXISTS")
        self.open(name).renewed = self.now
        return rpc.StartExecutionResponse(execution=self.describe(name))

    def Heartbeat(self, request):
        process = self.open(request.execution_id)
        self.seen["revived"] += self.lapsed(process.id)
        process.renewed = self.now

        def own(claim_id):
            return [c for c in self.in_force() if (c.owner, c.claim_id) == (process.id, claim_id)]

        for given_up in request.given_up:
            process.given_up.setdefault(given_up.claim_id, self.now)
            for claim in own(given_up.claim_id):
                self.seen["claim given up"] += 1
                self.change(claim, ABANDONED, given_up.reason)
        for held in {held.claim_id: held for held in request.held}.values():
            for claim in own(held.claim_id):
                if claim.snapshot.writer.progress != held.progress:
                    claim.snapshot.writer.progress.CopyFrom(held.progress)
        unknown = []
        for snapshot_id in request.pin_snapshot_ids:
            if (entry := self.entries.get(snapshot_id)) and entry.state != DELETED:
                entry.pins.add(process.id)
            else:
                unknown.append(snapshot_id)
        lost = [held.claim_id for held in request.held if not own(held.claim_id)]
        self.seen["told of a lost claim"] += len(lost)
        return rpc.HeartbeatResponse(lost_claim_ids=lost, unknown_snapshot_ids=unknown)

    def EndExecution(self, request):
        process = self.processes.get(request.execution_id)
        if process and process.ended is None:
            self.end(process)
        return rpc.EndExecutionResponse()

    # Snapshots

    def require(self, snapshot_id):
        if snapshot_id not in self.entries:
            raise Refused("NOT_FOUND")
        return self.entries[snapshot_id]

    def in_force(self):
        return [e for e in self.entries.values() if e.claim_id and e.state == WRITING]

    def winner(self, key):
        winners = [e for e in self.entries.values() if e.key == key and e.state == FINALIZED]
        assert len(winners) <= 1
        return winners[0] if winners else None

    def change(self, entry, state, reason=""):
        self.revision += 1
        snapshot = entry.snapshot
        snapshot.state, snapshot.reason, snapshot.revision = state, reason, self.revision
        snapshot.file_count = len(entry.files)
        snapshot.total_bytes = sum(file.size for file in entry.files)
        self.entries[snapshot.id] = entry
        self.events.append((self.now, deepcopy(snapshot)))

    def finish(self, entry):
        winner = self.winner(entry.key)
        entry.snapshot.record.finalized = True
        entry.snapshot.used_at = 1
        self.change(entry, DUPLICATE if winner else FINALIZED)
        return winner

    def read(self, entry, process):
        entry.pins.add(process.id)
        entry.readers.add(process.run_id)
        entry.snapshot.reuse_count += 1
        entry.snapshot.used_at += 1

    def shown(self, entry, include_files):
        snapshot = deepcopy(entry.snapshot)
        snapshot.files.extend(entry.files if include_files else [])
        return snapshot

    def RegisterSnapshots(self, request):
        entries = [Entry(deepcopy(s), files=list(s.files)) for s in request.snapshots]
        keys = {snapshot_id: entry.key for snapshot_id, entry in self.entries.items()}
        for entry in entries:
            if entry.snapshot.id and keys.setdefault(entry.snapshot.id, entry.key) != entry.key:
                self.refuse("ALREADY_EXISTS", "batch refused whole")
        for index, entry in enumerate(entries):
            snapshot = entry.snapshot
            snapshot.id = snapshot.id or self.random_ids[index]
            if snapshot.id not in self.entries:
                snapshot.ClearField("files")
                snapshot.run_id = snapshot.run_id or snapshot.record.run_id
                if entry.finished:
                    self.seen["registered as a duplicate"] += bool(self.finish(entry))
                else:
                    self.change(entry, WRITING)
        stored = [self.entries[entry.snapshot.id].snapshot for entry in entries]
        return rpc.RegisterSnapshotsResponse(snapshots=stored)

    def ClaimSnapshot(self, request):
        process = self.open(request.execution_id)
        key = (request.graph_hash, request.volume)
        held = next((claim for claim in self.in_force() if claim.key == key), None)

        def answer(outcome, snapshot, turn, **more):
            self.seen[turn] += 1
            return rpc.ClaimSnapshotResponse(
                outcome=f"CLAIM_OUTCOME_{outcome}", snapshot=snapshot, **more
            )

        if held and (held.owner, held.claim_id) == (process.id, request.claim_id):
            return answer("GRANTED", held.snapshot, "grant repeated")
        if winner := self.winner(key):
            self.read(winner, process)
            self.claims[request.volume, "reused"] += 1
            return answer("REUSE", self.shown(winner, request.include_files), "reused")
        if request.reuse_only:
            return answer("MISSING", None, "missing")
        if held and not self.lapsed(held.owner):
            return answer("BUSY", held.snapshot, "busy")
        if request.claim_id in process.given_up:
            self.refuse("WRONG_STATE", "given-up claim arrived late")
        if self.lapsed(process.id):  # nobody is granted a claim that has lapsed already
            process.renewed = self.now
            if held and held.owner == process.id:
                return answer("BUSY", held.snapshot, "busy")
        if held:
            self.change(held, ABANDONED)
        snapshot = pb.Snapshot(
            id=self.random_ids[0],
            record={"graph_hash": request.graph_hash, "run_id": process.run_id},
            volume=request.volume,
            run_id=process.run_id,
            name=request.name,
            labels=request.labels,
            writer={"execution_id": process.id},
        )
        is_first = all(e.state == FINALIZED for e in self.entries.values() if e.key[0] == key[0])
        self.change(Entry(snapshot, request.claim_id), WRITING)
        self.claims[request.volume, "granted"] += 1
        return answer("GRANTED", snapshot, "taken over" if held else "granted", is_first=is_first)

    def FinalizeSnapshot(self, request):
        entry = self.require(request.snapshot_id)
        if entry.claim_id and entry.state != WRITING and not entry.finished:
            self.refuse("LEASE_LOST", "fenced")
        if entry.state not in (WRITING, FINALIZED, DUPLICATE):
            raise Refused("WRONG_STATE")
        after = deepcopy(entry.snapshot)
        after.uri = request.uri or after.uri
        after.record.run_id = request.record.run_id or after.record.run_id
        if request.HasField("num_elements"):
            after.record.num_elements = request.num_elements
        files = list(request.files) or entry.files
        if entry.state == WRITING:
            entry.snapshot, entry.files = after, files
            winner = self.finish(entry)
            if entry.claim_id:
                self.seen["finalized after a lapse"] += self.lapsed(entry.owner)
                if winner:
                    self.seen["claim ended as a duplicate"] += 1
                    self.read(winner, self.processes[entry.owner])
        elif (after, files) != (entry.snapshot, entry.files):
            self.refuse("WRONG_STATE", "finalized again with other values")
        else:
            self.seen["finalized again"] += 1
        winner = self.winner(entry.key)
        if winner and entry.owner in self.processes and self.describe(entry.owner).state != ENDED:
            winner.pins.add(entry.owner)
        shown = winner.snapshot if winner and winner is not entry else None
        return rpc.FinalizeSnapshotResponse(snapshot=entry.snapshot, winner=shown)

    def AbortSnapshot(self, request):
        entry = self.require(request.snapshot_id)
        if entry.finished:
            raise Refused("WRONG_STATE")
        if entry.state == WRITING:
            self.seen["aborted"] += 1
            self.change(entry, ABANDONED, request.reason)
        return rpc.AbortSnapshotResponse(snapshot=entry.snapshot)

    def InvalidateSnapshot(self, request):
        entry = self.require(request.snapshot_id)
        if entry.state not in (INVALID, DELETED):
            if not entry.finished:
                raise Refused("WRONG_STATE")
            self.seen["invalidated"] += 1
            self.change(entry, INVALID, request.reason)
        return rpc.InvalidateSnapshotResponse(snapshot=entry.snapshot)

    def DeleteSnapshot(self, request):
        entry = self.require(request.snapshot_id)
        if entry.state == WRITING:
            raise Refused("IN_USE")
        if entry.state != DELETED:
            if entry.pins:
                self.refuse("IN_USE", "spared for a pin")
            chosen_at = request.if_unused_since
            if request.HasField("if_unused_since") and entry.snapshot.used_at > chosen_at:
                self.refuse("IN_USE", "spared for a use")
            self.seen["deleted"] += 1
            self.change(entry, DELETED, request.reason)
        return rpc.DeleteSnapshotResponse(snapshot=entry.snapshot)

    # Reads

    def newest(self, graph_hash, volume):
        winners = (self.winner(e.key) for e in self.entries.values() if e.key[0] == graph_hash)
        found = [w.snapshot for w in winners if w and volume in ("", w.snapshot.volume)]
        return max(found, key=lambda snapshot: snapshot.revision, default=None)

    def LookupByGraphHash(self, request):
        found = self.newest(request.graph_hash, request.volume)
        return rpc.LookupByGraphHashResponse(snapshot=found)

    def BatchLookupByGraphHash(self, request):
        found = [self.newest(name, request.volume) for name in sorted(set(request.graph_hashes))]
        return rpc.BatchLookupByGraphHashResponse(snapshots=filter(None, found))

    def GetSnapshot(self, request):
        entry = self.require(request.snapshot_id)
        return rpc.GetSnapshotResponse(
            snapshot=self.shown(entry, request.include_files),
            execution=self.describe(entry.owner) if entry.owner in self.processes else None,
            readers=[{"run_id": run_id} for run_id in sorted(entry.readers)],
            pinned_by=[self.describe(execution_id) for execution_id in sorted(entry.pins)],
        )

    def listed(self, filters):
        return [
            entry.snapshot
            for entry in reversed(self.entries.values())
            if matches(entry.snapshot, filters)
            and (not filters.read_by or filters.read_by in entry.readers)
            and (not filters.pinned or entry.pins)
        ]

    def watched(self, request):
        if not self.forgotten <= request.cursor.revision <= self.revision:
            self.refuse("HISTORY_GONE", "history gone")
        later = (s for _, s in self.events if s.revision > request.cursor.revision)
        return [snapshot for snapshot in later if matches(snapshot, request)]

    def totals(self):
        """By (volume, name of the total)."""
        totals = defaultdict(int, self.claims)
        for entry in self.entries.values():
            volume = entry.snapshot.volume
            totals[volume, "finalized"] += entry.state == FINALIZED
            if entry.finished and entry.state != DELETED:
                totals[volume, "bytes"] += entry.snapshot.total_bytes
        return +Counter(totals)


def matches(snapshot, filters):
    return (
        filters.run_id in ("", snapshot.run_id, snapshot.record.run_id)
        and filters.graph_hash in ("", snapshot.record.graph_hash)
        and filters.volume in ("", snapshot.volume)
        and filters.state in (0, snapshot.state)
        and filters.name in ("", snapshot.name)
        and dict(filters.labels).items() <= dict(snapshot.labels).items()
    )
