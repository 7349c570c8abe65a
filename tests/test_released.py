"""What each released version stored still opens, whole."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from snapreg import Rows
from snapreg._datasets import parts
from snapreg._storage.roots import open_root
from snapreg.files import importing, verification
from snapreg_server.testing import Server
from tests.released.make import contents, dataset, divided, rows_of
from tests.support import needs
from tests.support.processes import server_command

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("released/*/contents.json"))
WITH_PARTS = pytest.mark.parametrize("release", RELEASES[2:], ids=lambda p: p.name, indirect=True)
assert RELEASES[2:]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


def expected(release):
    return json.loads((release / "contents.json").read_text())


def check_root(registry, root):
    path = registry.materialize("words", root, lambda directory: pytest.fail("it was rebuilt"))
    assert Path(path, "words.txt").read_text() == "to be or not"
    findings = verification.verify(registry, root, deep=True)
    assert [finding.outcome for finding in findings] == ["whole"] * len(list(root.glob("[!.]*")))


def test_the_database_opens(release):
    with Server(str(release / "snapreg.db")) as server:
        assert contents(server.client()) == expected(release)
        assert len(list(server.client().list_snapshots(graph_hash="twice"))) == 2
        check_root(server.client(), release / "root")


def test_the_backup_restores(release, database):
    restore = server_command("restore", "--database", database, release / "backup.db")
    subprocess.run(restore, check=True)
    with Server(database) as server:
        assert contents(server.client()) == expected(release)


def test_the_root_rebuilds_a_lost_registry(release):
    with Server() as server:
        importing.import_paths(server.client(), [release / "root"])
        check_root(server.client(), release / "root")


def test_tensorflow_reads_the_blocks(release):
    needs.package("tensorflow")
    import snapreg.tf
    from tests.tf.pipelines import elements

    with Server(str(release / "snapreg.db")) as server:
        registry = server.client()
        (tokens,) = registry.list_snapshots(name="tokens")
        read = snapreg.tf.load(tokens.record.graph_hash, release / "root", registry=registry)
        assert elements(read) == elements(dataset())


def whole_named(registry, name):
    (whole,) = (s for s in registry.list_snapshots(name=name) if parts.is_whole(s))
    assert len(whole.inputs) > 1
    return whole.record.graph_hash


@WITH_PARTS
def test_tensorflow_reads_a_dataset_in_parts(release):
    needs.package("tensorflow")
    import snapreg.tf

    with Server(str(release / "snapreg.db")) as server:
        registry = server.client()
        key = whole_named(registry, "divided")
        read = snapreg.tf.load(key, release / "root", registry=registry)
        found, due = (each.batch(10**6).get_single_element() for each in (read, divided()))
        assert found.numpy().tolist() == due.numpy().tolist()


@WITH_PARTS
def test_the_rows_come_back(release):
    """By their hash, since a function's key changes with the Python that compiled it."""
    needs.package("pyarrow")
    with Server(str(release / "snapreg.db")) as server:
        registry, root = server.client(), open_root(release / "root")
        rows = Rows(registry, root, parts.load(registry, root, whole_named(registry, "rows")))
        assert repr(list(rows)) == repr([row for number in range(3) for row in rows_of(number)])


def test_tensorflow_data_keeps_its_content_digest(release, tmp_path):
    """Or workers on two versions of snapreg would think that their data had diverged."""
    needs.package("tensorflow")
    from snapreg.tf import _blocks as blocks

    (tokens,) = (s for s in expected(release)["snapshots"] if s.get("name") == "tokens")
    assert blocks.write(dataset(), str(tmp_path)).digest == tokens["contentDigest"]
