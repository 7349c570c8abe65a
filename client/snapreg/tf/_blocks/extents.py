"""Divides a dataset's files into extents: runs of blocks that are fetched in one piece."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from snapreg._storage.base import Root
from snapreg.tf._blocks.manifest import Manifest
from snapreg.tf._blocks.packing import MAX_ROWS

WHOLE_FILE = -1

# A worker reads less than two extents beyond its share, so a small dataset gets small ones.
_LEAST_EXTENTS = 32
_LEAST_BYTES = 1 << 20
_MOST_BYTES = 8 << 20


class Extent(NamedTuple):
    """In a graph, each field is a tensor. The first `TEXTS` are strings, the others int64."""

    location: Any
    compression: Any
    stamp: Any  # how the header of each of its blocks starts
    offset: Any  # in bytes
    size: Any  # in bytes, or WHOLE_FILE
    block_in_file: Any  # the index of its first block
    block_in_dataset: Any
    blocks: Any


TEXTS = 3
NUMBERS = len(Extent._fields) - TEXTS


def extents(directories: Sequence[Root], manifests: Sequence[Manifest]) -> list[Extent]:
    """Those of all files, in order."""
    total = sum(sum(file.get("bytes", ())) for each in manifests for file in each.files)
    limit = min(_MOST_BYTES, max(_LEAST_BYTES, total // _LEAST_EXTENTS))
    found: list[Extent] = []
    blocks_before = 0
    for directory, manifest in zip(directories, manifests, strict=True):
        for file in manifest.files:
            location = directory.local_path(file["name"]) or f"{directory.uri}/{file['name']}"
            stamp = f"{manifest.id}/{file['name']}"
            can_seek = "bytes" in file and not manifest.compression
            runs = _runs(file["bytes"], limit) if can_seek else [(0, WHOLE_FILE, 0, file["blocks"])]
            for offset, size, first, blocks in runs:
                place = offset, size, first, blocks_before + first, blocks
                found.append(Extent(location, manifest.compression, stamp, *place))
            blocks_before += file["blocks"]
    return found


def block_starts(manifests: Sequence[Manifest]) -> list[int]:
    """The number of elements before each block, and then that of all.

    A block whose size is not recorded counts as full. Shares are then uneven, but still complete.
    """
    files = (file for manifest in manifests for file in manifest.files)
    rows = (n for file in files for n in file.get("rows") or [MAX_ROWS] * file["blocks"])
    return list(accumulate(rows, initial=0))


def _runs(sizes: list[int], limit: int) -> Iterator[tuple[int, int, int, int]]:
    """The offset, size, first block and number of blocks of each run."""
    offset = size = first = 0
    for end, block in enumerate(sizes, 1):
        size += block
        if size >= limit or end == len(sizes):
            yield offset, size, first, end - first
            offset, size, first = offset + size, 0, end
