"""What `snapreg.rows` returns."""

import operator
import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, SupportsIndex

from snapreg._datasets import parts
from snapreg._datasets.directory import Directory
from snapreg._rpc.client import RegistryClient
from snapreg._storage.base import Root
from snapreg.errors import InvalidArgument
from snapreg.v1.resources_pb2 import Snapshot

if TYPE_CHECKING:
    from snapreg._rows.files import Part

_ALL = 2**63


class Rows:
    """A sequence of dicts, read from Arrow files. It is a PyTorch dataset and a Grain source.

    Threads may share it. It is pinned until `release` is called or its client closes. A pickled
    copy holds no data and no pin, so keep the original while copies are read.

    With `stream=True`, whatever needs a row that is not built yet waits for it, and raises what
    the build raised. Its length, shuffling and pickling wait for all rows.
    """

    def __init__(
        self, registry: RegistryClient, root: Root, source: parts.Whole | parts.Stream
    ) -> None:
        self._registry, self._root = registry, root
        self._source: parts.Whole | parts.Stream | None = source
        self._parts: list[Part] = []
        self._ends: list[int] = []
        self._whole: Directory | None = None  # set once all parts are listed
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork copies a held one

    @property
    def snapshot(self) -> Snapshot:
        """The registry's entry for the whole. Its `inputs` are the parts."""
        return self.__snapreg_key__().snapshot

    def __len__(self) -> int:
        return self._available(_ALL)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        """A row as it was given. Its arrays are copies."""
        try:
            row = operator.index(index)
        except TypeError:
            raise TypeError(
                f"rows[i] takes one row's number, not a {type(index).__name__}. For columns or "
                "slices, use rows.to_arrow() or snapreg.hf.load(rows)."
            ) from None
        if row < 0:
            row += len(self)
        if not 0 <= row < self._available(row + 1):
            raise IndexError(f"there is no row {index} among {len(self):,}")
        part = self._parts[number := bisect_right(self._ends, row)]
        row -= self._ends[number] - part.rows
        starts, chunks = part.opened or part.open()
        number = bisect_right(starts, row) - 1
        found: dict[str, Any] = chunks[number].row(row - starts[number])
        return found

    def __iter__(self) -> Iterator[dict[str, Any]]:
        done = number = 0
        while done < self._available(done + 1):
            for chunk in self._parts[number].open()[1]:
                yield from map(chunk.row, range(len(chunk.batch)))
            done, number = self._ends[number], number + 1

    def batches(
        self,
        size: int,
        seed: int | None = None,
        epoch: int = 0,
        rank: int = 0,
        world_size: int = 1,
        start: int = 0,
    ) -> Iterator[dict[str, Any]]:
        """One epoch's batches for one rank, each a dict of columns.

        A column is one array where its values' shapes agree. Otherwise it is a list, in which
        arrays and bytes are read-only views. Every rank gets the same number of batches, and no
        row comes twice. The last may be short, and up to `world_size - 1` rows may be left out.

        Args:
            size: Rows in each batch of each rank.
            seed, epoch: With a seed, the order is a permutation that these two decide.
            rank, world_size: Which of how many processes this is.
            start: How many of the epoch's rows all ranks together have taken already. It grows
                by `size * world_size` with each step, and holds at any other size or world size.

        Returns:
            An iterator.
        """
        size, epoch, rank, world_size, start = map(
            operator.index, (size, epoch, rank, world_size, start)
        )
        if size < 1:
            raise InvalidArgument("size: must be at least 1")
        if not 0 <= rank < world_size:
            raise InvalidArgument(f"rank: must be at least 0, and below world_size ({world_size})")
        if start < 0:
            raise InvalidArgument("start: must not be negative")
        seed = None if seed is None else operator.index(seed)

        def generate() -> Iterator[dict[str, Any]]:
            from snapreg._rows import batching, shuffling

            order: Callable[[Any], Any] = (
                (lambda rows: rows)
                if seed is None
                else shuffling.permutation(len(self), seed, epoch)
            )
            gatherer = batching.Gatherer(self._parts, self._ends, self._root)
            for positions, rows in batching.shares(self._available, size, rank, world_size, start):
                yield from gatherer.batches(order(positions), rows)

        return generate()

    def to_arrow(self) -> Any:
        """Gives all rows, and copies none.

        Returns:
            A `pyarrow.Table`. An array with other than one dimension is its `data` and `shape`.
        """
        import pyarrow as pa

        from snapreg._rows import batching, fields

        self._available(_ALL)
        batching.open_all(self._parts)
        batches = [chunk.batch for part in self._parts for chunk in part.open()[1]]
        schema = None
        for batch in batches:
            schema = fields.unify_schemas(schema, batch.schema)
        columns = [
            pa.chunked_array([fields.conform(batch[c.name], c) for batch in batches], c.type)
            for c in schema or ()
        ]
        return pa.Table.from_arrays(columns, schema=schema or pa.schema([]))

    def release(self) -> None:
        """Stops a stream's build after the part in hand, and lets `snapreg gc` take the rows."""
        if self._source:
            self._source.release()
        for part in self._parts:
            if isinstance(part.directory, Directory):
                part.directory.release()

    def __repr__(self) -> str:
        """The same wherever the rows are the same, since Grain compares it on restoring."""
        if not self._whole:
            return "<snapreg.Rows, being built>"
        return f"<snapreg.Rows: {len(self):,} rows, {self.snapshot.content_digest[:16]}>"

    def __snapreg_key__(self) -> Directory:
        self._available(_ALL)
        assert self._whole
        return self._whole

    def __getstate__(self) -> dict[str, Any]:
        self._available(_ALL)
        state: dict[str, Any] = vars(self) | {"_source": None, "_locks": {}}
        return state | {"_registry": None} if self._root.local_path("") else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for part in self._parts:
            if isinstance(part.directory, Directory):
                part.directory._source = self._registry._session, self._root

    def _available(self, wanted: int) -> int:
        """Waits for that many rows, or for the end. Returns how many there are so far."""
        ends = self._ends
        while not self._whole and (not ends or ends[-1] < wanted):
            try:
                self._take_next()
            except (IndexError, StopIteration) as error:  # a loop would take these for the end
                raise RuntimeError(f"building the rows raised {error!r}") from error
        return ends[-1] if ends else 0

    def _take_next(self) -> None:
        from snapreg._rows.files import Part

        source, number = self._source, len(self._ends)
        if isinstance(source, parts.Stream):
            if not (directory := source.part(number)):
                source = source.whole()
            new = [directory] if directory else []
        else:
            assert source
            new = source.parts[number:]
        if isinstance(source, parts.Whole):
            parts.check_agreement(self._registry, source.directory.snapshot)
        is_local = self._root.local_path("") is not None
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if len(self._ends) == number:  # or another thread was first
                for directory in new:
                    self._parts[len(self._ends) :] = [part := Part(directory, is_local=is_local)]
                    self._ends.append(part.rows + (self._ends[-1] if self._ends else 0))
                if isinstance(source, parts.Whole):
                    self._whole = source.directory
