"""Lists and hot statements do little work however large and lopsided the tables are.

The real rules run on a real connection, and the database reports what each statement cost.
"""

import itertools
import json
import re
from contextlib import closing
from functools import partial

from snapreg import DUPLICATE, FINALIZED, INVALID, WRITING, Snapshot
from snapreg._common import limits
from snapreg.v1 import registry_pb2 as rpc
from snapreg_server.registry import (
    claims,
    executions,
    finding,
    queries,
    records,
    retirement,
    retries,
    runs,
    upkeep,
)
from snapreg_server.store import history, part_plans, snapshots
from snapreg_server.store.dialects import dialect_for
from snapreg_server.store.session import Clock, rendered
from snapreg_server.store.tables import metadata
from snapreg_server.store.transaction import Transaction
from tests.support.calls import done
from tests.support.maintenance import succeeds

ROWS = 20_000
FEW = 100  # rows that one step of a statement may touch

# Rare values are in the oldest rows, which a walk from the newest reaches last.
RARE = "CASE WHEN i <= 20 THEN 'rare' ELSE 'common' END"
HASH = "CASE WHEN i <= 20 THEN 'rare' WHEN i % 2 = 0 THEN 'common' ELSE long END"
STATE = f"""CASE WHEN i <= 20 THEN {INVALID} WHEN i = 22 THEN {FINALIZED}
    WHEN i % 2 = 0 THEN {DUPLICATE} WHEN i % 10 = 1 THEN {WRITING} ELSE {FINALIZED} END"""
TERMS = ["run:", "reader:", "name:", "volume:", "feature:", "label:k="]
FILLERS = [
    (
        "snapshots",
        f"i, long, {HASH}, 'v', {STATE}, i, long, NULLIF(i % 2, 0) || '', body, i % 3 / 2",
    ),
    *[("terms", f"'{kind}' || {RARE}, i") for kind in TERMS],
    ("file_lists", "i, body"),
    ("readers", "i, long, i, 1"),
    ("pins", "i, long"),
    ("events", f"i, now, {HASH}, body"),
    ("answers", "now + i, long, body, body"),
    ("executions", f"i, long, {RARE}, '', 1, 1, now, CASE WHEN i <= 20 THEN 0 ELSE now END"),
    ("runs", "i, long"),
    ("handles", f"i, long, {RARE}, long, substr(body, 1, 0)"),
    ("timelines", "long, '', now, body"),
    ("waiters", "long, 'v', long, long, now, 0"),
    ("part_plans", "long, 'v', long, 1, i % 2, now + i, body"),
]


def fill(tx):
    body = snapshots.pack(Snapshot(id="filler", record=done("common"))).hex()
    blob = f"x'{body}'" if tx.dialect.in_process else f"decode('{body}', 'hex')"
    tx.begin()
    tx.settle()
    tx.connection.execute(
        f"CREATE TEMPORARY TABLE numbers AS WITH RECURSIVE n(i) AS "
        f"(SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {ROWS}) "
        f"SELECT i, '{'0' * 32}' || i AS long, {blob} AS body, {tx.stamp()} AS now FROM n"
    )
    tx.connection.execute("DELETE FROM events")
    for table, columns in FILLERS:
        tx.connection.execute(f"INSERT INTO {table} SELECT {columns} FROM numbers")
    tx.connection.execute(f"UPDATE status SET revision = {ROWS}, last_stamp = {tx.stamp() + ROWS}")
    tx.commit()


class Measured(Transaction):
    """Notes each statement that touches more than `allowed` rows, or that scans."""

    def __init__(self, dialect):
        super().__init__(dialect, Clock())
        self.allowed = FEW
        self.faults = {}
        self.statements = set()

    def run(self, rule, *arguments):
        self.begin()
        result = rule(self, *arguments)
        self.flush()
        self.commit()
        return result

    def _execute(self, statement, parameters):
        self._note(statement, parameters)
        return super()._execute(statement, parameters)

    def _defer(self, statement, parameters):
        self._execute(statement, parameters)

    def _note(self, statement, parameters):
        sql, values = rendered(statement, self.dialect.compiler, parameters)
        self.statements.add(sql)
        self.watch(sql, values)


