import os
import shutil
import time
from pathlib import Path

import pytest

import snapreg
from snapreg._datasets import inspection, layout
from snapreg._storage.local import LocalRoot
from snapreg._storage.roots import open_root
from snapreg.files import verification
from snapreg.files.importing import import_paths
from snapreg.files.verification import verify
from snapreg_server.testing import Server
from tests.support.storage import copy_tree, make, outcomes, state, write


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(inspection, "SAME_HOST_GRACE_SECONDS", 0)
    with Server() as server:
        yield server


def meanwhile(monkeypatch, action):
    """Acts between verify's first look and its second."""

    class Clock:
        time = time.time
        sleep = action

    monkeypatch.setattr(verification, "time", Clock)


def test_damage_is_invalidated(server, registry, root):
    made = {key: make(server, root, key) for key in ("whole", "short", "gone", "altered")}
    write(f"{made['short'].uri}/part", b"x")
    write(f"{made['altered'].uri}/part", b"y" * 100)
    open_root(root).remove(layout.directory_of(made["gone"]))

    found = outcomes(verify(registry, root))
    assert found == {"whole": "whole", **dict.fromkeys(["altered", "short", "gone"], "damaged")}
    assert outcomes(verify(registry, root, deep=True)) == {"whole": "whole"}
    assert set(registry.lookup_many(made)) == {"whole"}
    assert "'part' has 1 bytes" in registry.get_snapshot(made["short"].id).snapshot.reason


def test_only_deep_sees_rot_and_nothing_revives_what_it_found(server, registry, tmp_path):
    part = Path(make(server, tmp_path, "a").uri, "part")
    before = part.stat()
    write(part, b"y" * 100)
    os.utime(part, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert outcomes(verify(registry, tmp_path)) == {"a": "whole"}
    assert outcomes(verify(registry, tmp_path, deep=True)) == {"a": "damaged"}
    with Server() as lost:
        assert [f.outcome for f in import_paths(lost.client(), tmp_path)] == ["damaged"]
    assert Path(make(server, tmp_path, "a").uri, "part").read_bytes() == b"x" * 100


def test_a_denied_permission_invalidates_nothing(server, registry, tmp_path, monkeypatch):
    snapshot = make(server, tmp_path, "a")

    def deny(self, path, checksum):  # the tests may run as root, whom no file mode stops
        raise PermissionError(13, "Permission denied", path)

    monkeypatch.setattr(LocalRoot, "matches", deny)
    assert outcomes(verify(registry, tmp_path, deep=True)) == {"a": "failed"}
    assert state(registry, snapshot) == snapreg.FINALIZED


def test_an_unmounted_root_invalidates_nothing(server, registry, tmp_path, monkeypatch):
    root = tmp_path / "root"
    snapshot = make(server, root, "a")
    Path(snapshot.uri, "part").unlink()

    def unmount(seconds):
        root.rename(tmp_path / "away")
        root.mkdir()

    meanwhile(monkeypatch, unmount)
    assert outcomes(verify(registry, root)) == {"a": "failed"}
    with pytest.raises(snapreg.NotFound, match="not mounted"):
        verify(registry, root)
    assert state(registry, snapshot) == snapreg.FINALIZED


def test_files_just_finalized_get_time_to_appear(server, registry, tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "SAME_HOST_GRACE_SECONDS", 60)
    part = Path(make(server, tmp_path, "a").uri, "part")
    part.unlink()
    meanwhile(monkeypatch, lambda seconds: 30 < seconds <= 60 and write(part, b"x" * 100))
    assert outcomes(verify(registry, tmp_path)) == {"a": "whole"}


def test_what_gc_took_meanwhile_is_not_called_damaged(server, registry, tmp_path, monkeypatch):
    snapshot = make(server, tmp_path, "a")
    shutil.rmtree(snapshot.uri)
    meanwhile(monkeypatch, lambda seconds: registry.delete(snapshot.id))
    assert verify(registry, tmp_path) == []


def test_imported_trees_are_checked(registry, tmp_path):
    for name in ("whole", "gone", "again"):
        copy_tree("save_plain", tmp_path / "saves" / name)
    import_paths(registry, tmp_path)
    shutil.rmtree(tmp_path / "saves/gone")
    shutil.copy(
        copy_tree("save_snappy", tmp_path / "new") / "snapshot.metadata", tmp_path / "saves/again"
    )

    found = {f.name: f for f in verify(registry, tmp_path, deep=True)}
    assert "no checksums" in found["whole"].detail
    assert (found["gone"].outcome, found["again"].outcome) == ("damaged", "damaged")
    assert [s.name for s in registry.list_snapshots(state="finalized")] == ["whole"]

    shutil.rmtree(tmp_path / "saves/whole")  # which leaves what looks like a bare mount point
    shutil.rmtree(tmp_path / "saves/again")
    assert [f.outcome for f in verify(registry, tmp_path)] == ["failed"]
