"""What a caller asks for, and what it gets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from snapreg._common.parts import PART_OF_LABEL
from snapreg._datasets import wholes
from snapreg._datasets.building import Recipe
from snapreg._datasets.directory import Directory
from snapreg._datasets.existing import get_existing
from snapreg._rpc.client import RegistryClient
from snapreg._storage.base import Root
from snapreg.errors import InvalidArgument
from snapreg.v1.resources_pb2 import Snapshot


@dataclass(frozen=True)
class Plan:
    """A dataset in parts.

    Attributes:
        count: How many parts it has.
        part: Gives the recipe for an index. Its name and labels are replaced.
        name, labels: For the whole.
        describe: Takes the parts, and gives the fields to add to the whole.
        check: Takes each index and part in order, before a stream gives it, and raises if it does
            not fit those before it. Reusing a whole does not call it.
        key: Gives the whole's key, which must change whenever any part's would. By default it is
            made from the parts' keys.
        portable: For an executor. Gives a picklable function that makes that part's recipe again,
            key included, in another process.
    """

    count: int
    part: Callable[[int], Recipe]
    name: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    describe: Callable[[Sequence[Directory]], Snapshot] = lambda parts: Snapshot()
    check: Callable[[int, Directory], None] = lambda index, part: None
    key: Callable[[], str] | None = None
    portable: Callable[[int], Callable[[], Recipe]] | None = None


@dataclass(frozen=True)
class Whole:
    """The pin of `directory` keeps the parts too. Their snapshots come with their file lists."""

    directory: Directory
    parts: list[Directory]

    def release(self) -> None:
        for directory in (self.directory, *self.parts):  # a part may have a local copy
            directory.release()


def load(registry: RegistryClient, root: Root, graph_hash: str) -> Whole:
    """A whole that this job could not build."""
    directory = get_existing(registry, root, graph_hash)
    if not wholes.is_whole(directory.snapshot):
        directory.release()
        raise InvalidArgument(f"snapshot {directory.snapshot.id} is not a dataset in parts")
    return Whole(directory, parts_of(directory))


def parts_of(whole: Directory) -> list[Directory]:
    """Takes a directory that this process got from the registry."""
    assert whole._source
    root, parts = whole._source[1], []
    for snapshot in wholes.read(root, whole.snapshot):
        snapshot.labels[PART_OF_LABEL] = whole.snapshot.name
        parts.append(part := Directory(root.locate(snapshot.path)))
        part.snapshot, part._source = snapshot, whole._source
    return parts
