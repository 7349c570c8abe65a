"""Random histories, on which a real server must agree with the model at every step.

SNAPREG_TEST_HISTORIES sets how many histories each database gets.
"""

import itertools
import os
import sys
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from snapreg_server.registry import records, retirement, retries, states
from snapreg_server.store import history, snapshots
from snapreg_server.store.session import SECOND, Clock
from snapreg_server.testing import Server
from tests.model.model import ABANDONED, DAY, DUPLICATE, FINALIZED, WRITING
from tests.model.pair import BECAUSE, Pair
from tests.support.processes import eventually

HISTORIES = int(os.environ.get("SNAPREG_TEST_HISTORIES", "10"))

# Time moves in whole ticks, and no lease or retention runs out within 100 s after one. So the real
# time that a history takes decides nothing.
TICK = 1100
LEASES = [250, 250, TICK + 250]
PAUSES = [TICK] * 6 + [2 * TICK, 2 * TICK, 80 * TICK, 550 * TICK]  # over a day; over a week

# A run that misses one of these proves too little.
TURNS = {
    "aborted",
    "batch refused whole",
    "busy",
    "call from an ended execution",
    "claim ended as a duplicate",
    "claim ended with its execution",
    "claim given up",
    "claim saved by an outage",
    "deleted",
    "ended by silence",
    "fenced",
    "finalized after a lapse",
    "finalized again",
    "finalized again with other values",
    "first answer repeated",
    "given-up claim arrived late",
    "grant repeated",
    "granted",
    "history gone",
    "invalidated",
    "missing",
    "registered as a duplicate",
    "request id used twice",
    "restarted",
    "reused",
    "revived",
    "spared for a pin",
    "spared for a use",
    "taken over",
    "told of a lost claim",
    "waiter woken",
}

_numbers = itertools.count()


