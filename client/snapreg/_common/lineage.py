"""Lineage as trees of a size that people can read. A dataset stands for its parts."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from snapreg._common.parts import WHOLE_FORMAT
from snapreg.v1.resources_pb2 import Snapshot

BRANCHES = 50  # of one snapshot
_NODES = 200
_DEPTH = 12

# Gives a snapshot's inputs, or what was made from it. BRANCHES + 1 of them are enough.
Neighbours = Callable[[Snapshot], Sequence[Snapshot]]


@dataclass
class Node:
    snapshot: Snapshot
    branches: list[Node] = field(default_factory=list)
    cut: bool = False  # it may have more branches


def input_ids(snapshot: Snapshot) -> list[str]:
    """As many as `Neighbours` needs."""
    inputs = snapshot.parts.inputs if snapshot.format == WHOLE_FORMAT else snapshot.inputs
    return list(dict.fromkeys(inputs[: BRANCHES + 1]))


def trees(roots: Iterable[Snapshot], neighbours: Neighbours) -> list[Node]:
    """Nearest first. A snapshot branches only where first met, since inputs may form a cycle."""
    nodes = [Node(root) for root in roots]
    pending = deque((node, 0) for node in nodes)
    seen: set[str] = set()
    room = _NODES
    while pending:
        node, depth = pending.popleft()
        if node.snapshot.id in seen:
            continue
        seen.add(node.snapshot.id)
        found = neighbours(node.snapshot)
        node.branches = [Node(each) for each in found[: min(BRANCHES, room) * (depth < _DEPTH)]]
        node.cut = len(found) > len(node.branches)
        room -= len(node.branches)
        pending += ((branch, depth + 1) for branch in node.branches)
    return nodes
