"""What a job does, written once for the blocking and the asyncio client."""

import asyncio
import inspect
import os
import secrets
import signal
import threading
import time
from collections import Counter, deque
from functools import partial
from pathlib import Path

import snapreg
from snapreg._datasets import layout
from snapreg.files import collection
from tests.faults import data
from tests.faults.history import Seen, operation

CLAIM_KEYS = [f"key{n}" for n in range(4)]
RETIRED = "retired by a job"
_FORKING = threading.Lock()  # filelock, which the server's code imports, refuses two forks at once


async def answer(result):
    return await result if inspect.isawaitable(result) else result


def _record(key, finalized):
    return snapreg.SnapshotMetadataRecord(graph_hash=key, finalized=finalized)


class Job:
    """One client, from its first call to its `close`."""

    def __init__(self, registry, root, chance, while_writing):
        self._registry = registry
        self._root = root
        self._chance = chance
        self._while_writing = while_writing
        self._copies = deque(maxlen=8)  # (key, directory), all pinned
        self._known = deque(maxlen=8)  # ids of finished snapshots

    async def step(self):
        weights = {
            self.lookup: 30,
            self.materialize: 14,
            self.read: 10,
            self.claim: 14,
            self.reuse: 3,
            self.register: 8,
            self.register_then_finalize: 2,
            self.invalidate: 10,
            self.delete: 5,
            self.collect: 0.15,
            self.rows: 2,
            self.fork: 0.3,
        }
        await self._chance.choices(list(weights), weights.values())[0]()

    async def close(self):
        # Noted beforehand too: its pins may go at any time from now, even if it is killed.
        with self._operation("closing"):
            pass
        with self._operation("close"):
            await answer(self._registry.close())

    async def lookup(self):
        key = self._chance.choice(CLAIM_KEYS + data.KEYS)
        with self._operation("lookup", key=key) as entry:
            if found := await answer(self._registry.lookup(key)):
                self._saw(entry, found)
            return found

    async def materialize(self):
        key = self._chance.choice(data.KEYS)

        def after_each():
            self._while_writing("build")
            time.sleep(0.002)

        build = partial(data.write, key, after_each=after_each)
        with self._operation("materialize", key=key) as entry:
            directory = await answer(self._registry.materialize(key, self._root, build, timeout=2))
            entry["pinned"] = layout.DIRECTORY.fullmatch(Path(directory).parent.name)["id"]
            entry["flaw"] = data.flaw(key, directory)
            self._known.append(entry["pinned"])
            self._copies.append((key, directory))

    async def rows(self):
        inputs, stream = self._chance.choice(data.CORPORA), self._chance.random() < 0.5

        def run(entry):
            with snapreg.Client(self._registry.address, lease_ttl=1, timeout=5) as registry:
                options = {"stream": stream, "registry": registry, "timeout": 2}
                rows = snapreg.rows(data.rows_of, inputs, self._root, **options)
                entry["flaw"] = data.flaw_of_rows(inputs, rows)
                return rows.snapshot

        whole = None
        with self._operation("streamed rows" if stream else "rows") as entry:
            whole = await asyncio.to_thread(run, entry)
        if whole and self._chance.random() < 0.3:
            await self._retire(self._chance.choice([whole.id, *whole.inputs]))

    async def fork(self):
        """The child uses its parent's client, while the other lane is at work."""
        if not isinstance(self._registry, snapreg.Client):
            return
        key = self._chance.choice(data.KEYS)
        with self._operation("fork") as entry:
            with _FORKING:
                child = os.fork()
            if not child:
                signal.alarm(60)
                with self._operation("materialize in a child") as entry:
                    build = partial(data.write, key)
                    directory = self._registry.materialize(key, self._root, build, timeout=2)
                    entry["flaw"] = data.flaw(key, directory)
                    self._registry.close()
                os._exit(0)
            if status := os.waitpid(child, 0)[1]:
                entry["failure"] = f"the child hung or crashed: {status}"

    async def read(self):
        if self._copies:
            with self._operation("read") as entry:
                entry["flaw"] = data.flaw(*self._chance.choice(self._copies))

    async def claim(self):
        key, claim = self._chance.choice(CLAIM_KEYS), None
        with self._operation("claim", key=key) as entry:
            timeout = self._chance.choice([0, 0.2, 2])
            claim = await answer(self._registry.claim(key, timeout=timeout, name="claiming"))
            self._saw(entry, claim.snapshot, pinned=not claim.granted)
        if claim and claim.granted:
            self._while_writing("claim")
            await asyncio.sleep(self._chance.random() / 50)
            if self._chance.random() < 0.85:
                with self._operation("finalize", id=claim.snapshot.id) as entry:
                    finalized = await answer(claim.finalize(**self._contents()))
                    self._saw(entry, finalized, pinned=True)
            await answer(claim.abort())

    async def reuse(self):
        key = self._chance.choice(CLAIM_KEYS)
        with self._operation("reuse", key=key) as entry:
            self._saw(entry, await answer(self._registry.reuse(key)), pinned=True)

    async def register(self):
        """Each has a name of its own, by which a second application would show."""
        batch = [
            snapreg.Snapshot(record=_record(self._any_key(), True), name=self._new_name())
            for _ in range(self._chance.choice([1, 1, 3]))
        ]
        with self._operation("register", names=[snapshot.name for snapshot in batch]) as entry:
            for snapshot in await answer(self._registry.register_many(batch)):
                self._saw(entry, snapshot)

    async def register_then_finalize(self):
        name, snapshot = self._new_name(), None
        with self._operation("register", names=[name]) as entry:
            record = _record(self._any_key(), False)
            snapshot = await answer(self._registry.register(record, name=name))
            self._saw(entry, snapshot)
        if snapshot:
            with self._operation("finalize", id=snapshot.id) as entry:
                finalized = await answer(self._registry.finalize(snapshot.id, **self._contents()))
                self._saw(entry, finalized)

    async def invalidate(self):
        if found := await self.lookup():
            await self._retire(found.id)

    async def delete(self):
        if self._known:
            with self._operation("delete") as entry:
                target = self._chance.choice(self._known)
                self._saw(entry, await answer(self._registry.delete(target, "deleting")))

    async def collect(self):
        def run(entry):
            with snapreg.Client(self._registry.address, timeout=5) as registry:
                planned = collection.plan(registry, self._root, max_size=0)
                findings = collection.collect(registry, planned)
            entry["outcomes"] = Counter(finding.outcome for finding in findings)
            entry["failure"] = next((f.detail for f in findings if f.outcome == "failed"), None)

        with self._operation("collect") as entry:
            await asyncio.to_thread(run, entry)

    async def _retire(self, snapshot_id):
        with self._operation("invalidate") as entry:
            self._saw(entry, await answer(self._registry.invalidate(snapshot_id, RETIRED)))

    def _operation(self, op, **fields):
        return operation(op, self._registry.run_id, **fields)

    def _saw(self, entry, snapshot, pinned=False):
        entry.setdefault("saw", []).append(Seen.of(snapshot))
        if pinned:
            entry["pinned"] = snapshot.id
        if snapshot.finalized_at:
            self._known.append(snapshot.id)

    def _any_key(self):
        contended = self._chance.random() < 0.15
        return self._chance.choice(CLAIM_KEYS) if contended else secrets.token_hex(8)

    def _new_name(self):
        return f"registering-{secrets.token_hex(8)}"

    def _contents(self):
        return {"num_elements": self._chance.randrange(10**9), "uri": "/finalizing"}
