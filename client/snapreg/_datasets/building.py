"""Builds one snapshot into a directory of its own, and seals it."""

import os
import secrets
from asyncio import CancelledError
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from snapreg._datasets import layout, progress, recorded, reuse
from snapreg._datasets.links import LinkedInputs
from snapreg._keys.hf_cache import without_datasets_cache
from snapreg._keys.keys import as_key
from snapreg._keys.reads import Read, Recording
from snapreg._keys.watching import stand_apart
from snapreg._keys.workers import reaching_workers
from snapreg._rpc.client import Claim, RegistryClient
from snapreg._storage import open_files
from snapreg._storage.base import LinkPolicy, Root
from snapreg._storage.sealing import has_links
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


class Build:
    """One attempt under a claim: `run`, and then `finish`. A failure leaves no directory."""

    def __init__(self, root: Root, recipe: Recipe, claim: Claim) -> None:
        self._root, self._recipe, self._claim = root, recipe, claim
        self._links = LinkedInputs(claim._client, root, claim.snapshot.volume)
        self.snapshot = Snapshot(path=layout.data_of(claim.snapshot))
        self.snapshot.MergeFrom(claim.snapshot)

    def run(self) -> None:
        """All that depends on the state of the process, or on files outside the directory."""

        def report(done: Progress) -> None:
            self._claim.report_progress(done.elements, total=done.total_elements, bytes=done.bytes)

        self._output = _Output(self._root, self.snapshot, self._links.may_stay)
        with self._tidying():
            self._reads = self._output.make(self._claim._client, self._recipe, report)

    def finish(self, timeout: float) -> bool:
        """False if another snapshot had finalized the key, and so must be used instead.

        Any thread may call it.
        """
        with stand_apart():  # an upload is no input of another thread's build
            self._write()
            won = self._finalize(timeout)
        self._links.close()  # but a job that goes on without the registry keeps its inputs
        return won

    def _write(self) -> None:
        root, built = self._root, self.snapshot
        with self._tidying():
            self._output.seal()
            if self._reads is not None:
                recorded.write(root, built, [*self._reads, *self._recipe.reads])
            built.inputs[:] = dict.fromkeys([*built.inputs, *self._recipe.inputs, *self._links.ids])
            layout.describe(root, built)  # its flush of the directory covers `data` too
            if self._claim._attempt.given_up:  # its task was cancelled while this thread went on
                raise CancelledError

    def _finalize(self, timeout: float) -> bool:
        built = self.snapshot
        fields = {name: getattr(built, name) for name in _FINALIZED_FIELDS}
        if built.HasField("metadata"):
            fields["metadata"] = built.metadata
        try:
            answer = self._claim.finalize(timeout=timeout, **fields)
        except (LeaseLost, WrongState) as error:
            self._links.close()
            _discard(self._root, layout.directory_of(built))
            if isinstance(error, WrongState) and built.inputs:
                message = f"An input was invalidated ({error}). Run the job again."
                self._claim.abort(message)  # not as a failure: a waiter may hold a newer input
                raise InputsChanged(message) from None
            raise
        if won := answer.id == built.id:
            reuse.mark_complete(self._root, answer)
        return won

    @contextmanager
    def _tidying(self) -> Iterator[None]:
        attempt = self._claim._attempt
        try:
            yield
        except BaseException as error:
            if attempt.inherited:  # the build forked, and this is the child
                raise
            self._links.close()
            if not isinstance(error, Exception | CancelledError):
                raise
            _discard(self._root, layout.directory_of(self.snapshot))  # the disk may be full
            # Collection may remove the directory of a job that stalled and was taken over.
            explained = isinstance(error, LeaseLost | InputsChanged | CancelledError)
            if not explained and self._claim._client._run(attempt.check_lost()):
                raise LeaseLost(
                    f"the claim on {self._recipe.title} was lost, and then its build failed: "
                    f"{error!r}"
                ) from error
            raise


def build_unregistered(registry: RegistryClient, root: Root, recipe: Recipe) -> Snapshot:
    """A copy for this process alone, which goes when it exits."""
    from multiprocessing.util import Finalize

    snapshot = Snapshot(path=layout.UNREGISTERED + secrets.token_hex(8))
    # Unlike atexit, this runs only in the process that registered it, a pool's worker too.
    Finalize(None, _discard, (root, snapshot.path), exitpriority=0)
    output = _Output(root, snapshot, lambda target: False)
    output.make(registry, recipe, lambda done: None)
    output.seal()
    return snapshot


class _Output:
    """Files on their way to a snapshot's path. It fills in the rest of that snapshot."""

    def __init__(self, root: Root, snapshot: Snapshot, may_stay: LinkPolicy) -> None:
        self._root, self._snapshot, self._may_stay = root, snapshot, may_stay
        self._unsealed: tuple[str, ExitStack] | None = None  # the workspace, and its clean-up

    def make(
        self, registry: RegistryClient, recipe: Recipe, report: Callable[[Progress], None]
    ) -> list[Read] | None:
        """Returns any recorded reads."""
        root, snapshot = self._root, self._snapshot
        with ExitStack() as stack:
            workspace = stack.enter_context(root.workspace(snapshot.path, direct=recipe.direct))
            recording = Recording(as_key(recipe.key), workspace, recorded.shared_memo(root))
            built = _call(registry, recipe, workspace, recording, report)
            # Sealing copies what a link leads to, which must be checked after that as any input.
            if links := has_links(workspace):
                self._store(workspace, self._may_stay)
            reads = recording.finish()
            snapshot.inputs.extend(recording.inputs)
            snapshot.uri = f"{root.uri}/{snapshot.path}"
            snapshot.MergeFrom(recipe.describe(built))
            if not links:
                self._unsealed = workspace, stack.pop_all()
        return reads

    def seal(self) -> None:
        if self._unsealed:
            workspace, stack = self._unsealed
            with stack:
                self._store(workspace, None)
        snapshot = self._snapshot
        snapshot.content_digest = snapshot.content_digest or layout.content_digest(snapshot.files)

    def _store(self, workspace: str, may_stay: LinkPolicy | None) -> None:
        with stand_apart():
            self._snapshot.files.extend(self._root.seal(self._snapshot.path, workspace, may_stay))


def _call(
    registry: RegistryClient,
    recipe: Recipe,
    workspace: str,
    recording: Recording,
    report: Callable[[Progress], None],
) -> object:
    """Calls the user's code."""

    def show(done: Progress) -> None:
        display.show(doing, done)
        report(done)

    doing = f"downloading {recipe.downloads!r}" if recipe.downloads else f"building {recipe.title}"
    builder = os.getpid()
    with closing(progress.Display()) as display, progress.reporting_to(show):
        show(Progress())
        with without_datasets_cache(), reaching_workers(), recording.watch():
            built = registry._finish(recipe.build(workspace))
    if os.getpid() != builder:
        raise Misuse("a process that was forked during a build must exit, not return from it")
    if isinstance(built, Generator | AsyncGenerator):
        raise TypeError("a build must do its work when called, so it cannot be a generator")
    open_files.flush_within(workspace)
    report(Progress())  # or a long upload would look like a build that has stalled
    return built


def _discard(root: Root, path: str) -> None:
    with suppress(OSError):  # `snapreg gc` takes what is left
        root.remove(path)
