"""Crashes, full disks and locked databases: nothing acknowledged is lost, and service returns."""

import asyncio
import resource
import secrets
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest
from sqlalchemy import text

import snapreg
from snapreg.v1.registry_pb2 import CLAIM_OUTCOME_BUSY, CLAIM_OUTCOME_GRANTED
from snapreg.v1.resources_pb2 import EXECUTION_STATE_LIVE
from snapreg_server.store import runs, status
from snapreg_server.store.database import Database
from snapreg_server.store.dialects import Postgres, dialect_for
from snapreg_server.store.session import SECOND, Clock
from snapreg_server.store.transaction import Transaction
from snapreg_server.testing import Server
from tests.support import needs
from tests.support.calls import Calls, done, refused
from tests.support.load import Load, in_background, waiter
from tests.support.maintenance import holding, sql, succeeds
from tests.support.processes import ServerProcess, eventually


def test_sigkill_under_load(database):
    with (
        ServerProcess(database) as server,
        snapreg.Client(server.address, lease_ttl=3) as holder,
        snapreg.Client(server.address) as other,
    ):
        claim = holder.claim("slow")
        wait = waiter(other, "slow")
        with Load(server.address) as load:
            load.carries_on()
            server.kill()
            server.start()
            load.carries_on()
        assert not wait.done()
        server.kill()
        finalizing = in_background(claim.finalize)
        server.start()
        assert finalizing.result(60).id == wait.result(60).snapshot.id
        load.check(other)


def run_together(database, *mutations):
    """Submits them to a store in one turn of its loop, and returns their results or errors."""

    async def run():
        store = Database(dialect_for(database), Clock(), lambda revision: None)
        try:
            return await asyncio.gather(*map(store.write, mutations), return_exceptions=True)
        finally:
            await store.close()

    succeeds("migrate", database)
    return asyncio.run(run())


def test_the_writer_waits_for_the_disk(database):
    expected = {"PRAGMA journal_mode": "wal", "PRAGMA synchronous": 2}  # 2 is FULL
    if database.startswith("postgres"):
        sql(database, f"ALTER DATABASE {database.rpartition('/')[2]} SET synchronous_commit = off")
        expected = {"SHOW synchronous_commit": "on"}

    def settings(tx):
        return {query: tx.connection.execute(query).fetchone()[0] for query in expected}

    assert run_together(database, settings) == [expected]


def test_a_write_that_fails_with_the_commit_fails_alone(database):
    results = run_together(
        database,
        lambda tx: runs.add(tx, ["a"]),
        lambda tx: tx.write(text("INSERT INTO runs SELECT * FROM runs")),
    )
    assert results[0] is None and isinstance(results[1], Exception)
    assert sql(database, "SELECT id FROM runs") == [("a",)]


def test_a_failure_spares_its_neighbours_in_a_group_commit(database):
    moments = {}

    def adding(name, then=lambda tx: None):
        def mutation(tx):
            moments[name] = tx.status
            runs.add(tx, [name])
            tx.tally("volume", hits=1)
            return then(tx) or name

        return mutation

    def refuse(tx):
        raise snapreg.WrongState("no")

    results = run_together(
        database,
        adding("a"),
        refuse,
        adding("refused after writing", refuse),
        adding("b"),
        adding("bug", lambda tx: 1 / 0),
        adding("constraint", lambda tx: tx.write(text("INSERT INTO runs SELECT * FROM runs"))),
        adding("c"),
    )
    assert [result for result in results if isinstance(result, str)] == ["a", "b", "c"]
    errors = [type(result).__name__ for result in results if not isinstance(result, str)]
    assert errors[:3] == ["WrongState", "WrongState", "ZeroDivisionError"]
    assert errors[3] in ("IntegrityError", "UniqueViolation")
    assert moments["a"] is moments["c"], "they must have shared a transaction"
    assert sql(database, "SELECT id FROM runs ORDER BY id") == [("a",), ("b",), ("c",)]
    assert sql(database, "SELECT hits FROM volumes") == [(3,)]


def test_a_failed_write_is_not_blamed_on_the_read_that_it_travelled_with(database):
    first, failed, reader = run_together(
        database,
        lambda tx: runs.add(tx, ["a"]),
        lambda tx: tx.write(text("INSERT INTO runs SELECT * FROM runs")),
        lambda tx: runs.get(tx, "a").id,
    )
    assert (first, reader) == (None, "a")
    assert type(failed).__name__ in ("IntegrityError", "UniqueViolation")


def test_a_faulty_statement_is_no_outage(database):
    faulty, sound = run_together(
        database, lambda tx: tx.all(text("SELECT nothing FROM runs")), lambda tx: "done"
    )
    assert isinstance(faulty, Exception) and not isinstance(faulty, snapreg.Unavailable)
    assert sound == "done"


