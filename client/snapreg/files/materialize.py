"""`materialize`: one job builds a dataset's files, and the others reuse them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from snapreg.core.operations import Operations
from snapreg.core.steps import Plan
from snapreg.misses import PART_LABEL

if TYPE_CHECKING:
    from snapreg.files.gathering import OnUnavailable
    from snapreg.files.sources import StrPath

_Order = tuple[str, Callable[[str], object], str, Mapping[str, str]]  # a Recipe's fields


def materialize(
    ops: Operations,
    key: str,
    root: StrPath,
    build: Callable[[str], object],
    *,
    name: str = "",
    labels: Mapping[str, str] | None = None,
    timeout: float | None = None,
    on_unavailable: OnUnavailable = "raise",
) -> Plan[str]:
    """The directory that holds `key`'s files. Of the jobs that ask, one runs `build(directory)`.

    `root` is a path or an fsspec URL. `timeout` bounds the wait for other jobs, not the build.
    With `on_unavailable="compute"`, a job that cannot reach the registry builds its own copy.
    """
    orders = [(key, build, name, labels or {})]
    return (yield from _paths(ops, root, orders, timeout, on_unavailable))[key]


def materialize_many(
    ops: Operations,
    builds: Mapping[str, Callable[[str], object]],
    root: StrPath,
    *,
    name: str = "",
    labels: Mapping[str, str] | None = None,
    timeout: float | None = None,
    on_unavailable: OnUnavailable = "raise",
) -> Plan[dict[str, str]]:
    """`materialize` for each key. Jobs divide the missing keys among themselves."""
    orders = [
        (key, build, name, with_part_label(labels, index))
        for index, (key, build) in enumerate(builds.items())
    ]
    return (yield from _paths(ops, root, orders, timeout, on_unavailable))


def _paths(
    ops: Operations,
    root: StrPath,
    orders: Sequence[_Order],
    timeout: float | None,
    on_unavailable: OnUnavailable,
) -> Plan[dict[str, str]]:
    # Imported here, so that a job that only looks snapshots up starts sooner.
    from snapreg.files.building import Recipe
    from snapreg.files.gathering import gather
    from snapreg.files.roots import open_root

    where, recipes = open_root(root), [Recipe(*order) for order in orders]
    snapshots = yield from gather(ops, where, recipes, timeout, on_unavailable)
    return {r.key: where.locate(s.path) for r, s in zip(recipes, snapshots, strict=True)}


def with_part_label(labels: Mapping[str, str] | None, index: int) -> dict[str, str]:
    return {PART_LABEL: str(index), **(labels or {})}
