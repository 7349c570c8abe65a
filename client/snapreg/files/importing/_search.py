"""Walks paths to find what can be imported."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress

from snapreg._client import Client
from snapreg._datasets import layout
from snapreg._datasets.findings import Finding, in_parallel
from snapreg._storage import trees
from snapreg._storage.paths import StrPath
from snapreg._storage.roots import Root
from snapreg.files.importing import _imported as imported
from snapreg.files.importing import _own as own
from snapreg.files.importing import _tf_layouts as tf_layouts

_NOTHING = "it holds no snapshots, or is not there"


@dataclass
class _Found:
    roots: dict[str, tuple[Root, set[str]]] = field(default_factory=dict)  # with their directories
    tensorflow: dict[str, Root] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def add_own(self, root: Root, directory: str) -> None:
        self.roots.setdefault(root.uri, (root, set()))[1].add(directory)


def import_paths(registry: Client, paths: StrPath | Iterable[StrPath]) -> list[Finding]:
    """Registers what is under each path. It changes no file, and a second run adds nothing."""
    found = _Found()
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        _search(trees.resolve(path), found)
    findings = list(dict.fromkeys(found.findings))
    for root, directories in found.roots.values():
        findings += own.import_root(registry, root, sorted(directories))
    if found.tensorflow:
        findings += imported.import_trees(registry, list(found.tensorflow.values()))
    return sorted(findings, key=lambda finding: finding.uri)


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
                level += [trees.child(directory, n) for n in _sort_out(directory, names, found)]


def _children(directory: Root) -> dict[str, bool] | OSError:
    try:
        names = trees.children(directory)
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
    ours = set(compress(named, in_parallel("searching", partial(_is_ours, directory), named)))
    deeper = []
    for name in below:
        if name in ours:
            found.add_own(directory, name)
        elif name.startswith(layout.UNREGISTERED):
            uri = f"{directory.uri}/{name}"
            found.findings.append(Finding("left", uri, layout.UNREGISTERED_NOTE))
        elif not (is_tree and tf_layouts.is_inner(name)):
            deeper.append(name)
    return deeper


def _is_ours(parent: Root, name: str) -> bool:
    """People name TensorFlow's directories as they like, so also as snapreg does its own."""
    try:
        return not parent.exists(f"{name}/{tf_layouts.METADATA}")
    except OSError:
        return True  # reading it will fail too, and say why


def _is_inside_a_snapshot(start: Root, found: _Found) -> bool:
    """A path into a snapshot stands for that whole snapshot."""
    place = start
    while above := trees.split(place):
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
