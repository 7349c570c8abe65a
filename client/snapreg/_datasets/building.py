"""Builds one snapshot into a directory of its own."""

import os
import secrets
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from snapreg._datasets import layout, progress
from snapreg._keys.keys import Key
from snapreg._rpc.client import Claim, RegistryClient
from snapreg._storage.roots import Root
from snapreg.errors import InputsChanged, LeaseLost, Misuse
from snapreg.v1.resources_pb2 import Progress, Snapshot

_FINALIZED_FIELDS = ("record", "uri", "path", "files", "features", "format", "content_digest")


@dataclass(frozen=True)
class Recipe:
    key: str
    build: Callable[[str], object]
    name: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    # Takes what `build` returned, and gives the fields to add to the snapshot.
    describe: Callable[[Any], Snapshot] = lambda built: Snapshot()

    @property
    def title(self) -> str:
        return repr(self.name or self.key[:16])


def build(root: Root, recipe: Recipe, claim: Claim) -> Snapshot:
    """Returns the snapshot as its directory describes it, ready to finalize."""

    def report(done: Progress) -> None:
        claim.report_progress(done.elements, total=done.total_elements, bytes=done.bytes)

    snapshot = Snapshot(path=layout.data_of(claim.snapshot))
    snapshot.MergeFrom(claim.snapshot)
    snapshot.uri = f"{root.uri}/{snapshot.path}"
    try:
        snapshot.MergeFrom(_run(claim._client, root, recipe, snapshot.path, report))
        snapshot.files.extend(root.seal(snapshot.path))
        layout.describe(root, snapshot)
    except Exception as error:
        if claim._attempt.inherited:  # the build forked, and this is the child
            raise
        _discard(root, layout.directory_of(snapshot))  # the disk may be full
        # Collection may remove the directory of a job that stalled and was taken over.
        if not isinstance(error, LeaseLost | InputsChanged) and (
            claim._client._run(claim._attempt.check_lost())
        ):
            raise LeaseLost(
                f"the claim on {recipe.title} was lost, and then its build failed: {error!r}"
            ) from error
        raise
    return snapshot


def finalize(root: Root, built: Snapshot, claim: Claim, outage_timeout: float) -> bool:
    """False if another snapshot had finalized the key, and so must be used instead."""
    fields = {name: getattr(built, name) for name in _FINALIZED_FIELDS}
    if built.HasField("metadata"):
        fields["metadata"] = built.metadata
    try:
        answer = claim.finalize(timeout=outage_timeout, **fields)
    except LeaseLost:
        _discard(root, layout.directory_of(built))
        raise
    if won := answer.id == built.id:
        layout.mark(root, answer)
    return won


def build_unregistered(registry: RegistryClient, root: Root, recipe: Recipe) -> Snapshot:
    """A copy for this process alone, which goes when it exits."""
    path = layout.UNREGISTERED + secrets.token_hex(8)
    # Unlike atexit, this runs only in the process that registered it, a pool's worker too.
    from multiprocessing.util import Finalize

    Finalize(None, _discard, (root, path), exitpriority=0)
    snapshot = _run(registry, root, recipe, path, lambda done: None)
    snapshot.path = path
    return snapshot


def _run(
    registry: RegistryClient,
    root: Root,
    recipe: Recipe,
    path: str,
    report: Callable[[Progress], None],
) -> Snapshot:
    def show(done: Progress) -> None:
        display.show(f"building {recipe.title}", done)
        report(done)

    root.make_directory(path)
    with closing(progress.Display()) as display, progress.reporting_to(show):
        show(Progress())
        builder = os.getpid()
        built = registry._finish(recipe.build(root.locate(path)))
    if os.getpid() != builder:
        raise Misuse(
            "a process that was forked during a build must exit, not return from the build"
        )
    if isinstance(built, Generator):
        raise TypeError("a build must do its work when called, so it cannot be a generator")
    if isinstance(recipe.key, Key):
        recipe.key.check_inputs()
    return recipe.describe(built)


def _discard(root: Root, path: str) -> None:
    with suppress(OSError):  # `snapreg gc` takes what is left
        root.remove(path)