def survives(address, outage, cause):
    """Writes fail clearly, reads go on, and afterwards a lease that ran out meanwhile holds."""
    with (
        snapreg.Client(address, lease_ttl=2) as holder,
        snapreg.Client(address) as patient,
        snapreg.Client(address, timeout=4) as hasty,
    ):
        earlier = patient.register(done("earlier"))
        claim = holder.claim("slow")
        wait = waiter(patient, "slow")
        with outage:
            retried = in_background(patient.register, done("retried"))
            with pytest.raises(snapreg.Unavailable, match=f"database cannot be used.*{cause}"):
                hasty.register(done("refused"))
            assert patient.lookup("earlier") == earlier
            assert len(list(patient.list_snapshots())) == 2
            assert patient.get_snapshot(claim.snapshot.id).execution.state == EXECUTION_STATE_LIVE
            assert not retried.done()
        assert retried.result(60) == patient.lookup("retried")
        assert not wait.done()
        assert claim.finalize().id == wait.result(60).snapshot.id


@contextmanager
def disk_full(pid):
    _, most = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (40_000, most))  # the WAL is already past this
    yield
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (most, most))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_a_full_disk(tmp_path):
    database = tmp_path / "snapreg.db"
    # The limit would also apply to a log that goes to a file.
    with ServerProcess(database, stderr=subprocess.PIPE) as server:
        survives(server.address, disk_full(server.process.pid), "disk")
        server.process.terminate()
        assert "Traceback" not in server.process.stderr.read()
    assert sql(database, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
@pytest.mark.parametrize(("stop", "room"), [("terminate", 0), ("kill", 40_000)])
def test_a_server_starts_on_a_full_disk_and_serves_reads(tmp_path, stop, room):
    with ServerProcess(tmp_path / "snapreg.db") as server, snapreg.Client(server.address) as job:
        earlier = job.register(done("earlier"))
        getattr(server.process, stop)()
        server.process.wait()
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, most))

    with (
        ServerProcess(server.database, stderr=subprocess.PIPE, preexec_fn=fill) as server,
        snapreg.Client(server.address) as patient,
        snapreg.Client(server.address, timeout=1) as hasty,
    ):
        assert patient.lookup("earlier") == earlier
        with pytest.raises(snapreg.Unavailable, match="disk"):
            hasty.register(done("refused"))
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (most, most))
        assert patient.register(done("later")) == patient.lookup("later")


def test_a_steadily_slow_disk_keeps_a_live_writer_and_not_a_dead_one(database, monkeypatch):
    def slowly(tx, commit=Transaction.commit):
        time.sleep(0.15)
        commit(tx)

    monkeypatch.setattr(Transaction, "commit", slowly)
    monkeypatch.setattr(status, "_SPARE_UPTIME", 0)
    with Server(database, clock=Clock(outage=SECOND // 10)) as server:
        calls = Calls(server.address)
        with calls.channel:
            for writer in ("live", "dead"):
                calls.claim(calls.start(writer, lease=1), writer)
            calls.start("waiter")

            def taken_over():
                calls.Heartbeat(execution_id="live")
                return calls.claim("waiter", "dead").outcome == CLAIM_OUTCOME_GRANTED

            eventually(taken_over)
            assert calls.claim("waiter", "live").outcome == CLAIM_OUTCOME_BUSY


def test_a_disk_error_in_postgres_is_an_outage(postgres_url):
    """PostgreSQL reports a file size limit as an internal error, unlike a full disk."""
    with Server(postgres_url) as server:
        registry = server.client()
        earlier = registry.register(done("earlier"))
        store = server.running.registry.database
        [(pid,)] = server._run(store.write(lambda tx: tx.all(text("SELECT pg_backend_pid()"))))
        # Only a process's own user may limit it, and the tests' PostgreSQL may run as another.
        limit = [needs.program("prlimit"), f"--pid={pid}", "--fsize=0"]
        subprocess.run(limit, user=psutil.Process(pid).uids().real, check=True)
        calls = Calls(server.address)
        files = [{"path": secrets.token_hex(100)} for _ in range(100)]  # they need a new page
        with calls.channel, refused("UNAVAILABLE", "File too large"):
            calls.RegisterSnapshots(snapshots=[{"record": done("h"), "files": files}])
        assert registry.lookup("earlier") == earlier


@contextmanager
def locked(database, registry):
    with holding(database) as other:
        yield
        assert not registry.healthy
        other.commit()  # it is not a replica, so the server must not have evicted it
    eventually(lambda: registry.healthy)


def test_a_locked_database(database, monkeypatch):
    monkeypatch.setattr(Postgres, "FROZEN_MS", 400)  # to keep the test short
    with Server(database) as server:
        survives(server.address, locked(database, server.running.registry), "lock")
