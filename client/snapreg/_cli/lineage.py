"""Lineage, fetched from the registry and printed as trees."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from snapreg._cli import output
from snapreg._cli.snapshots import listed, title
from snapreg._client import Client
from snapreg._common import lineage
from snapreg._common.states import state_name
from snapreg.errors import NotFound
from snapreg.v1.resources_pb2 import Snapshot


def ancestry(registry: Client, roots: Iterable[Snapshot]) -> list[lineage.Node]:
    def inputs(snapshot: Snapshot) -> list[Snapshot]:
        found = []
        for snapshot_id in lineage.input_ids(snapshot):
            with suppress(NotFound):  # callers may name any id
                found.append(registry.get_snapshot(snapshot_id).snapshot)
        return found

    return lineage.trees(roots, inputs)


def descendants(registry: Client, root: Snapshot) -> lineage.Node:
    def made_from(snapshot: Snapshot) -> list[Snapshot]:
        most = lineage.BRANCHES + 1
        return list(islice(listed(registry, made_from=snapshot.id, page_size=most), most))

    return lineage.trees([root], made_from)[0]


def as_json(nodes: Iterable[lineage.Node]) -> list[dict[str, Any]]:
    return [
        {
            "id": node.snapshot.id,
            "name": node.snapshot.name,
            "state": state_name(node.snapshot.state),
            "branches": as_json(node.branches),
            "more": node.cut,
        }
        for node in nodes
    ]


def print_branches(heading: str, tree: lineage.Node) -> None:
    if tree.branches:
        output.heading(heading)
        for line in _lines(tree):
            output.line(line)


def print_tree(tree: lineage.Node) -> None:
    for line in (_label(tree.snapshot), *_lines(tree)):
        output.line(line)


def _lines(tree: lineage.Node) -> Iterator[str]:
    for branch in tree.branches:
        is_last = branch is tree.branches[-1] and not tree.cut
        yield ("└─ " if is_last else "├─ ") + _label(branch.snapshot)
        yield from (("   " if is_last else "│  ") + line for line in _lines(branch))
    if tree.cut:
        yield "└─ and more"


def _label(snapshot: Snapshot) -> str:
    return f"{snapshot.id[: output.SHORT_ID]}  {title(snapshot)}  ({state_name(snapshot.state)})"
