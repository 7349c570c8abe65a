"""Builds one snapshot into a directory of its own, and seals it."""

import os
import secrets
from asyncio import CancelledError
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from snapreg._datasets import layout, progress, recorded, reuse
from snapreg._datasets.links import LinkedInputs
from snapreg._keys.hf_cache import without_datasets_cache
from snapreg._keys.keys import as_key
from snapreg._keys.reads import Read, Recording
from snapreg._keys.workers import reaching_workers
from snapreg._rpc.client import Claim, RegistryClient
from snapreg._storage.base import LinkPolicy, Root
from snapreg.errors import InputsChanged, LeaseLost, Misuse, WrongState
from snapreg.v1.resources_pb2 import Progress, Snapshot

_FINALIZED_FIELDS = (
    "record",
    "uri",
    "path",
    "files",
    "features",
    "format",
    "content_digest",
    "inputs",
)


@dataclass(frozen=True)
class Recipe:
    key: str
    build: Callable[[str], object]
    name: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    # Takes what `build` returned, and gives the fields to add to the snapshot.
    describe: Callable[[Any], Snapshot] = lambda built: Snapshot()
    inputs: Sequence[str] = ()  # the ids of the snapshots that it is made from
    direct: bool = False  # under a URL, `build` gets the URL itself
    lists_files: bool = True  # its reader might, and so must not be shown files added later
    reuse_only: bool = False
    rebuild: bool = False  # retire what was built before this run asked
    reads: Sequence[Read] = ()  # what others read to make its data, as a whole's parts did
    downloads: str = ""  # if it only copies a snapshot to this machine, that one's name

    @property
    def is_rebuild(self) -> bool:
        """A reuse would never call the cached function within it that asks for one."""
        return self.rebuild or getattr(self.key, "reaches_rebuild", False)

    @property
    def title(self) -> str:
        return repr(self.name or self.key[:16])


def build(root: Root, recipe: Recipe, claim: Claim, links: LinkedInputs) -> Snapshot:
    """Returns the snapshot as its directory describes it, ready to finalize."""

    def report(done: Progress) -> None:
        claim.report_progress(done.elements, total=done.total_elements, bytes=done.bytes)

    registry = claim._client
    snapshot = Snapshot(path=layout.data_of(claim.snapshot))
    snapshot.MergeFrom(claim.snapshot)
    try:
        reads = _run(registry, root, recipe, snapshot, report, links.may_stay)
        if reads is not None:
            recorded.write(root, snapshot, [*reads, *recipe.reads])
        snapshot.inputs[:] = dict.fromkeys([*snapshot.inputs, *recipe.inputs, *links.ids])
        layout.describe(root, snapshot)  # its flush of the directory covers `data` too
        if claim._attempt.given_up:  # its task was cancelled while this thread went on
            raise CancelledError
    except (Exception, CancelledError) as error:
        if claim._attempt.inherited:  # the build forked, and this is the child
            raise
        _discard(root, layout.directory_of(snapshot))  # the disk may be full
        # Collection may remove the directory of a job that stalled and was taken over.
        explained = isinstance(error, LeaseLost | InputsChanged | CancelledError)
        if not explained and registry._run(claim._attempt.check_lost()):
            raise LeaseLost(
                f"the claim on {recipe.title} was lost, and then its build failed: {error!r}"
            ) from error
        raise
    return snapshot


def finalize(root: Root, built: Snapshot, claim: Claim, timeout: float) -> bool:
    """False if another snapshot had finalized the key, and so must be used instead."""
    fields = {name: getattr(built, name) for name in _FINALIZED_FIELDS}
    if built.HasField("metadata"):
        fields["metadata"] = built.metadata
    try:
        answer = claim.finalize(timeout=timeout, **fields)
    except (LeaseLost, WrongState) as error:
        _discard(root, layout.directory_of(built))
        if isinstance(error, WrongState) and built.inputs:
            raise InputsChanged(f"An input was invalidated ({error}). Run the job again.") from None
        raise
    if won := answer.id == built.id:
        reuse.mark_complete(root, answer)
    return won


def build_unregistered(registry: RegistryClient, root: Root, recipe: Recipe) -> Snapshot:
    """A copy for this process alone, which goes when it exits."""
    from multiprocessing.util import Finalize

    snapshot = Snapshot(path=layout.UNREGISTERED + secrets.token_hex(8))
    # Unlike atexit, this runs only in the process that registered it, a pool's worker too.
    Finalize(None, _discard, (root, snapshot.path), exitpriority=0)
    _run(registry, root, recipe, snapshot, lambda done: None, lambda target: False)
    return snapshot


def _run(
    registry: RegistryClient,
    root: Root,
    recipe: Recipe,
    snapshot: Snapshot,
    report: Callable[[Progress], None],
    may_stay: LinkPolicy,
) -> list[Read] | None:
    """Builds into the snapshot's path, and fills in the rest of it. Returns any recorded reads."""

    def show(done: Progress) -> None:
        display.show(doing, done)
        report(done)

    doing = f"downloading {recipe.downloads!r}" if recipe.downloads else f"building {recipe.title}"
    builder = os.getpid()
    with root.workspace(snapshot.path, direct=recipe.direct) as workspace:
        recording = Recording(as_key(recipe.key), workspace, recorded.shared_memo(root))
        with closing(progress.Display()) as display, progress.reporting_to(show):
            show(Progress())
            with without_datasets_cache(), reaching_workers(), recording.watch():
                built = registry._finish(recipe.build(workspace))
        if os.getpid() != builder:
            raise Misuse("a process that was forked during a build must exit, not return from it")
        if isinstance(built, Generator | AsyncGenerator):
            raise TypeError("a build must do its work when called, so it cannot be a generator")
        report(Progress())  # or a long upload would look like a build that has stalled
        snapshot.files.extend(root.seal(snapshot.path, workspace, may_stay))
    # After sealing, which may itself have copied an input that the build linked to.
    reads = recording.finish()
    snapshot.inputs.extend(recording.inputs)
    snapshot.uri = f"{root.uri}/{snapshot.path}"
    snapshot.content_digest = layout.content_digest(snapshot.files)
    snapshot.MergeFrom(recipe.describe(built))
    return reads


def _discard(root: Root, path: str) -> None:
    with suppress(OSError):  # `snapreg gc` takes what is left
        root.remove(path)
