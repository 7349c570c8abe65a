"""The server as a process: how it starts, refuses to start, and stops."""

import os
import re
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

import snapreg
from snapreg.v1 import registry_pb2 as rpc
from snapreg_server.testing import Server
from tests.support import needs
from tests.support.calls import Calls, done, refused
from tests.support.maintenance import fails, files, sql, succeeds
from tests.support.postgres import find_binaries
from tests.support.processes import ServerProcess, free_port, server_command


def refusal(database, listen="127.0.0.1:0"):
    result = subprocess.run(
        server_command("serve", "--database", database, "--listen", listen),
        env={**os.environ, "SNAPREG_HTTP": "127.0.0.1:0"},
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr
    return result.stderr


def test_a_second_server_cannot_share_a_port_or_a_file(tmp_path):
    path, link = tmp_path / "first.db", tmp_path / "link.db"
    link.symlink_to(path)
    with Server(str(path)) as first:
        assert f"cannot listen on {first.address}" in refusal(tmp_path / "other.db", first.address)
        for name in (path, link):
            assert f"another snapreg server is using {path}" in refusal(name)
        assert "another snapreg server" in fails("migrate", path)
        first.client().register(done("still serving"))


def test_a_newer_schema_is_refused(database):
    succeeds("migrate", database)
    sql(database, "UPDATE snapreg_version SET version_num = '9999'")
    assert "has schema 9999, from a newer snapreg" in refusal(database)
    assert sql(database, "SELECT * FROM snapreg_version") == [("9999",)]


@pytest.mark.parametrize("kind", ["text", "delete", "wal", "wal in use"])
def test_a_foreign_file_is_left_alone(tmp_path, kind):
    path = tmp_path / "theirs.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as theirs:
        if kind == "text":
            path.write_text("my notes\n")
        else:
            theirs.execute(f"PRAGMA journal_mode = {kind.split()[0]}")
            theirs.execute("CREATE TABLE notes AS SELECT 'mine'")
        if kind != "wal in use":
            theirs.close()
        before = files(tmp_path)
        assert f"{path} is not a snapreg database" in refusal(path)
        assert files(tmp_path) == before


def test_a_foreign_table_is_left_alone(postgres_url):
    sql(postgres_url, "CREATE TABLE runs AS SELECT 1")
    assert "it has its own table 'runs'" in fails("migrate", postgres_url)
    assert sql(postgres_url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [
        ("runs",)
    ]


def test_a_path_that_cannot_hold_a_database(tmp_path):
    assert "its directory does not exist" in refusal(tmp_path / "missing" / "snapreg.db")
    assert str(tmp_path) in fails("migrate", tmp_path)
    assert "cannot open" in fails("migrate", tmp_path / ("long" * 100))
    assert not files(tmp_path)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "sqlite://",
        "sqlite:///:memory:",
        "sqlite://directory/snapreg.db",
        "sqlite:snapreg.db",
        "mysql://me:secret@127.0.0.1/db",
        "postgresql://me:secret@127.0.0.1:port/db",
        "postgresql://me:secret@127.0.0.1/db?port=x",
        "postgresql://me:top@secret@127.0.0.1/db",
        "postgresql://me:top@secret/more@127.0.0.1/db",
        "postgresql:/me:secret@127.0.0.1/db",
        "host=127.0.0.1 password=secret",
    ],
)
def test_bad_urls(url, tmp_path, monkeypatch):
    if "?" in url:
        needs.package("psycopg")  # which reads the options
    monkeypatch.chdir(tmp_path)
    message = fails("migrate", url)
    assert "malformed" in message or "give sqlite:///FILE or" in message
    assert "secret" not in message
    assert not files(tmp_path)


def test_a_bad_url_stops_the_server():
    assert "malformed" in refusal("://")


def test_an_unreachable_postgres(postgres):
    place = f"127.0.0.1:{free_port()}/db"
    message = refusal(f"postgresql://me:secret@{place}?password=secret")
    assert f"cannot use postgresql://me:***@{place}" in message
    assert "refused" in message
    assert "secret" not in message


