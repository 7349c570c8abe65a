"""Backups, restores, and what a restore means to jobs that are still running."""

import os
import re
import resource
import shutil
import subprocess
import tracemalloc
from dataclasses import replace

import pytest

import snapreg
from snapreg import ResourceHandleProto, SnapShot
from snapreg.v1.resources_pb2 import File
from snapreg_server.store.dialects import Sqlite
from snapreg_server.store.restore import STAND_IN
from snapreg_server.store.session import SECOND, Clock
from snapreg_server.testing import Server
from tests.support.calls import Calls, done
from tests.support.load import Load
from tests.support.maintenance import fails, files, rows, sql, succeeds
from tests.support.postgres import find_binaries
from tests.support.processes import ServerProcess, eventually, server_command

AWKWARD = "tab\t line\n \\N \\. 'é\" 雪"


def answers(registry):
    """What the registry says of the run that fills every table."""
    snapshots = list(registry.list_snapshots(run_id=AWKWARD))
    return [
        registry.lookup("first"),
        [registry.get_snapshot(s.id, files=True).snapshot for s in snapshots],
        list(registry.list_snapshots(read_by=AWKWARD)),
        list(registry.list_snapshots(labels={"k": AWKWARD})),
        [item.handle for item in registry.list_handles(run_id=AWKWARD)],
        registry.get_run(AWKWARD).memory,
    ]


@pytest.fixture(scope="module")
def taken(tmp_path_factory):
    """A backup taken under load, the writes acknowledged before it, and the server's answers."""
    directory = tmp_path_factory.mktemp("taken")
    live, backup = directory / "live.db", directory / "backup.db"
    with ServerProcess(live) as server, snapreg.Client(server.address, run_id=AWKWARD) as registry:
        with registry.claim("first", labels={"k": AWKWARD}) as claim:
            claim.finalize(files=[File(path="part", size=2**43 + 1)], num_elements=2**62)
        registry.reuse("first")
        registry.put_handles([ResourceHandleProto(name="table", hash_code=2**64 - 1)])
        registry.report_memory([SnapShot(action_count=1, size=2)])
        calls = Calls(server.address)
        with calls.channel:
            part = {"part_of": AWKWARD, "part": "0", "part_plan": "ab/9"}
            calls.claim(calls.start("writer"), "part", labels=part)
            calls.claim(calls.start("waiter"), "part", wait_seconds=0.001)
        with Load(server.address) as load:
            load.carries_on()
            earlier = list(load.acknowledged)
            succeeds("backup", live, backup)
            load.carries_on()
        load.check(registry)
        return backup, earlier, answers(registry)


@pytest.fixture
def backup(taken, tmp_path_factory):
    return shutil.copy(taken[0], tmp_path_factory.mktemp("backup") / "backup.db")


def test_a_backup_taken_under_load_restores_whole(taken, database):
    backup, earlier, expected = taken
    succeeds("restore", database, backup)

    saved, restored = rows(backup), rows(database)
    assert all(saved.values()), "every table must have something to lose"
    (old_status,), (new_status,) = saved.pop("status"), restored.pop("status")
    assert old_status[0] != new_status[0]
    assert old_status[1:3] == new_status[1:3]
    assert restored["executions"].pop()[1] == STAND_IN
    assert restored == saved
    # It is of one moment: the counter, the events and the snapshots agree.
    revisions = [event[0] for event in saved["events"]]
    assert revisions == list(range(1, old_status[1] + 1))
    assert max(snapshot[5] for snapshot in saved["snapshots"]) == revisions[-1]

    with Server(database) as server:
        registry = server.client()
        assert answers(registry) == expected
        keys = [snapshot.record.graph_hash for snapshot in earlier]
        assert registry.lookup_many(keys) == dict(zip(keys, earlier, strict=True))
        assert registry.register(done("new")).revision == revisions[-1] + 1


def test_a_backup_of_a_crashed_server_has_its_wal_and_does_not_checkpoint(tmp_path):
    live = tmp_path / "live.db"
    with ServerProcess(live) as server, snapreg.Client(server.address) as registry:
        snapshot = registry.register(done("h"))
    live.chmod(0o600)
    before = files(tmp_path)
    succeeds("backup", live, tmp_path / "backup.db")
    after = files(tmp_path)
    assert after.keys() - before.keys() == {"backup.db"}
    assert all(after[name] == before[name] for name in ("live.db", "live.db-wal"))
    assert sql(tmp_path / "backup.db", "SELECT id FROM snapshots") == [(snapshot.id,)]
    assert (tmp_path / "backup.db").stat().st_mode & 0o777 == 0o600