class History(RuleBasedStateMachine):
    """Rules aim at what the model holds, since blind choices seldom get far."""

    def __init__(self, server, seen):
        super().__init__()
        self.pair = Pair(server, seen)
        self.model = self.pair.model
        self.prefix = f"{next(_numbers):08x}"  # histories share the server
        self.sent = []  # mutations, to send again
        self.restarted = False

    @initialize(random=st.randoms(use_true_random=True))
    def begin(self, random):
        self.random = random

    @invariant()
    def the_watch_has_every_change(self):
        self.pair.check_watch()

    def teardown(self):
        with closing(self.pair):
            if isinstance(sys.exc_info()[1], Exception):
                return  # the first disagreement is the one to report
            for snapshot_id in self.model.entries:
                self.ask("GetSnapshot", snapshot_id=snapshot_id, include_files=True)
            self.pair.check_list()
            self.pair.check_list(pinned=True)
            self.pair.check_totals()

    # Choices

    def pick(self, *options):
        return self.random.choice(options)

    def some(self, options, most=2):
        return self.random.sample(options, min(len(options), self.random.randint(0, most)))

    def perhaps(self, **fields):
        return {name: value for name, value in fields.items() if self.random.random() < 0.3}

    def usually(self, likely, others):
        return self.pick(*(likely if likely and self.random.random() < 0.8 else others))

    def name(self, count):
        """Those with a colon could be confused if the server joined names."""
        return self.prefix + self.pick(*["a", "a:b", "c", "d", "e"][:count])

    def fresh(self):
        return f"{next(_numbers):032x}"

    def key(self):
        return self.name(4), self.pick("", "disk", "disk")

    def execution(self):
        processes = self.model.processes
        while len(running := [p.id for p in processes.values() if p.ended is None]) < 2:
            self.start()
        return self.usually(running, [*processes, "?"])

    def claim_id(self):
        return self.pick("b:c", "c", self.fresh(), self.fresh())

    def snapshot_id(self, likely):
        entries = self.model.entries
        return self.usually([i for i in entries if likely(entries[i])][-4:], [*entries, "?"])

    def files(self):
        return [{"path": path, "size": self.pick(0, 7)} for path in self.some(["x", "y/z"])]

    def description(self):
        return self.perhaps(name=self.name(2), labels={"split": self.name(2)})

    def filters(self):
        graph_hash, volume = self.key()
        options = {"run_id": self.name(3), "graph_hash": graph_hash, "volume": volume}
        options |= {"state": self.random.randint(1, 6), **self.description()}
        return dict(self.some(list(options.items())))

    def ask(self, method, **fields):
        return self.pair.ask(method, fields)

    def mutate(self, method, model_fields=None, **fields):
        if method not in ("StartExecution", "Heartbeat", "EndExecution", "ClaimSnapshot"):
            fields["request_id"] = self.pick("", self.fresh(), self.fresh(), self.prefix)
        self.sent.append((method, fields, model_fields))
        return self.pair.ask(method, fields, model_fields)

    # Executions

    @rule()
    def start(self):
        unused = [n for n in ("a", "a:b") if self.prefix + n not in self.model.processes]
        execution_id = self.prefix + unused[0] if unused else self.fresh()
        fields = {"run_id": self.name(3), "lease_seconds": self.pick(*LEASES)}
        self.mutate("StartExecution", execution_id=execution_id, **fields)

    @rule()
    def heartbeat(self):
        claims = [entry for entry in self.model.entries.values() if entry.claim_id]
        execution_id = self.usually([claim.owner for claim in claims[-3:]], [self.execution()])
        own = [claim.claim_id for claim in claims if claim.owner == execution_id][-3:]
        self.mutate(
            "Heartbeat",
            execution_id=execution_id,
            held=[{"claim_id": c, "progress": {"elements": self.pick(0, 1, 2)}} for c in own],
            given_up=[{"claim_id": c, "reason": BECAUSE} for c in self.some([*own, "b:c", "c"], 1)],
            pin_snapshot_ids=self.some([*self.model.entries, "?"], 1),
        )

    @rule()
    def end(self):
        owners = [claim.owner for claim in self.model.in_force()]
        self.mutate("EndExecution", execution_id=self.usually(owners, [self.execution()]))

    # Writing

    @rule()
    def claim(self, key=None):
        graph_hash, volume = key or self.key()
        fields = {"execution_id": self.execution(), "claim_id": self.claim_id()}
        fields |= self.description() | self.perhaps(include_files=True)
        fields["reuse_only"] = self.random.random() < 0.15
        self.mutate("ClaimSnapshot", graph_hash=graph_hash, volume=volume, **fields)

    @rule()
    def claim_a_new_key(self):
        self.claim((self.fresh(), self.key()[1]))

    def some_claim(self):
        while not self.model.in_force():
            self.claim_a_new_key()
        return self.pick(*self.model.in_force())

    @rule()
    def contend(self):
        held = self.some_claim()
        if self.pick(True, False):
            self.pair.advance(TICK)
        self.claim(held.key)
        if self.pick(True, False):
            self.finalize(held.snapshot.id)

    @rule()
    def finish_late(self):
        held = self.some_claim()
        if self.pick(True, False):
            self.pair.advance(2 * TICK)
        if self.pick(True, False):
            self.register(held.key)
        self.finalize(held.snapshot.id)

    @rule()
    def claim_again(self):
        """A slow copy of a claim arrives, perhaps after its client has given it up."""
        held = self.some_claim()
        if self.pick(True, False):
            self.mutate(
                "Heartbeat", execution_id=held.owner, given_up=[{"claim_id": held.claim_id}]
            )
        fields = dict(zip(("graph_hash", "volume"), held.key, strict=True))
        self.mutate("ClaimSnapshot", execution_id=held.owner, claim_id=held.claim_id, **fields)

    @rule()
    def wait(self):
        """Whatever frees or finalizes a key must wake the claim that waits for it."""
        held = self.some_claim()
        graph_hash, volume = held.key
        if self.model.winner(held.key):
            return
        waiter = self.fresh()
        self.ask("Heartbeat", execution_id=held.owner)
        self.ask("StartExecution", execution_id=waiter, run_id=self.name(3), lease_seconds=DAY)
        fields = {"execution_id": waiter, "claim_id": "c", "wait_seconds": 60}
        woken = self.pair.begin(
            "ClaimSnapshot", {"graph_hash": graph_hash, "volume": volume, **fields}
        )
        eventually(self.pair.server.running.registry.signals.waiters)
        self.ask("Heartbeat", execution_id=waiter)  # answered once the claim has settled to wait
        finished = {"record": {"graph_hash": graph_hash, "run_id": "r", "finalized": True}}
        given_up = [{"claim_id": held.claim_id}]
        self.pick(
            lambda: self.ask("FinalizeSnapshot", snapshot_id=held.snapshot.id),
            lambda: self.ask("RegisterSnapshots", snapshots=[{"volume": volume, **finished}]),
            lambda: self.ask("AbortSnapshot", snapshot_id=held.snapshot.id),
            lambda: self.ask("Heartbeat", execution_id=held.owner, given_up=given_up),
            lambda: self.ask("EndExecution", execution_id=held.owner),
            lambda: self.pair.advance(2 * TICK),
        )()
        woken()
        self.model.seen["waiter woken"] += 1
        self.ask("EndExecution", execution_id=waiter)

    @rule()
    def finalize(self, snapshot_id=None):
        snapshot_id = snapshot_id or self.snapshot_id(lambda entry: entry.state == WRITING)
        for _ in range(self.pick(1, 2)):
            values = self.perhaps(num_elements=self.pick(0, 5), record={"run_id": self.name(3)})
            values |= self.perhaps(uri=self.name(2), files=self.files())
            self.mutate("FinalizeSnapshot", snapshot_id=snapshot_id, **values)

    @rule()
    def register(self, key=None):
        batch = []
        for _ in range(self.pick(1, 2, 3)):
            graph_hash, volume = key or self.key()
            record = {"graph_hash": graph_hash, "run_id": self.name(3)}
            record["finalized"] = self.pick(True, True, False)
            chosen_id = self.pick(self.prefix + "f" * 24, *list(self.model.entries)[-2:])
            fields = self.perhaps(id=chosen_id, run_id=self.name(3), files=self.files())
            batch.append({"record": record, "volume": volume, **fields, **self.description()})
        self.mutate("RegisterSnapshots", snapshots=batch)

    @precondition(lambda self: self.sent)
    @rule()
    def retry(self):
        """A copy of a request may arrive at once, or long after."""
        for sent in self.sent[-1], self.pick(*self.sent[-8:]), self.pick(*self.sent):
            self.pair.ask(*sent)

    # Retiring

    @rule()
    def abort(self):
        snapshot_id = self.snapshot_id(lambda entry: entry.state == WRITING)
        self.mutate("AbortSnapshot", snapshot_id=snapshot_id, reason=BECAUSE)

    @rule()
    def invalidate(self):
        snapshot_id = self.snapshot_id(lambda entry: entry.state in (FINALIZED, DUPLICATE))
        self.mutate("InvalidateSnapshot", snapshot_id=snapshot_id, reason=BECAUSE)

    @rule()
    def delete(self):
        snapshot_id = self.snapshot_id(lambda entry: entry.state != WRITING)
        self.mutate("DeleteSnapshot", snapshot_id=snapshot_id, reason=BECAUSE)

    @precondition(lambda self: any(e.state == FINALIZED for e in self.model.entries.values()))
    @rule()
    def collect(self):
        """A job may reuse a snapshot, and even end, after a collector has chosen it."""
        entry = self.pick(*(e for e in self.model.entries.values() if e.state == FINALIZED))
        snapshot_id = entry.snapshot.id
        used_at = self.ask("GetSnapshot", snapshot_id=snapshot_id).snapshot.used_at
        model_fields = {"if_unused_since": entry.snapshot.used_at}
        if self.pick(True, True, False):
            self.claim(entry.key)
        if self.pick(True, True, False):
            for execution_id in sorted(entry.pins):
                self.mutate("EndExecution", execution_id=execution_id)
        self.mutate(
            "DeleteSnapshot", model_fields, snapshot_id=snapshot_id, if_unused_since=used_at
        )

    # Time

    @rule()
    def pause(self):
        self.pair.advance(self.pick(*PAUSES))

    @rule()
    def outage(self):
        if self.restarted or self.pick(True, True, False):  # a restart is slow
            self.pair.stall(self.pick(*PAUSES))
        else:
            self.restarted = True
            self.model.seen["restarted"] += 1
            self.pair.restart(self.pick(*PAUSES))

    # Reading

    @rule()
    def read(self):
        keys = [entry.key for entry in self.model.entries.values()] + [self.key()]
        graph_hash, volume = self.pick(*keys)
        self.ask("LookupByGraphHash", graph_hash=graph_hash, volume=self.pick("", volume))
        self.ask("BatchLookupByGraphHash", graph_hashes=[key[0] for key in keys], volume=volume)
        fields = self.perhaps(read_by=self.name(3), pinned=True, page_size=2)
        self.pair.check_list(**self.filters(), **fields)
        first = self.model.revision - len(self.model.events)
        cursor = {"revision": self.random.randint(first, self.model.revision + 1)}
        self.pair.check_replay(cursor=cursor, **self.filters())


