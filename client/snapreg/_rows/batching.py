"""Gathers rows into batches, a window of many batches at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from snapreg._common.parallel import each, each_if_slow
from snapreg._rows import fields
from snapreg._rows.files import Chunk, Part
from snapreg._storage.base import Root

Take = Callable[[slice], Any]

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

    def __init__(self, parts: Sequence[Part], ends: Sequence[int], root: Root) -> None:
        self._parts, self._ends, self._root = parts, ends, root
        self._schema: pa.Schema | None = None  # of the first `_unified` parts
        self._unified = 0
        self._known: set[int] = set()  # the parts whose chunks are listed below
        self._chunks: list[Chunk] = []
        self._starts = np.zeros(0, np.int64)
        self._views: dict[str, list[Callable[[int], Any]]] = {}

    def batches(self, rows: np.ndarray, size: int) -> Iterator[dict[str, Any]]:
        self._open(rows)
        chunks = np.searchsorted(self._starts, rows, "right") - 1
        rows = rows - self._starts[chunks]
        groups = _Groups(self._chunks, chunks, rows)
        columns = {
            name: groups.dense(name) or groups.sliced(name) or groups.one_by_one(views)
            for name, views in self._views.items()
        }
        for start in range(0, len(rows), size):
            span = slice(start, start + size)
            yield {name: column(span) for name, column in columns.items()}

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
            self._chunks += map(self._typed, chunks)
        self._starts = np.array(starts)
        self._views = {
            name: [chunk.columns[name].view for chunk in self._chunks]
            for name in self._chunks[0].columns
        }

    def _typed(self, chunk: Chunk) -> Chunk:
        """Lists of numbers come as arrays. Only other chunks can tell whether empty ones are."""
        if not chunk.has_empty_lists:
            return chunk
        new = self._parts[self._unified :]
        for schema in each_if_slow(lambda part: part.schema(self._root), new):
            if schema is not None:
                self._schema = fields.unify_schemas(self._schema, schema)
        self._unified += len(new)
        return chunk.conformed(self._schema)


class _Groups:
    """A window's rows by chunk. Each method gives a way to take a column's batches, or None."""

    def __init__(self, chunks: list[Chunk], numbers: np.ndarray, rows: np.ndarray) -> None:
        self._numbers, self._rows = numbers, rows
        order = np.argsort(numbers.astype(np.min_scalar_type(len(chunks))), kind="stable")
        numbers, rows = numbers[order], rows[order]
        cuts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(rows)]
        spans = pairwise(cuts) if len(rows) >= _GROUP * (len(cuts) - 1) else ()
        self._groups = [(chunks[numbers[a]].columns, rows[a:b]) for a, b in spans]
        self._is_sorted = bool((self._numbers == numbers).all())
        self._back = np.empty_like(order)
        self._back[order] = np.arange(len(order))

    def dense(self, name: str) -> Take | None:
        """Small values of one shape, for the whole window at once."""
        taken: list[np.ndarray] = []
        for columns, rows in self._groups:
            array = columns[name].dense()
            if array is None or array[:1].nbytes > _DENSE_BYTES:
                return None
            taken.append(array.take(rows, 0))
        if len({array.shape[1:] for array in taken}) != 1:
            return None
        return self._in_order(taken).__getitem__

    def sliced(self, name: str) -> Take | None:
        wholes, starts, stops = [], [], []
        for columns, rows in self._groups:
            if not (slices := columns[name].slices):
                return None
            whole, ends = slices
            wholes += [whole] * len(rows)
            starts.append(ends.take(rows))
            stops.append(ends.take(rows + 1))
        if not wholes:
            return None
        of = wholes if self._is_sorted else [*map(wholes.__getitem__, self._back.tolist())]
        first, last = self._in_order(starts).tolist(), self._in_order(stops).tolist()
        return lambda span: collate(
            [whole[a:b] for whole, a, b in zip(of[span], first[span], last[span], strict=True)]
        )

    def one_by_one(self, views: list[Callable[[int], Any]]) -> Take:
        numbers, rows = self._lists
        return lambda span: collate(
            [views[number](row) for number, row in zip(numbers[span], rows[span], strict=True)]
        )

    @cached_property
    def _lists(self) -> tuple[list[int], list[int]]:
        return self._numbers.tolist(), self._rows.tolist()

    def _in_order(self, arrays: list[np.ndarray]) -> np.ndarray:
        joined = np.concatenate(arrays, dtype=arrays[0].dtype)
        return joined if self._is_sorted else joined.take(self._back, 0)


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
