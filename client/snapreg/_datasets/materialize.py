"""`materialize`: one job builds a dataset's files, and the others reuse them."""

from collections.abc import Callable, Mapping

from snapreg._common.misses import PART_LABEL
from snapreg._datasets.building import Recipe
from snapreg._datasets.gathering import OnUnavailable, gather
from snapreg._rpc.operations import Operations
from snapreg._rpc.steps import Plan
from snapreg._storage.paths import StrPath
from snapreg._storage.roots import open_root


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
    where = open_root(root)
    recipe = Recipe(key, build, name, labels or {})
    (snapshot,) = yield from gather(ops, where, [recipe], timeout, on_unavailable)
    return where.locate(snapshot.path)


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
    where = open_root(root)
    recipes = [
        Recipe(key, build, name, with_part_label(labels, index))
        for index, (key, build) in enumerate(builds.items())
    ]
    snapshots = yield from gather(ops, where, recipes, timeout, on_unavailable)
    return {key: where.locate(s.path) for key, s in zip(builds, snapshots, strict=True)}


def with_part_label(labels: Mapping[str, str] | None, index: int) -> dict[str, str]:
    return {PART_LABEL: str(index), **(labels or {})}