def run_histories(server):
    """Yields the turns taken so far after each batch, since one batch may miss a rare turn."""
    seen = Counter()
    for number in range(6):
        run_batch(seed(number)(lambda: History(server, seen)))
        yield +seen


def run_batch(new_history):
    run_state_machine_as_test(
        new_history,
        settings=settings(
            max_examples=HISTORIES,
            stateful_step_count=80,
            phases=[Phase.generate],  # each attempt to shrink would cost a whole history
            suppress_health_check=list(HealthCheck),
            report_multiple_bugs=False,
        ),
    )


@pytest.mark.timeout(180 + HISTORIES * 5)
def test_the_server_agrees_with_the_model(server):
    for seen in run_histories(server):
        if not (missed := TURNS - set(seen)):
            break
    print(seen)
    assert not missed


def no_fence(monkeypatch):
    finalize = records.finalize

    def revive_then_finalize(tx, request, lists):
        snapshot = states.require(tx, request.snapshot_id)
        if snapshot.state == ABANDONED and snapshot.HasField("writer"):
            snapshot.state = WRITING
            snapshots.save(tx, snapshot)
        return finalize(tx, request, lists)

    monkeypatch.setattr(records, "finalize", revive_then_finalize)


def no_request_ids(monkeypatch):
    monkeypatch.setattr(retries, "once", lambda rule, request, tx, **_: rule(tx, request))


def no_pin_check(monkeypatch):
    monkeypatch.setattr(retirement, "uses", SimpleNamespace(pinned_by=lambda db, snapshot: []))


def a_gap_in_the_watch(monkeypatch):
    events_after = history.events_after

    def all_but_one(db, revision):
        rows = events_after(db, revision)
        return rows[:1] + rows[2:] if len(rows) > 2 else rows

    monkeypatch.setattr(history, "events_after", all_but_one)


@pytest.mark.parametrize("fault", [no_fence, no_request_ids, no_pin_check, a_gap_in_the_watch])
def test_a_broken_server_disagrees(fault, monkeypatch):
    fault(monkeypatch)
    with Server(clock=Clock(outage=60 * SECOND)) as server, pytest.raises(AssertionError):
        list(run_histories(server))
