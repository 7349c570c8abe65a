"""The name on the last stage of a snapshot's reader, by which any later graph knows it."""

import uuid
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

Split = Literal["files", "elements", "chosen"]


class Mark(NamedTuple):
    digest: str  # of the elements
    size: int | None  # their number, if workers can be given even shares of them
    split: Split  # how tf.distribute splits the original, or that its user chose a policy
    snapshots: Mapping[str, str]  # their ids, by URI


_marks: dict[str, Callable[[], Mark]] = {}


def new_name(mark: Callable[[], Mark]) -> str:
    """`mark` may wait, for a snapshot that is still being built."""
    _marks[name := f"snapreg_{uuid.uuid4().hex}"] = mark
    return name


def find(name: str) -> Mark | None:
    return _marks[name]() if name in _marks else None
