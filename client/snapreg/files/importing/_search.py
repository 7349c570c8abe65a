"""Walks paths to find what can be imported."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress

from snapreg._client import Client
from snapreg._datasets import adoption, layout, moves, volumes
from snapreg._datasets.findings import Finding, in_parallel
from snapreg._storage.base import Root
from snapreg._storage.paths import StrPath
from snapreg._storage.roots import MARKER, StorageOptions, open_root
from snapreg.errors import Error
from snapreg.files.importing import _imported as imported
from snapreg.files.importing import _tf_layouts as tf_layouts

_NOTHING = "it holds no snapshots, or is not there"


@dataclass
class _Found:
    roots: dict[str, tuple[Root, set[str]]] = field(default_factory=dict)  # with their directories
    tensorflow: dict[str, Root] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def add_own(self, root: Root, directory: str) -> None:
        self.roots.setdefault(root.uri, (root, set()))[1].add(directory)


def import_paths(
    registry: Client, paths: StrPath | Iterable[StrPath], *, storage_options: StorageOptions = None
) -> list[Finding]:
    """Registers what is under each path. It changes no data, and a second run adds nothing.

    Args:
        registry: The client to register with.
        paths: Roots, directories above them or directories inside them, as paths or URLs.
        storage_options: For fsspec, for the paths that are URLs.

    Returns:
        A finding for each directory, such as "imported", "known", "unfinished" or "damaged".
    """
    found = _Found()
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        _search(open_root(path, storage_options).resolved(), found)
    findings = list(dict.fromkeys(found.findings))
    for root, directories in found.roots.values():
        findings += _import_root(registry, root, sorted(directories))
    if found.tensorflow:
        findings += imported.import_trees(registry, list(found.tensorflow.values()))
    return sorted(findings, key=lambda finding: finding.uri)


def _import_root(registry: Client, root: Root, directories: list[str]) -> list[Finding]:
    try:
        names = volumes.history(root)
    except (OSError, Error) as error:
        return [Finding("failed", root.uri, str(error))]
    if not names:
        advice = (
            f"it has lost its marker: write a new, unique word to {MARKER}/id, and import again"
        )
        return [Finding("failed", root.uri, advice)]
    moves.follow(registry, root, names[-1], trusting=True)
    return adoption.adopt(registry, root, names, directories)


def _search(start: Root, found: _Found) -> None:
    if _is_inside_a_snapshot(start, found):
        return
    level = [start]
    while level:
        listings = in_parallel("searching", _children, level)
        directories, level = level, []
        for directory, names in zip(directories, listings, strict=True):
            if isinstance(names, OSError):
                found.findings.append(Finding("failed", directory.uri, str(names)))
            elif directory is start and not names:
                found.findings.append(Finding("failed", start.uri, _NOTHING))
            else:
                level += [directory.child(n) for n in _sort_out(directory, names, found)]


def _children(directory: Root) -> dict[str, bool] | OSError:
    try:
        names = directory.children()
    except OSError as error:
        return error
    return {name: deep for name, deep in names.items() if deep or name == tf_layouts.METADATA}


def _sort_out(directory: Root, names: dict[str, bool], found: _Found) -> list[str]:
    """Notes what a directory holds, and gives the names to search next."""
    is_tree = tf_layouts.METADATA in names
    if is_tree:
        found.tensorflow[directory.uri] = directory
    below = [name for name, is_directory in names.items() if is_directory]
    named = list(filter(layout.DIRECTORY.fullmatch, below))
    verdicts = in_parallel("searching", partial(_is_ours, directory), named, cacheable=True)
    ours = set(compress(named, verdicts))
    deeper = []
    for name in below:
        if name in ours:
            found.add_own(directory, name)
        elif name.startswith(layout.UNREGISTERED):
            uri = f"{directory.uri}/{name}"
            found.findings.append(Finding("left", uri, layout.UNREGISTERED_NOTE))
        elif name != MARKER and not (is_tree and tf_layouts.is_inner(name)):
            deeper.append(name)
    return deeper


def _is_ours(parent: Root, name: str) -> bool:
    """A directory of TensorFlow's may happen to have a name like one of snapreg's."""
    try:
        return not parent.exists(f"{name}/{tf_layouts.METADATA}")
    except OSError:
        return True  # reading it will fail too, and say why


def _is_inside_a_snapshot(start: Root, found: _Found) -> bool:
    """A path into a snapshot stands for that whole snapshot."""
    place = start
    while above := place.parent():
        parent, name = above
        try:
            if layout.DIRECTORY.fullmatch(name) and parent.exists(f"{name}/{layout.DATA}"):
                found.add_own(parent, name)
                return True
            if tf_layouts.is_inner(name) and parent.exists(tf_layouts.METADATA):
                found.tensorflow[parent.uri] = parent
                return True
        except OSError:  # nobody asked for what is above the path
            break
        place = parent
    return False
