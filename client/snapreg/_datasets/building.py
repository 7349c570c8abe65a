"""Builds one snapshot into a directory of its own."""

import atexit
import secrets
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from snapreg._datasets import layout, progress
from snapreg._keys.keys import Key
from snapreg._rpc.claims import Attempt
from snapreg._rpc.steps import Plan, work
from snapreg._storage.roots import Root
from snapreg.errors import InputsChanged, LeaseLost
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


def build(root: Root, recipe: Recipe, attempt: Attempt) -> Plan[Snapshot]:
    """Returns the snapshot as its directory describes it, ready to finalize."""

    def report(done: Progress) -> None:
        attempt.report_progress(done.elements, total=done.total_elements, bytes=done.bytes)

    snapshot = Snapshot(path=layout.data_of(attempt.snapshot))
    snapshot.MergeFrom(attempt.snapshot)
    snapshot.uri = f"{root.uri}/{snapshot.path}"
    try:
        snapshot.MergeFrom((yield from _run(root, recipe, snapshot.path, report)))
        snapshot.files.extend((yield from work(root.seal, snapshot.path)))
        yield from work(layout.describe, root, snapshot)
    except Exception as error:
        yield from work(_discard, root, layout.directory_of(snapshot))  # the disk may be full
        # Collection may remove the directory of a job that stalled and was taken over.
        if not isinstance(error, LeaseLost | InputsChanged) and (yield from attempt.check_lost()):
            raise LeaseLost(
                f"the claim on {recipe.title} was lost, and then its build failed: {error!r}"
            ) from error
        raise
    return snapshot


def finalize(root: Root, built: Snapshot, attempt: Attempt, patience: float) -> Plan[bool]:
    """False if another snapshot had finalized the key, and so must be used instead."""
    fields = {name: getattr(built, name) for name in _FINALIZED_FIELDS}
    if built.HasField("metadata"):
        fields["metadata"] = built.metadata
    try:
        answer = yield from attempt.finalize(timeout=patience, **fields)
    except LeaseLost:
        yield from work(_discard, root, layout.directory_of(built))
        raise
    if won := answer.id == built.id:
        yield from work(layout.mark, root, answer)
    return won


def build_unregistered(root: Root, recipe: Recipe) -> Plan[Snapshot]:
    """A copy for this process alone, which goes when it exits."""
    path = layout.UNREGISTERED + secrets.token_hex(8)
    atexit.register(_discard, root, path)
    snapshot = yield from _run(root, recipe, path, lambda done: None)
    snapshot.path = path
    return snapshot


def _run(
    root: Root, recipe: Recipe, path: str, report: Callable[[Progress], None]
) -> Plan[Snapshot]:
    def show(done: Progress) -> None:
        display.show(f"building {recipe.title}", done)
        report(done)

    yield from work(root.make_directory, path)
    with closing(progress.Display()) as display, progress.reporting_to(show):
        show(Progress())
        built = yield from work(recipe.build, root.locate(path))
    if isinstance(recipe.key, Key):
        yield from work(recipe.key.check_inputs)
    return recipe.describe(built)


def _discard(root: Root, path: str) -> None:
    with suppress(OSError):  # `snapreg gc` takes what is left
        root.remove(path)
