"""Compares a snapshot's directory with what was recorded when it was sealed."""

import hashlib
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from snapreg._common.parallel import each, each_if_slow
from snapreg._datasets import layout, wholes
from snapreg._storage.base import UNREADABLE, Root
from snapreg._storage.cache import cache_directory
from snapreg.errors import Damaged
from snapreg.v1.resources_pb2 import File, Snapshot

# How long after a finalize its files may still be out of sight. NFS clients cache for a minute.
GRACE_SECONDS = 60.0
SAME_HOST_GRACE_SECONDS = 3.0


@dataclass
class Condition:
    """What one process saw in one place."""

    names: dict[str, bool] = field(default_factory=dict)  # beside the data: marks and views
    problem: str = ""
    altered: bool = False  # the problem is in a file's contents, so waiting will not mend it
    has_additions: bool = False
    unchecked: bool = False  # some file has no checksum that could be compared

    @property
    def retired(self) -> bool:
        return layout.RETIRED in self.names

    @property
    def intact(self) -> bool:
        """It was finalized, is whole, and nobody has retired it here."""
        return layout.COMPLETE in self.names and not self.problem


def inspect(
    root: Root, snapshot: Snapshot, *, deep: bool = False, deep_parts: bool = False
) -> Condition:
    """Looks at a snapshot that came with its file list.

    It reads only the files whose stamps have changed, or with `deep` all. Trouble in looking, such
    as a denied permission, says nothing about the files, and is raised. A dataset in parts is
    whole only if each part is.
    """
    if not layout.is_ours(snapshot):
        condition = Condition()
        if snapshot.files:
            compare(root, snapshot.path, snapshot, condition, deep=deep)
        condition.has_additions = False  # snapreg did not make it, so more files are no fault
        return condition
    directory = layout.directory_of(snapshot)
    condition = Condition(root.children(directory))
    if condition.retired:
        condition.problem, condition.altered = "it was invalidated, as its directory records", True
    elif not snapshot.files and layout.DESCRIPTION not in condition.names:
        condition.problem = "its directory is missing"
    else:
        suspect = layout.SUSPECT in condition.names
        compare(root, snapshot.path, snapshot, condition, deep=deep or suspect)
        if suspect and not condition.problem:
            with suppress(OSError):
                root.unlink(f"{directory}/{layout.SUSPECT}")
    if wholes.is_whole(snapshot) and not condition.problem:
        _inspect_parts(root, snapshot, condition, deep_parts)
    return condition


def _inspect_parts(root: Root, whole: Snapshot, condition: Condition, deep: bool) -> None:
    try:
        parts = {part.path: part for part in wholes.read(root, whole)}
    except Damaged as error:
        condition.problem, condition.altered = str(error), True
        return
    look = each if deep else each_if_slow
    conditions = look(lambda path: inspect(root, parts[path], deep=deep), [*parts])
    for path, seen in zip(parts, conditions, strict=True):
        if not seen.intact:
            problem = seen.problem or "it is not marked complete"
            condition.problem, condition.altered = f"its part {path}: {problem}", seen.altered
            return


def compare(
    root: Root, path: str, snapshot: Snapshot, condition: Condition, *, deep: bool = False
) -> None:
    """Fills in `condition` from the files at `path`, which is the snapshot's data or a view."""
    found = root.listing(path, as_reader=True)
    changed: list[tuple[File, int]] = []
    for file in snapshot.files:
        entry = found.pop(file.path, None)
        if entry is None or entry is UNREADABLE:
            entry = root.stat(f"{path}/{file.path}")
        if entry is None:
            condition.problem = f"{file.path!r} is missing"
            return
        size, stamp = entry
        if size != file.size:
            condition.problem = f"{file.path!r} has {size:,} bytes, not {file.size:,}"
            return
        if deep or stamp != file.stamp:
            changed.append((file, stamp))
    condition.has_additions = bool(found)
    if deep:
        _compare_contents(root, path, [file for file, _ in changed], condition)
    elif changed := _worth_reading(root, snapshot, changed):
        _compare_once(root, path, snapshot, changed, condition)


def _worth_reading(
    root: Root, snapshot: Snapshot, changed: list[tuple[File, int]]
) -> list[tuple[File, int]]:
    """Files sealed before 0.3 have no stamp. Such a file is suspect if newer than the seal."""
    changed = [(file, stamp) for file, stamp in changed if file.checksum]
    if not changed or changed[0][0].stamp or root.local_path("") is None:
        return changed
    _, sealed = root.stat(f"{layout.directory_of(snapshot)}/{layout.DESCRIPTION}") or UNREADABLE
    sealed = min(sealed, snapshot.finalized_at * 1000)  # a copy gives the description a new time
    return [(file, stamp) for file, stamp in changed if stamp > sealed]


def _compare_once(
    root: Root, path: str, snapshot: Snapshot, changed: list[tuple[File, int]], condition: Condition
) -> None:
    """Reads the changed files, and leaves a mark so that later jobs need not.

    Copying a root may change every stamp.
    """
    state = [path, *((file.path, file.checksum, stamp) for file, stamp in changed)]
    mark = layout.CHECKED + hashlib.sha256(ascii(state).encode()).hexdigest()[:32]
    if mark in condition.names:
        return
    with suppress(OSError):  # of a root that this user may only read
        if cache_directory("checked").joinpath(mark).exists():
            return
    settled = all(root.is_settled(stamp) for _, stamp in changed)
    _compare_contents(root, path, [file for file, _ in changed], condition)
    if settled and not condition.problem:
        ours = layout.is_ours(snapshot)
        if not (ours and layout.add_mark(root, layout.directory_of(snapshot), mark)):
            with suppress(OSError):
                cache_directory("checked").joinpath(mark).touch()


def _compare_contents(root: Root, path: str, files: Sequence[File], condition: Condition) -> None:
    checksums = {file.path: file.checksum for file in files}
    verdicts = each(lambda name: root.matches(f"{path}/{name}", checksums[name]), [*checksums], 4)
    condition.unchecked = None in verdicts
    if False in verdicts:
        condition.problem = f"{files[verdicts.index(False)].path!r} has other contents"
        condition.altered = True


def grace_left(snapshot: Snapshot, now: float) -> float:
    """How much longer the files of a snapshot just finalized may rightly be out of sight."""
    if not snapshot.HasField("writer"):
        return 0
    here = snapshot.writer.host == socket.gethostname()
    age = max(0, now - snapshot.finalized_at / 1e6)
    return max(0, (SAME_HOST_GRACE_SECONDS if here else GRACE_SECONDS) - age)
