"""What a job does around the registry's answer to a claim."""

from contextlib import suppress

from snapreg._datasets import (
    moves,
    presence,
)
from snapreg._datasets.directory import Directory
from snapreg._keys.watching import note_inputs
from snapreg._rpc.client import RegistryClient
from snapreg._rpc.retries import new_id
from snapreg._rpc.session import Pin
from snapreg._storage.base import Root
from snapreg._storage.sealed import COPY_LABEL
from snapreg.errors import Error
from snapreg.v1.registry_pb2 import UndoReuseRequest
from snapreg.v1.resources_pb2 import Snapshot


def give_back(
    registry: RegistryClient, snapshot: Snapshot, pin: Pin | None, *, reuse_only: bool
) -> None:
    """The registry gave this snapshot for reuse, and it turned out to be of no use."""
    request = UndoReuseRequest(
        snapshot_id=snapshot.id, run_id=registry.run_id, reuse_only=reuse_only, request_id=new_id()
    )
    with suppress(Error):  # only the counts would lose by it
        registry._run(registry._session.call("UndoReuse", request))
    if pin:
        pin.release()


def enter(registry: RegistryClient, root: Root, volume: str) -> None:
    """What a job does on first using a root, once the registry has answered it."""
    if presence.announce(registry, root, volume):
        with suppress(OSError):  # only `lookup` would lose by it
            moves.follow_once(registry, root, volume)


def directory(
    registry: RegistryClient,
    root: Root,
    location: str,
    snapshot: Snapshot,
    pin: Pin | None,
    for_whole: bool = False,
) -> Directory:
    directory = Directory(location)
    directory.snapshot, directory._pin, directory._source = snapshot, pin, (registry._session, root)
    snapshot.uri = f"{root.uri}/{snapshot.path}"
    if for_whole:
        return directory
    note_inputs(snapshot.labels.get(COPY_LABEL, snapshot.id))
    if snapshot.finalized_at:  # the registry has them, and they would weigh on every pickle
        snapshot.ClearField("files")
    return directory
