"""Gathers rows into batches, a window of many batches at a time."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from snapreg._common.parallel import each
from snapreg._rows.files import Chunk, Part

WINDOW = 8192  # rows

_GROUP = 12  # with this many rows from each chunk, gathering by NumPy beats a loop
_DENSE_BYTES = 1024  # larger values are copied once, batch by batch


def shares(
    available: Callable[[int], int], size: int, rank: int, world_size: int, start: int
) -> Iterator[tuple[np.ndarray, int]]:
    """A rank's positions in an epoch, in windows, each with its batch size.

    `available` waits for that many rows or the end, and says how many there are.
    """
    step = size * world_size
    while steps := min(max(0, available(start + step) - start) // step, -(-WINDOW // size)):
        firsts = start + rank * size + step * np.arange(steps)
        yield (firsts[:, None] + np.arange(size)).ravel(), size
        start += step * steps
    # Every rank gets a share of the rest, or none does, so that no collective hangs.
    if (left := available(start + step) - start) >= world_size:
        first, last = (start + left * each // world_size for each in (rank, rank + 1))
        yield np.arange(first, last), last - first


class Gatherer:
    """`parts` and their `ends` may grow."""

    def __init__(self, parts: Sequence[Part], ends: Sequence[int]) -> None:
        self._parts, self._ends = parts, ends
        self._known: set[int] = set()  # the parts whose chunks are listed below
        self._chunks: list[Chunk] = []
        self._starts = np.zeros(0, np.int64)
        self._views: dict[str, list[Callable[[int], Any]]] = {}

    def batches(self, rows: np.ndarray, size: int) -> Iterator[dict[str, Any]]:
        self._open(rows)
        chunks = np.searchsorted(self._starts, rows, "right") - 1
        rows = rows - self._starts[chunks]
        dense = self._gather_dense(chunks, rows)
        chunk_list, row_list = chunks.tolist(), rows.tolist()
        for start in range(0, len(rows), size):
            batch, span = {}, slice(start, start + size)
            for name, views in self._views.items():
                if name in dense:
                    batch[name] = dense[name][span]
                else:
                    pairs = zip(chunk_list[span], row_list[span], strict=True)
                    batch[name] = collate([views[chunk](row) for chunk, row in pairs])
            yield batch

    def _open(self, rows: np.ndarray) -> None:
        if len(self._known) == len(self._parts):
            return
        ends = self._ends[:]
        wanted = np.flatnonzero(np.bincount(np.searchsorted(ends, rows, "right"))).tolist()
        if self._known.issuperset(wanted):
            return
        open_all([self._parts[index] for index in wanted])
        # A pass in order never comes back to a part, and need not list it any longer.
        is_in_order = bool((np.diff(rows) > 0).all())
        self._known = {*wanted} if is_in_order else {*wanted, *self._known}
        starts, self._chunks = [], []
        for index in sorted(self._known):
            within, chunks = self._parts[index].open()
            starts += [ends[index] - self._parts[index].rows + start for start in within]
            self._chunks += chunks
        self._starts = np.array(starts)
        self._views = {
            name: [chunk.columns[name].view for chunk in self._chunks]
            for name in self._chunks[0].columns
        }

    def _gather_dense(self, chunks: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The columns that are worth gathering for the whole window at once."""
        names = [
            name
            for name, column in self._chunks[chunks[0]].columns.items()
            if (array := column.dense()) is not None and array[:1].nbytes <= _DENSE_BYTES
        ]
        if not names:
            return {}
        order = np.argsort(chunks.astype(np.min_scalar_type(len(self._chunks))), kind="stable")
        chunks, rows = chunks[order], rows[order]
        cuts = [0, *(np.flatnonzero(np.diff(chunks)) + 1).tolist(), len(rows)]
        if len(rows) < _GROUP * (len(cuts) - 1):
            return {}
        groups = [(self._chunks[chunks[a]].columns, rows[a:b]) for a, b in pairwise(cuts)]
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        found = {}
        for name in names:
            arrays = [(columns[name].dense(), within) for columns, within in groups]
            taken = [array.take(within, 0) for array, within in arrays if array is not None]
            if len(taken) == len(groups) and len({array.shape[1:] for array in taken}) == 1:
                found[name] = np.concatenate(taken, dtype=taken[0].dtype).take(back, 0)
        return found


def open_all(parts: Sequence[Part]) -> None:
    """Under a URL, several are downloaded at a time."""
    remote = {p.directory: p for p in parts if not p.opened and type(p.directory) is not str}
    each(lambda directory: remote[directory].open(), [*remote], 8)


def collate(values: list[Any]) -> Any:
    """One array where the shapes agree, and a dict of columns for dicts. Else the list itself."""
    first, kind = values[0], type(values[0])
    if kind is np.ndarray:
        shape = first.shape
        for value in values:
            if type(value) is not kind or value.shape != shape:
                return values
        return np.array(values, first.dtype)
    if (kind is dict or isinstance(first, np.generic)) and len({*map(type, values)}) == 1:
        if kind is dict:
            return {name: collate([value[name] for value in values]) for name in first}
        return np.array(values, first.dtype)
    return values
