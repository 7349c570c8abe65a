"""A registry's status, arranged as the overview and `snapreg status` both show it."""

from snapreg.v1.registry_pb2 import GetStatusResponse
from snapreg.v1.resources_pb2 import Build, Snapshot, Waiter


def builds(status: GetStatusResponse) -> list[Build]:
    """Those of parts too."""
    return [*status.builds, *(build for dataset in status.datasets for build in dataset.builds)]


def waits(status: GetStatusResponse) -> list[tuple[Snapshot, Waiter]]:
    """Each waiter with the claim that it waits for, longest first."""
    pairs = [(build.snapshot, waiter) for build in builds(status) for waiter in build.waiters]
    return sorted(pairs, key=lambda pair: pair[1].began_at)
