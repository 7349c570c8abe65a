"""Registers many snapshots, so that one which is refused does not stop the rest."""

from collections.abc import Iterator, Sequence

from snapreg._common import limits
from snapreg._common.states import state_name
from snapreg._datasets.findings import Finding
from snapreg._rpc.client import RegistryClient
from snapreg.errors import AlreadyExists, InvalidArgument
from snapreg.v1 import resources_pb2 as pb


def register(registry: RegistryClient, snapshots: Sequence[pb.Snapshot]) -> list[Finding]:
    """In the order given, which decides who wins a key."""
    return [finding for batch in _batches(snapshots) for finding in _register(registry, batch)]


def finding_for(stored: pb.Snapshot, uri: str, outcome: str) -> Finding:
    """`outcome` is for a snapshot that is in good standing."""
    if stored.state == pb.SNAPSHOT_STATE_WRITING:
        return Finding.about(stored, "unfinished", uri, "never offered for reuse")
    if stored.state == pb.SNAPSHOT_STATE_FINALIZED:
        return Finding.about(stored, outcome, uri)
    if stored.state == pb.SNAPSHOT_STATE_DUPLICATE:
        return Finding.about(stored, outcome, uri, "a duplicate: another snapshot has its key")
    return Finding.about(stored, "left", uri, f"{state_name(stored.state)}: {stored.reason}")


def _batches(snapshots: Sequence[pb.Snapshot]) -> Iterator[list[pb.Snapshot]]:
    batch: list[pb.Snapshot] = []
    size = 0
    for snapshot in snapshots:
        if batch and (len(batch) == limits.BATCH or size > limits.PAGE_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(snapshot)
        size += snapshot.ByteSize()
    if batch:
        yield batch


def _register(registry: RegistryClient, batch: list[pb.Snapshot]) -> list[Finding]:
    try:
        answers = registry.register_many(batch)
    except (InvalidArgument, AlreadyExists) as error:
        if half := len(batch) // 2:
            return _register(registry, batch[:half]) + _register(registry, batch[half:])
        return [Finding("damaged", batch[0].uri, f"the registry refused it: {error}")]
    pairs = zip(answers, batch, strict=True)
    return [finding_for(stored, given.uri, "imported") for stored, given in pairs]
