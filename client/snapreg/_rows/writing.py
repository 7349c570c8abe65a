"""Writes one part: Arrow IPC files of batches that are small enough to gather in memory."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from snapreg._datasets.progress import report_progress
from snapreg._rows import fields
from snapreg._rows.encoding import Column, kept_tag
from snapreg._rows.fields import Mismatch

FORMAT = "snapreg-rows/1"

_BATCH_BYTES = 16 * 2**20
_SMALL_BYTES = 2**20  # Arrow batches below this are joined, since a reader pays for each
_OVERHEAD = 2048  # what holding one small batch costs, for each column


class Writer:
    """A file has one schema. So the next starts when a column that held only None gets a type."""

    def __init__(self, directory: str) -> None:
        self.rows = 0
        self._directory = directory
        self._files = self._bytes = 0
        self._file: Any = None
        self._writer: Any = None
        self._written: pa.Schema | None = None
        self._schema: pa.Schema | None = None  # of all that has come, but for `_dicts`
        self._dicts = Column()
        self._small: list[pa.RecordBatch] = []
        self._held = 0  # bytes, in either of the two

    def add(self, items: Iterable[Any]) -> None:
        """Raises `Mismatch`."""
        add, held = self._dicts.add, self._held
        for item in items:
            if type(item) is dict and item and not self._small:
                held += add(item)
            else:
                self._held = held
                self._add_other(item)
                held = self._held
            if held >= _BATCH_BYTES:
                self.flush()
                held = 0
        self._held = held
        report_progress(self.rows + len(self._dicts), bytes=self._bytes)

    def flush(self) -> None:
        if len(self._dicts):
            batch = pa.RecordBatch.from_struct_array(self._dicts.finish("")[1])
            self._schema = fields.unify_schemas(self._schema, batch.schema)
            self._write(batch)
        elif self._small:
            small, self._small = self._small, []
            for batch in pa.Table.from_batches(small).combine_chunks().to_batches():
                self._write(batch)
        self._held = 0

    def close(self) -> None:
        if self._file:
            with self._file:
                self._writer.close()
        self._file = None

    def _add_other(self, item: Any) -> None:
        if isinstance(item, pa.Table):
            for batch in item.to_batches():
                self._add_batch(batch)
        elif isinstance(item, pa.RecordBatch):
            self._add_batch(item)
        elif not isinstance(item, Mapping):
            raise Mismatch(f"is of type {type(item).__name__}. Yield dicts, or Arrow batches")
        elif not item:
            raise Mismatch("has no columns")
        else:
            if self._small:
                self.flush()
            self._held += self._dicts.add(item)

    def _add_batch(self, batch: pa.RecordBatch) -> None:
        if not batch.num_rows:
            return
        if len(set(names := batch.schema.names)) != len(names) or not names:
            raise Mismatch("needs columns, with different names")
        # A file cannot change a dictionary from one batch to the next.
        columns = [fields.without_dictionaries(column) for column in batch.columns]
        if is_small := (size := batch.nbytes) < _SMALL_BYTES:
            columns = [pa.concat_arrays([c]) for c in columns]  # a copy: it may be filled again
        pairs = zip(batch.schema, columns, strict=True)
        schema = pa.schema(fields.field(old.name, new.type, kept_tag(old)) for old, new in pairs)
        batch = pa.RecordBatch.from_arrays(columns, schema=schema)
        joins = is_small and self._small
        if not (joins and schema.equals(self._small[0].schema, check_metadata=True)):
            self.flush()
            self._schema = fields.unify_schemas(self._schema, batch.schema)
        if is_small:
            self._small.append(batch)
            self._held += size + _OVERHEAD * len(columns)
        else:
            self._write(batch)

    def _write(self, batch: pa.RecordBatch) -> None:
        schema = self._schema
        assert schema is not None
        batch = fields.conform_batch(batch, schema)
        if self._written is None or not self._written.equals(schema, check_metadata=True):
            self.close()
            path = os.path.join(self._directory, f"{self._files:05}.arrow")
            self._file = pa.OSFile(os.fsencode(path), "wb")
            self._writer = pa.ipc.new_file(self._file, schema, options=_options())
            self._files, self._written = self._files + 1, schema
        start = self._file.tell()
        self._writer.write_batch(batch)
        self.rows += batch.num_rows
        self._bytes += self._file.tell() - start
        report_progress(self.rows, bytes=self._bytes)


def _options() -> Any:
    return pa.ipc.IpcWriteOptions(allow_64bit=True, use_threads=False)
