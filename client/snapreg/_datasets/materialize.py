"""`materialize`: datasets whose key and build the caller brings."""

from collections.abc import Callable, Mapping

from snapreg._common.misses import PART_LABEL
from snapreg._datasets.building import Recipe
from snapreg._datasets.directory import Directory, OnUnavailable
from snapreg._datasets.getting import get_all
from snapreg._rpc.client import RegistryClient
from snapreg._storage.paths import StrPath
from snapreg._storage.roots import StorageOptions, open_root


def one(
    registry: RegistryClient,
    key: str,
    root: StrPath,
    build: Callable[[str], object],
    name: str,
    labels: Mapping[str, str] | None,
    timeout: float | None,
    on_unavailable: OnUnavailable,
    direct: bool,
    storage_options: StorageOptions,
    rebuild: bool,
) -> Directory:
    recipe = Recipe(key, build, name, labels or {}, direct=direct, rebuild=rebuild)
    return get_all(registry, open_root(root, storage_options), [recipe], timeout, on_unavailable)[0]


def many(
    registry: RegistryClient,
    builds: Mapping[str, Callable[[str], object]],
    root: StrPath,
    name: str,
    labels: Mapping[str, str] | None,
    timeout: float | None,
    on_unavailable: OnUnavailable,
    direct: bool,
    storage_options: StorageOptions,
    rebuild: bool,
) -> dict[str, Directory]:
    recipes = [
        Recipe(key, build, name, with_part_label(labels, index), direct=direct, rebuild=rebuild)
        for index, (key, build) in enumerate(builds.items())
    ]
    directories = get_all(
        registry, open_root(root, storage_options), recipes, timeout, on_unavailable
    )
    return dict(zip(builds, directories, strict=True))


def with_part_label(labels: Mapping[str, str] | None, index: int) -> dict[str, str]:
    return {PART_LABEL: str(index), **(labels or {})}