class OnSqlite(Measured):
    modes = ("as it is",)
    forget_plans = "SELECT 1"  # without statistics, they do not depend on the rows

    def plan_by(self, mode):
        pass

    def watch(self, sql, parameters):
        plan = [row[3] for row in self.connection.execute(f"EXPLAIN QUERY PLAN {sql}", parameters)]
        # Walking events from the oldest reads as a scan, as does a list or a subquery with a limit.
        if any(re.match(r"SCAN (?!anon_|status|events)|.*AUTOMATIC", s) for s in plan):
            self.faults[sql] = plan

        def overspent():
            self.faults[sql] = plan

        rows = itertools.count()  # a row takes about 20 steps of SQLite's virtual machine
        self.connection.set_progress_handler(lambda: next(rows) == self.allowed and overspent(), 20)


class OnPostgres(Measured):
    modes = ("force_custom_plan", "force_generic_plan")
    forget_plans = "DISCARD PLANS"

    def __init__(self, dialect):
        super().__init__(dialect)
        self.connection.add_notice_handler(self._read_plan)
        for table in metadata.tables:
            self.connection.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
        self.connection.execute("LOAD 'auto_explain'")
        options = "analyze=on buffers=on timing=off format=json level=notice min_duration=0"
        for option in options.split():
            self.connection.execute(f"SET auto_explain.log_{option}")
        self.plan_by("force_generic_plan")

    def plan_by(self, mode):
        self.connection.execute(f"SET plan_cache_mode = {mode}")

    def watch(self, sql, parameters):
        self.statements.discard(sql)  # it counts only once its plan has been seen

    def _read_plan(self, notice):
        report = json.loads(notice.message_primary.partition("plan:")[2])
        self.statements.add(report["Query Text"])
        nodes = [report["Plan"]]
        for node in nodes:
            nodes += node.get("Plans", [])
        if any(map(self._wasteful, nodes)):
            shown = ("Node Type", "Index Name", "Actual Rows", "Actual Loops", "Shared Hit Blocks")
            self.faults[report["Query Text"]] = [list(map(node.get, shown)) for node in nodes]

    def _wasteful(self, node):
        if node.get("Relation Name") == "status":
            return False
        loops = node["Actual Loops"]
        rows = loops * (node["Actual Rows"] + node.get("Rows Removed by Filter", 0))
        # An index searched by its second column returns few rows, but reads every page.
        pages = _pages(node) - sum(map(_pages, node.get("Plans", [])))
        whole_index = "Index Name" in node and pages > 20 + 5 * (loops + rows)
        return node["Node Type"] == "Seq Scan" or rows > self.allowed or whole_index


def _pages(node):
    return node["Shared Hit Blocks"] + node["Shared Read Blocks"]


def filters():
    for value in ("common", "rare", "absent"):
        one = [{field: value} for field in ("run_id", "read_by", "name", "volume", "feature")]
        one += [{"labels": {"k": value}}, {"graph_hash": value}]
        yield from one
        # Several filters walk the first one's range, so its size is their bound.
        yield {"run_id": value, "name": "common", "labels": {"k": "common"}, "volume": "common"}
        yield {"read_by": value, "feature": "common", "state": DUPLICATE}
        yield {"graph_hash": value, "name": "common", "state": DUPLICATE, "pinned": True}
    yield from ({"state": state} for state in range(7))
    yield from ({"state": state, "without_parts": True} for state in range(7))
    yield {"pinned": True}
    yield {"pinned": True, "without_parts": True}
    yield {"pinned": True, "state": FINALIZED, "name": "common"}


