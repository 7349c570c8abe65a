"""The address `local`: a server that the job starts by itself."""

import os
import pickle
import re
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import snapreg
from snapreg._common.local import LocalPaths
from tests.support.calls import done
from tests.support.processes import eventually

README = Path(__file__).parents[2] / "README.md"


def servers(home):
    found = psutil.process_iter(["cmdline", "status"])
    return [p for p in found if str(home) in "".join((p.info["cmdline"] or [])[-1:])]


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    """An empty state directory. The servers that were started in it are stopped afterwards."""
    home = tmp_path_factory.mktemp("h")
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    monkeypatch.setenv("SNAPREG_ADDRESS", "local")
    yield home
    for version in home.rglob("server.version"):
        version.unlink()
    eventually(lambda: not servers(home))


def command(*arguments, **options):
    return subprocess.check_output([sys.executable, *arguments], text=True, **options)


def test_the_readmes_example_and_the_command_need_no_server(home, tmp_path):
    (tmp_path / "job.py").write_text(re.search(r"```python\n(.*?)```", README.read_text(), re.S)[1])
    (tmp_path / "alembic.py").write_text(
        "raise SystemExit('a script of the user, not the library')"
    )
    assert command("-m", "snapreg", "ls") == ""
    servers(home)[0].terminate()
    assert "/data/91c4" in command("job.py", cwd=tmp_path)
    assert "91c4" in command("-m", "snapreg", "ls", "--address", " Local")


def test_twenty_jobs_get_one_server_that_outlives_them(home, job):
    code = """
        import os, signal, snapreg
        print("ready"), input()
        with snapreg.Client() as registry, registry.claim("h") as claim:
            print(claim.granted and bool(claim.finalize()))
        os.setsid(), os.killpg(0, signal.SIGKILL)
    """
    jobs = [job(code) for _ in range(20)]
    assert {each.hear() for each in jobs} == {"ready"}
    for each in jobs:
        each.say()
    assert sorted(each.stdout.read().strip() for each in jobs) == ["False"] * 19 + ["True"]
    (server,) = servers(home)
    assert LocalPaths.of_this_user().log.read_text().count("started") == 1
    assert server.ppid() not in {os.getpid(), *(each.pid for each in jobs)}
    assert snapreg.Client().lookup("h").reuse_count == 19


@pytest.mark.parametrize("state", ["short", "é %20 " + "long" * 30], ids=["short", "long"])
def test_it_is_closed_to_other_users(home, monkeypatch, state):
    monkeypatch.setenv("XDG_STATE_HOME", str(home / state))
    snapreg.Client().register(done("h"))
    paths = LocalPaths.of_this_user()
    places = [paths.directory, paths.database, Path(paths.socket.path).parent]
    assert [stat.S_IMODE(place.stat().st_mode) & 0o077 for place in places] == [0, 0, 0]
    assert servers(home)[0].pid not in {port.pid for port in psutil.net_connections("inet")}


def test_it_exits_when_idle_and_comes_back(home, job):
    paths = LocalPaths.of_this_user()
    paths.directory.mkdir(parents=True)
    server = job("import sys, snapreg_server.local as s; s.main(sys.argv[1], 3)", paths.directory)
    assert server.hear() == "ready"
    with snapreg.Client(lease_ttl=1) as registry, registry.claim("h") as claim:
        with pytest.raises(subprocess.TimeoutExpired):
            server.wait(4)  # heartbeats keep it up
        claim.finalize()
    idle = snapreg.Client(timeout=1)
    assert idle.lookup("h") and server.wait() == 0
    assert idle.lookup("h")


@pytest.mark.parametrize("fate", ["upgraded", "killed"])
def test_a_job_keeps_its_claim_when_the_server_is_replaced(home, fate):
    with snapreg.Client() as registry, registry.claim("h") as claim:
        (old,) = servers(home)
        if fate == "killed":
            old.send_signal(signal.SIGKILL)
        else:
            LocalPaths.of_this_user().version.write_text("0.2.10")
        with pytest.raises(snapreg.Busy), snapreg.Client() as newer:
            newer.claim("h", timeout=0)
        assert claim.finalize().state == snapreg.FINALIZED
    eventually(lambda: old not in servers(home))
    assert len(servers(home)) == 1


def test_a_newer_server_is_left_running(home):
    snapreg.Client().lookup("h")
    before = servers(home)
    LocalPaths.of_this_user().version.write_text("0.10.0")
    assert snapreg.Client().lookup("h") is None and servers(home) == before


def test_hosts_that_share_a_home_have_a_database_each(home, monkeypatch):
    here = snapreg.Client()
    here.register(done("h"))
    monkeypatch.setattr(socket, "gethostname", lambda: "another-host")
    assert snapreg.Client().lookup("h") is None
    assert len(list(home.rglob("snapreg.db"))) == 2
    with pytest.raises(snapreg.Unavailable, match="shared server"):
        pickle.loads(pickle.dumps(here)).lookup("h")


def test_a_server_that_cannot_start_says_why(home):
    paths = LocalPaths.of_this_user()
    paths.directory.mkdir(parents=True)
    paths.database.write_text("not a database, " * 100)
    with pytest.raises(snapreg.Unavailable, match="is not a snapreg database"):
        snapreg.Client(timeout=3600).lookup("h")
