"""A part's files, mapped into memory on first use. No file stays open."""

import os
from functools import cached_property
from itertools import accumulate
from typing import Any

import pyarrow as pa

from snapreg._datasets.directory import Directory
from snapreg._rows import decoding, fields
from snapreg._storage.base import Root
from snapreg.errors import Damaged
from snapreg.v1.resources_pb2 import Snapshot


class Chunk:
    """One Arrow batch."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch
        self._conformed: Chunk | None = None

    @cached_property
    def has_empty_lists(self) -> bool:
        return fields.has_empty_lists(self.batch.schema)

    def conformed(self, schema: pa.Schema) -> Chunk:
        if not self._conformed or not self._conformed.batch.schema.equals(
            schema, check_metadata=True
        ):
            self._conformed = Chunk(fields.conform_batch(self.batch, schema))
        return self._conformed

    @cached_property
    def columns(self) -> dict[str, decoding.Reader]:
        pairs = zip(self.batch.schema, self.batch.columns, strict=True)
        return {column.name: decoding.reader(column, array) for column, array in pairs}

    @cached_property
    def row(self) -> decoding.Get:
        return decoding.as_dict({name: column.value for name, column in self.columns.items()})


class Part:
    def __init__(self, directory: Directory, *, is_local: bool) -> None:
        # A plain string pickles in a few bytes, and needs no registry to be read.
        self.directory = str.__str__(directory) if is_local else directory
        self.rows = directory.snapshot.record.num_elements
        self._files = [file.path for file in directory.snapshot.files]
        self.opened: tuple[list[int], list[Chunk]] | None = None
        self._schema: pa.Schema | None = None

    def open(self) -> tuple[list[int], list[Chunk]]:
        """Where each chunk starts, and the chunks."""
        if self.opened is None:
            top = self.directory
            if isinstance(top, Directory) and self._files:
                top = top.local()
            batches = [b for name in self._files for b in _batches(os.path.join(top, name))]
            *starts, rows = accumulate(map(len, batches), initial=0)
            if rows != self.rows:
                raise Damaged(f"{top} holds {rows:,} rows, not {self.rows:,}")
            self.opened = starts, [*map(Chunk, batches)]
        return self.opened

    def schema(self, root: Root) -> pa.Schema | None:
        """It downloads nothing."""
        if self._schema is None and self._files:
            if isinstance(self.directory, Directory):
                self._schema = schema_of(root, self.directory.snapshot)
            else:
                self._schema = self.open()[1][-1].batch.schema
        return self._schema

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"opened": None, "_schema": None}


def _batches(path: str) -> list[pa.RecordBatch]:
    try:
        with pa.memory_map(os.fsencode(path)) as file:  # the mapping outlives the descriptor
            data = file.read_buffer()
        reader = pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False))
        return [reader.get_batch(index) for index in range(reader.num_record_batches)]
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise Damaged(f"{path} is missing or damaged: {error}") from error


def schema_of(root: Root, part: Snapshot) -> pa.Schema | None:
    """Reads only the start of its last file, whose schema holds those of the others."""
    if not part.files:
        return None
    path = f"{part.path}/{part.files[-1].path}"
    # After the magic word come a marker, the schema's length, and the schema.
    head = root.read(path, 0, min(8192, part.files[-1].size))
    if (end := 16 + int.from_bytes(head[12:16], "little")) > len(head):
        head = root.read(path, 0, end)
    return pa.ipc.read_schema(pa.py_buffer(head[8:end]))
