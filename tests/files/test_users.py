"""Roots that several Unix users share. The jobs run as real users, so the tests need root."""

import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.jobs import kinds

TEAM, FIRST, SECOND, OUTSIDER = 61000, 61001, 61002, 61003

# It imports first, since the interpreter may lie where the user cannot read.
USER = """
    import encodings.utf_8_sig, importlib, json, multiprocessing.util, os, pkgutil, shutil, sys
    import google.protobuf.json_format, platformdirs, snapreg
    from snapreg.files import collection, importing
    for package in (snapreg._datasets, snapreg._keys):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)

    address, root, user, groups, umask = sys.argv[1:3] + [json.loads(a) for a in sys.argv[3:]]
    os.setgroups(groups), os.setgid(user), os.setuid(user), os.umask(umask)
    os.environ["SNAPREG_CACHE_DIR"] = f"{root}/../homes/{user}"

    def build(directory):
        os.mkdir(f"{directory}/deep")
        with open(os.open(f"{directory}/deep/part", os.O_CREAT | os.O_WRONLY, 0o600), "w") as file:
            file.write(os.urandom(8).hex())

    def read():
        return open(registry.materialize("a", root, build) + "/deep/part").read()

    def gc(**limits):
        found = collection.collect(registry, collection.plan(registry, root, **limits))
        return [finding.outcome for finding in found]

    for line in sys.stdin:
        with snapreg.Client(address) as registry:
            try:
                answer = eval(line)
            except OSError as error:
                answer = type(error).__name__
        print(json.dumps(answer))
"""


@pytest.fixture
def shared():
    if os.geteuid():
        needs.missing("root, to become other users")
    top = Path(tempfile.mkdtemp(dir="/tmp"))
    top.chmod(0o755)
    for name, mode in [("homes", 0o1777), ("root", 0o2775)]:
        (top / name).mkdir()
        os.chown(top / name, FIRST, TEAM)
        (top / name).chmod(mode)
    yield top / "root"
    shutil.rmtree(top)


@pytest.fixture
def user(jobs, job, shared):
    def start(number, umask=0o022):
        groups = [] if number == OUTSIDER else [TEAM]
        process = job(USER, jobs.server.address, shared, number, groups, umask)
        return lambda expression: (process.say(expression), json.loads(process.hear()))[1]

    return start


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o2775), (0o077, 0o2775), (0o077, 0o770)])
def test_a_team_reuses_invalidates_and_collects_each_others(user, jobs, shared, umask, mode):
    from snapreg.files.importing import import_paths
    from snapreg_server.testing import Server

    shared.chmod(mode)
    first, second = user(FIRST, umask), user(SECOND, umask)
    word = first("read()")
    assert second("read()") == word
    second("registry.invalidate(registry.lookup('a').id).id")
    with Server() as lost:
        assert kinds(import_paths(lost.client(), shared)) == ["left"]
    assert word != second("read()") == first("read()")
    assert sorted(second("gc()")) == ["deleted", "kept"]
    assert first("gc(max_size=0)") == ["deleted"]
    assert os.listdir(shared) == [".snapreg-volume"]


def test_a_private_root_stays_private(user, shared):
    shared.chmod(0o755)
    user(FIRST, 0o077)("read()")
    modes = {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in shared.rglob("*")}
    assert modes == {0}


def test_a_sealed_file_cannot_be_written_but_its_directory_can_be_removed(user):
    first = user(FIRST)
    assert (
        first("open(registry.materialize('a', root, build) + '/deep/part', 'r+')")
        == "PermissionError"
    )
    assert first("shutil.rmtree(registry.materialize('a', root, build))") is None


def test_who_may_only_read_retires_nothing_and_sees_no_added_file(user, jobs, operator, shared):
    outsider, word = user(OUTSIDER), jobs.read("a", shared)
    assert outsider("gc(max_size=0)") == ["failed"]
    assert operator.lookup("a") and jobs.read("a", shared) == word
    Path(jobs.get("a", shared), "index").touch()
    assert outsider("os.listdir(registry.materialize('a', root, build))") == ["part"]
