"""Roots with snapshots in them, for the tests of import, verify and gc."""

import os
import shutil
from pathlib import Path

import fsspec

import snapreg
from snapreg._datasets import layout, volumes
from snapreg._storage.roots import MARKER, open_root

TREES = Path(__file__).parents[1] / "samples" / "trees"


def copy_tree(name, destination):
    return Path(shutil.copytree(TREES / name, destination))


def write(location, data=b"stray"):
    if os.path.isfile(location):
        os.chmod(location, 0o644)  # it may be sealed
    with fsspec.open(str(location), "wb") as file:
        file.write(data)


def contents(root):
    """Every file under a root, with its bytes, but for the notes in its marker."""
    filesystem, top = fsspec.core.url_to_fs(str(root))
    filesystem.invalidate_cache()
    return {
        name[len(top) + 1 :]: filesystem.cat_file(name)
        for name in filesystem.find(top)
        if MARKER not in name
    }


def make(server, root, key, size=100, **options):
    """A finalized snapshot that no job pins. Its one file is `part`."""
    with snapreg.Client(server.address, run_id="maker") as job:
        job.materialize(key, root, lambda into: write(f"{into}/part", b"x" * size), **options)
        return job.lookup(key, volume=volumes.current(open_root(root)))


def begin(job, root, key):
    """A claim that has written a file, and the directory of its attempt."""
    claim = job.claim(key, volume=volumes.current(open_root(root), create=True))
    write(f"{root}/{layout.data_of(claim.snapshot)}/part", b"half")
    return claim, layout.directory_of(claim.snapshot)


def never(directory):
    raise AssertionError("it was built again")


def outcomes(findings):
    """By graph hash, or by the directory's name if the finding has none."""
    return {f.graph_hash or f.uri.rpartition("/")[2]: f.outcome for f in findings}


def state(registry, snapshot):
    return registry.get_snapshot(snapshot.id).snapshot.state
