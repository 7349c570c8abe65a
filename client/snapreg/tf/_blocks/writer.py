"""Write a dataset to a directory.

A plain Python loop takes the blocks from TensorFlow, so errors propagate, the write can stop
between any two blocks, and only a few are in memory at once.
"""

import hashlib
import os
import uuid
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

import tensorflow as tf

from snapreg._datasets.background import Task
from snapreg._storage.permissions import fsync
from snapreg.errors import Unstorable
from snapreg.tf import _private as private
from snapreg.tf._blocks.manifest import Manifest, describe
from snapreg.tf._blocks.packing import pack
from snapreg.tf._blocks.records import FRAME_BYTES
from snapreg.tf._blocks.storable import check_storable

_FILE_BYTES = 256 << 20
# A compressed file is read whole, since it cannot be entered in the middle.
_COMPRESSED_FILE_BYTES = 16 << 20
_FLUSH_BYTES = 8 << 20


@dataclass(frozen=True)
class Written:
    """What a write stored. Equal elements with an equal spec give an equal `digest`."""

    num_elements: int
    digest: str


def check_compression(compression: str | None) -> str:
    """Its name as TensorFlow spells it."""
    codec = (compression or "").upper()
    if codec not in ("", "GZIP"):
        raise ValueError(f'compression must be None or "gzip", not {compression!r}.')
    return codec


def write(
    dataset: Any,
    directory: str,
    *,
    compression: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    optimize: bool = True,
) -> Written:
    """Store all of `dataset` in `directory`, an empty local directory.

    `compression` is None or "gzip". `progress` is called after each block with the elements and
    the uncompressed bytes so far; an exception from it stops the write. After any exception the
    directory has no manifest, so `read` refuses it. Without `optimize`, tf.data skips its default
    optimizations: the pipeline starts sooner, but may run more slowly.
    """
    codec = check_compression(compression)
    check_storable(dataset)

    # The fastest level: the writer compresses on one thread while other jobs wait for it.
    options = tf.io.TFRecordOptions(codec, compression_level=1)
    write_id = uuid.uuid4().hex
    digest = hashlib.sha256()
    files: list[dict[str, Any]] = []
    num_elements = num_bytes = 0
    # Closing the blocks stops the pipeline on an exception.
    with closing(_blocks(dataset, optimize)) as blocks, closing(_Flusher()) as flusher:
        for first in blocks:
            name = f"{len(files):05d}.tfrecord"
            full_at = num_bytes + (_COMPRESSED_FILE_BYTES if codec else _FILE_BYTES)
            file: dict[str, Any] = {"name": name, "rows": [], "bytes": []}
            with tf.io.TFRecordWriter(path := os.path.join(directory, name), options) as writer:
                for index, (rows, checksum, records) in enumerate(chain([first], blocks)):
                    block = [f"{write_id}/{name} {index} {checksum}".encode(), *records]
                    for record in block:
                        writer.write(record)
                    file["rows"].append(rows)
                    file["bytes"].append(sum(len(record) + FRAME_BYTES for record in block))
                    digest.update(f"{checksum}\n".encode())
                    num_elements += rows
                    num_bytes += sum(map(len, records))
                    flusher.wrote(path, num_bytes)
                    if progress:
                        progress(num_elements, num_bytes)
                    if num_bytes >= full_at:
                        break
            files.append(file | {"blocks": index + 1})

    promised = int(dataset.cardinality())
    if promised not in (num_elements, tf.data.UNKNOWN_CARDINALITY):
        raise Unstorable(
            f"The dataset's cardinality is {promised}, but it gave {num_elements} elements. "
            "Check that its input files are whole."
        )
    spec = dataset.element_spec
    Manifest(write_id, codec, num_elements, digest.hexdigest(), files, **describe(spec)).save(
        directory
    )
    return Written(num_elements, digest.hexdigest())


class _Flusher:
    """Keeps the disk busy during a write, so that little is left for the flush that ends it."""

    def __init__(self) -> None:
        self._flush: Task | None = None
        self._due_at = _FLUSH_BYTES

    def wrote(self, path: str, total_bytes: int) -> None:
        if total_bytes >= self._due_at and not (self._flush and self._flush.is_running):
            self.close()
            self._due_at = total_bytes + _FLUSH_BYTES
            self._flush = Task(lambda: fsync(path))

    def close(self) -> None:
        if self._flush:
            self._flush.join()  # the system reports a failed write only once


def _packed(optimize: bool, dataset: Any) -> Any:
    # A fixed prefetch: without one, TensorFlow adds its own, which may grow to half of RAM.
    packed = pack(dataset).prefetch(2)
    if optimize:
        return packed
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    return packed.with_options(options)


def _blocks(dataset: Any, optimize: bool) -> Generator[tuple[int, int, list[bytes]]]:
    flat = private.with_spec(dataset, private.components(dataset.element_spec))
    for rows, checksum, records in private.apply_traced(_packed, flat, optimize):
        if count := int(rows):  # a large element leaves blocks of blanks behind it
            yield count, int(checksum), [record.numpy() for record in records]
