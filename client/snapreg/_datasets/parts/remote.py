"""Has an executor's worker get one part. It claims, builds and seals as any job does."""

from collections.abc import Callable
from dataclasses import replace

from snapreg._common import limits
from snapreg._common.misses import PART_LABEL, differing
from snapreg._common.parts import PART_OF_LABEL, PLAN_LABEL
from snapreg._datasets.building import Recipe
from snapreg._datasets.getting import Getter
from snapreg._rpc.client import RegistryClient
from snapreg._storage.base import Root
from snapreg.errors import Busy, InputsChanged

_SUFFIX = " (part)"


def as_part(recipe: Recipe, name: str, plan: str, index: int) -> Recipe:
    """Under a name of its own, so that a list of the whole's versions holds no parts."""
    short = name.encode()[: limits.KEY_BYTES - len(_SUFFIX)].decode(errors="ignore")
    labels = {PART_LABEL: str(index), PART_OF_LABEL: name, PLAN_LABEL: plan}
    return replace(recipe, name=short and short + _SUFFIX, labels=labels, lists_files=False)


def work(
    registry: RegistryClient,
    root: Root,
    make: Callable[[], Recipe],
    expected: tuple[str, dict[str, str]],
    name: str,
    plan: str,
    index: int,
) -> bool:
    """False if another job is building it. `expected` is the caller's key and its ingredients."""
    recipe = as_part(make(), name, plan, index)
    key, ingredients = expected
    if recipe.key != key:
        here = getattr(recipe.key, "ingredients", {})
        raise InputsChanged(
            f"The executor's worker differs from this job in {differing(here, ingredients)}. "
            "Give it the same code, files, libraries and working directory."
        )
    getter = Getter(registry, root, 0, "raise")
    getter.narrator.has_explained = True  # by the job that sent it
    try:
        getter.get(recipe, 0).release()
    except Busy:
        return False
    return True