def lists(tx, name):
    for times in ({}, {"created_since": 5, "created_before": ROWS // 2}):
        for wanted in filters():
            tx.run(queries.list_snapshots, rpc.ListSnapshotsRequest(page_size=5, **wanted, **times))
    for text in ("common", "rare", "absent", "ffff"):
        tx.run(finding.search, text, 0, 5, "")
    tx.run(runs.list_runs, rpc.ListRunsRequest(page_size=5))
    for run_id in ("", "common", "rare"):
        tx.run(runs.list_handles, rpc.ListResourceHandlesRequest(run_id=run_id, page_size=5))


def lookups(tx, name):
    hashes = ["common", "rare", "absent", f"{'0' * 32}23"]
    for volume in ("", "v"):
        for graph_hash in hashes:
            request = rpc.LookupByGraphHashRequest(graph_hash=graph_hash, volume=volume)
            tx.run(queries.lookup, request)
        request = rpc.BatchLookupByGraphHashRequest(graph_hashes=hashes, volume=volume)
        tx.run(queries.lookup_many, request)
    tx.run(history.events_after, ROWS * 2)
    tx.run(history.hashes_changed_after, ROWS * 2)


def a_job(tx, name):
    def mutate(rule, request):
        return tx.run(lambda tx: retries.once(rule, request, tx))

    def claim(graph_hash, volume, **more):
        request = rpc.ClaimSnapshotRequest(
            execution_id=name,
            claim_id=f"c{next(_names)}",
            graph_hash=graph_hash,
            volume=volume,
            **more,
        )
        return request.claim_id, tx.run(claims.decide, request).snapshot.id

    mutate(executions.start, rpc.StartExecutionRequest(execution_id=name, run_id=name))
    claim_id, snapshot_id = claim("common", name)
    part = {"part": "0", "part_of": name, "part_plan": "ab/2"}
    claim(name, name, labels=part)
    claim("common", name, wait_seconds=1)
    tx.run(queries.get, rpc.GetSnapshotRequest(snapshot_id=snapshot_id))
    held = [{"claim_id": claim_id, "progress": {"elements": 1}}]
    beat = {"held": held, "given_up": [{"claim_id": "x"}], "pin_snapshot_ids": [snapshot_id]}
    mutate(executions.heartbeat, rpc.HeartbeatRequest(execution_id=name, **beat))
    contents = {"files": [{"path": "part"}], "record": {"run_id": "7"}, "request_id": name}
    final = rpc.FinalizeSnapshotRequest(snapshot_id=snapshot_id, **contents)
    mutate(partial(records.finalize, lists=records.take_files([final])), final)
    claim("common", name, wait_seconds=1)
    mutate(claims.undo_reuse, rpc.UndoReuseRequest(snapshot_id=snapshot_id, run_id=name))
    tx.run(part_plans.unfinished, 5)
    snapshot = tx.run(queries.get, rpc.GetSnapshotRequest(snapshot_id=snapshot_id)).snapshot
    tx.run(snapshots.short_file_list, snapshot, 1)
    tx.run(snapshots.attempts_since, "common", name, snapshot.created_at)
    tx.run(snapshots.drop_files, snapshot)
    mutate(
        partial(records.register, lists={}),
        rpc.RegisterSnapshotsRequest(snapshots=[{"record": done("common")}]),
    )
    mutate(runs.put_handles, rpc.PutResourceHandlesRequest(run_id=name, handles=[{"name": "h"}]))
    mutate(runs.report_memory, rpc.ReportMemoryRequest(run_id=name, samples=[{"size": 1}]))
    tx.run(runs.get, rpc.GetRunRequest(run_id=name))
    tx.run(upkeep.stay_alive)
    mutate(executions.end, rpc.EndExecutionRequest(execution_id=name))
    mutate(retirement.delete, rpc.DeleteSnapshotRequest(snapshot_id=snapshot_id))


def a_sweep(tx, name):
    tx.allowed = limits.BATCH  # it looks at one batch of the oldest events
    tx.run(upkeep.sweep)
    tx.allowed = FEW


_names = itertools.count()


def faults_of_everything(tx):
    tx.faults.clear()
    tx.statements.clear()
    for work in (lists, lookups, a_job, a_sweep):
        work(tx, f"job{next(_names)}")
    assert len(tx.statements) > 60, "the statements must have been measured"
    return dict(tx.faults)


def test_every_statement_keeps_to_an_index(database):
    succeeds("migrate", database)
    kind = OnSqlite if database.startswith("sqlite") else OnPostgres
    with closing(kind(dialect_for(database))) as tx:
        faults_of_everything(tx)  # a connection keeps the plans that it made for empty tables
        with closing(Transaction(tx.dialect, Clock())) as filler:
            fill(filler)
        found = {"planned when empty": faults_of_everything(tx)}
        for statistics in ("none", "analyzed"):
            tx.connection.execute("ANALYZE" if statistics == "analyzed" else tx.forget_plans)
            for mode in tx.modes:
                tx.plan_by(mode)
                found[f"{statistics}, {mode}"] = faults_of_everything(tx)
        report = [
            f"{stage}: {sql}\n{plan}" for stage in found for sql, plan in found[stage].items()
        ]
        assert not report, "\n".join(report)

        # The measure can fail.
        tx.connection.execute("DROP INDEX unfinalized_by_hash")
        assert any("graph_hash" in sql for sql in faults_of_everything(tx))