def test_a_wrong_password(postgres, postgres_url):
    postgres.execute("CREATE ROLE guarded LOGIN SUPERUSER PASSWORD 'right'")
    rules = postgres.directory / "data" / "pg_hba.conf"
    rules.write_text("host all guarded 127.0.0.1/32 scram-sha-256\n" + rules.read_text())
    postgres.execute("SELECT pg_reload_conf()")
    message = refusal(postgres_url.replace("snapreg@", "guarded:secret@"))
    assert "password authentication failed" in message
    assert "secret" not in message
    assert "right" not in succeeds("migrate", postgres_url.replace("snapreg@", "guarded:right@"))


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_postgres_must_store_utf8(postgres, encoding):
    name = encoding.lower()
    postgres.execute(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
    assert f"encoding {encoding}, and snapreg needs UTF8" in fails("migrate", postgres.url(name))


def test_the_manuals_commands_make_a_database_that_its_role_can_use(postgres):
    manual = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    command = re.search(r"\$ (createdb .*) snapreg\n", manual)[1].replace("=snapreg", "=plain")
    postgres.execute("CREATE ROLE plain LOGIN")
    admin = ["--host=127.0.0.1", f"--port={postgres.port}", "--username=snapreg"]
    subprocess.run([find_binaries() / "createdb", *command.split()[1:], *admin, "own"], check=True)
    succeeds("migrate", postgres.url("own").replace("snapreg@", "plain@"))
    not_own = postgres.new_database().replace("snapreg@", "plain@")
    sql(not_own.replace("plain@", "snapreg@"), "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    assert "must own the database" in fails("migrate", not_own)


@pytest.mark.parametrize(("before", "after"), [(None, 0o600), (0o644, 0o600), (0o660, 0o660)])
def test_other_users_cannot_read_the_database(tmp_path, before, after):
    path = tmp_path / "snapreg.db"
    umask = os.umask(0o022)
    try:
        if before:
            succeeds("migrate", path)
            path.chmod(before)
        with Server(str(path)) as server:
            server.client().register(done("h"))
            succeeds("backup", path, tmp_path / "backup")
            succeeds("restore", tmp_path / "restored", tmp_path / "backup")
            modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}
    finally:
        os.umask(umask)
    assert [modes.pop(f"snapreg.db{part}") for part in ("", "-wal", "-shm")] == [after] * 3
    assert modes.keys() >= {"backup", "restored"} and set(modes.values()) == {0o600}


def test_both_spellings_of_a_postgres_url(postgres_url):
    with Server(postgres_url.replace("postgresql://", "postgres://")) as server:
        snapshot = server.client().register(done("h"))
    with Server(postgres_url) as server:
        assert server.client().lookup("h") == snapshot


def test_the_first_line_has_the_real_port_and_the_full_path(tmp_path):
    with ServerProcess("sqlite:///here.db", cwd=tmp_path) as server:
        assert str(tmp_path / "here.db") in server.banner
        assert not server.address.endswith(":0")
        with snapreg.Client(server.address) as registry:
            registry.register(done("h"))
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
    # The WAL has been folded in, so the one file holds everything.
    assert files(tmp_path).keys() <= {"here.db", "here.db-lock"}


def test_sigterm_answers_waiters_and_watchers_then_exits(database):
    with ServerProcess(database, stderr=subprocess.PIPE) as server:
        calls = Calls(server.address)
        calls.claim(calls.start("holder"), "h")
        calls.start("waiter")
        request = rpc.ClaimSnapshotRequest(
            execution_id="waiter", graph_hash="h", claim_id="c", wait_seconds=3600
        )
        waiting = calls.stub.ClaimSnapshot.future(request)
        watch = calls.stub.Watch(rpc.WatchRequest())
        next(watch)
        calls.start("later")  # a write behind the waiter's first one
        assert not waiting.done()

        server.process.terminate()
        # Calls cut off at the end of the grace period would have neither of these answers.
        assert waiting.result(60).outcome == rpc.CLAIM_OUTCOME_BUSY
        with refused("UNAVAILABLE", "shutting down"):
            next(watch)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.process.stderr.read()
        calls.channel.close()
