"""Frees space under a root: `plan` decides what can go, and `collect` deletes it."""

from datetime import timedelta

from snapreg._client import Client
from snapreg._datasets import deleting, planning
from snapreg._datasets.findings import Finding
from snapreg._datasets.planning import Plan
from snapreg._storage.paths import StrPath
from snapreg._storage.roots import StorageOptions, open_root

__all__ = ["Plan", "collect", "plan"]


def plan(
    registry: Client,
    root: StrPath,
    *,
    unused_for: timedelta | None = None,
    max_size: int | None = None,
    storage_options: StorageOptions = None,
) -> Plan:
    """Decides what can go. It deletes nothing, and a healthy snapshot goes only by a limit.

    Args:
        registry: The client to ask.
        root: A directory or an fsspec URL.
        unused_for: Also take snapshots that no job has used for this long.
        max_size: Also take the least recently used, until the rest fit in this many bytes.
        storage_options: For fsspec, if the root is a URL.

    Returns:
        The plan, whose `findings` say what would become of each directory.

    Raises:
        NotFound: It is not a snapreg root, or is not mounted.
    """
    return planning.plan(registry, open_root(root, storage_options), unused_for, max_size)


def collect(registry: Client, planned: Plan) -> list[Finding]:
    """Carries out a plan. It may run beside jobs, and may be interrupted and run again.

    Args:
        registry: The client that made the plan.
        planned: From `plan`.

    Returns:
        The plan's findings. Each "delete" has become "deleted", and each "recover" has become
        "recovered", unless it was "spared" or "failed".
    """
    return deleting.collect(registry, planned)