def test_a_backup_is_synced_before_it_has_its_name_and_after(backup, tmp_path, monkeypatch):
    target, synced, fsync = tmp_path / "copy.db", [], os.fsync

    def noting(descriptor):
        synced.append((os.fstat(descriptor).st_ino, target.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    succeeds("backup", backup, target)
    assert synced == [(target.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_backup_refusals(backup, tmp_path):
    (tmp_path / "taken").write_text("mine")
    assert "already exists" in fails("backup", backup, tmp_path / "taken")
    assert "no database at" in fails("backup", tmp_path / "typo.db", tmp_path / "new")
    assert "cannot write" in fails("backup", backup, tmp_path / "missing" / "new")
    assert files(tmp_path) == {"taken": b"mine"}


def test_postgres_has_its_own_backup_tool(postgres_url, tmp_path):
    assert "pg_dump" in fails("backup", postgres_url, tmp_path / "new")


@pytest.mark.parametrize("command", ["backup", "restore"])
def test_a_full_disk_leaves_no_partial_file(command, backup, tmp_path):
    new = tmp_path / "new.db"
    paths = (backup, new) if command == "backup" else (new, backup)
    room = backup.stat().st_size // 2
    result = subprocess.run(
        server_command(command, "--database", *paths),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert result.stderr.startswith("Error: cannot copy")
    assert files(tmp_path).keys() <= {"new.db-lock"}


def test_restore_never_replaces_a_database(backup, database):
    succeeds("migrate", database)
    before = rows(database)
    assert "already" in fails("restore", database, backup)
    assert rows(database) == before


def test_restore_minds_the_wal_of_an_earlier_database(backup, tmp_path):
    wal = tmp_path / "snapreg.db-wal"
    wal.write_bytes(b"the last writes")
    assert f"{wal} is part of an earlier" in fails("restore", tmp_path / "snapreg.db", backup)
    assert wal.read_bytes() == b"the last writes"
    assert not (tmp_path / "snapreg.db").exists()


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite_a_page(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size - 4096)
        file.write(b"\xff" * 4096)


def without_tables(path):
    path.unlink()
    Sqlite(path).connect(writer=True).close()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "no database at"),
        (lambda path: path.write_bytes(b""), "no database at"),
        (lambda path: path.write_text("notes"), "not a snapreg database"),
        (lambda path: sql(path, "PRAGMA application_id = 0"), "not a snapreg database"),
        (lambda path: sql(path, "UPDATE snapreg_version SET version_num = 'z'"), "newer snapreg"),
        (without_tables, "not a snapreg backup"),
        (cut_short, "damaged|malformed"),
        (overwrite_a_page, "damaged|malformed"),
    ],
)
def test_restore_refuses_what_is_no_backup(spoil, message, backup, tmp_path):
    spoil(backup)
    output = fails("restore", tmp_path / "new.db", backup)
    assert re.search(message, output)
    assert str(backup) in output
    assert files(tmp_path).keys() <= {"new.db-lock"}


def test_a_restore_into_postgres_is_all_or_nothing(backup, postgres_url):
    sql(backup, "UPDATE volumes SET hits = 'many'")  # the last table to be copied
    assert "many" in fails("restore", postgres_url, backup)
    assert sql(postgres_url, "SELECT * FROM pg_tables WHERE schemaname = 'public'") == []


def test_a_restore_into_postgres_streams(backup, postgres_url):
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 400)"
    sql(backup, f"{numbers} INSERT INTO file_lists SELECT i, zeroblob(100000) FROM n")
    tracemalloc.start()
    try:
        succeeds("restore", postgres_url, backup)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    total = "SELECT sum(length(body)) FROM file_lists WHERE snapshot <= 400"
    assert sql(postgres_url, total) == [(40_000_000,)]


class Rewindable:
    """A server that can go back to a backup, at the same address."""

    def __init__(self, server, backup, target):
        self.server, self._backup, self._target = server, backup, target

    def back_up(self):
        succeeds("backup", self.server.settings.database, self._backup)

    def restore(self):
        self.server.stop()
        succeeds("restore", self._target, self._backup)
        self.server.settings = replace(self.server.settings, database=self._target)
        self.server.start()


@pytest.fixture
def site(database, tmp_path):
    with Server(clock=Clock(outage=60 * SECOND)) as server:
        yield Rewindable(server, tmp_path / "backup.db", database)


def test_live_jobs_carry_on_after_a_restore(site):
    known, unknown = (site.server.client(run_id=name, lease_ttl=1) for name in ("known", "unknown"))
    shared = known.register(done("shared"))
    kept, finished, aborted = (known.claim(key) for key in ("kept", "finished", "aborted"))
    site.back_up()
    finished.finalize()
    aborted.abort()
    for job in (known, unknown):
        job.reuse("shared")
    forgotten = [known.claim("later"), unknown.claim("later still")]
    watch = known.watch()
    site.restore()

    with pytest.raises(snapreg.HistoryGone, match="restored"):
        next(watch)
    eventually(lambda: len(known.get_snapshot(shared.id).pinned_by) == 2)
    for claim in forgotten:
        with pytest.raises(snapreg.LeaseLost):
            claim.finalize()
    assert kept.finalize().state == snapreg.FINALIZED
    # The backup has these two as held, by a job that is alive but will never finish them.
    for key in ("finished", "aborted"):
        assert unknown.claim(key, timeout=30).granted


def test_nothing_is_deleted_until_jobs_have_had_time_to_pin_again(site):
    registry, calls = site.server.client(), Calls(site.server.address)
    unused = registry.register(done("unused"))
    calls.start("slow", lease=900)
    calls.channel.close()
    site.back_up()
    site.server.clock.offset += 7 * 86_400 * SECOND  # the time counts from the server's start
    site.restore()
    for _ in range(2):
        with pytest.raises(snapreg.InUse, match="was restored"):
            registry.delete(unused.id)
        site.server.advance(460)
    assert registry.delete(unused.id).state == snapreg.DELETED


def test_a_new_epoch_after_postgres_own_restore(postgres, postgres_url, tmp_path):
    with Server(postgres_url) as server:
        registry = server.client()
        snapshot = registry.register(done("h"))
        with registry.watch() as watch:
            cursor = watch.cursor
    dump, restored = tmp_path / "dump", postgres.new_database()
    tools = find_binaries()
    subprocess.run([tools / "pg_dump", "--format=custom", "-f", dump, postgres_url], check=True)
    subprocess.run([tools / "pg_restore", "-d", restored, dump], check=True)
    for _ in range(2):
        succeeds("migrate", restored, "--new-epoch")
    with Server(restored) as server:
        registry = server.client()
        assert registry.lookup("h") == snapshot
        with pytest.raises(snapreg.HistoryGone):
            registry.watch(cursor=cursor)
        with pytest.raises(snapreg.InUse, match="was restored"):
            registry.delete(snapshot.id)
