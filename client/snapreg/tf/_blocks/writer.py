"""Write a dataset to a directory.

A plain Python loop takes the blocks from TensorFlow, so errors propagate, the write can stop
between any two blocks, and only a few are in memory at once.
"""

import hashlib
import uuid
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

import tensorflow as tf

from snapreg.errors import Unstorable
from snapreg.tf import _private as private
from snapreg.tf._blocks import storage
from snapreg.tf._blocks.manifest import Manifest, describe
from snapreg.tf._blocks.packing import pack
from snapreg.tf._blocks.storable import check_storable

# Also the local disk that writing to a URL needs.
_FILE_BYTES = 256 << 20


@dataclass(frozen=True)
class Written:
    """What a write stored. Equal elements with an equal spec give an equal `digest`."""

    num_elements: int
    digest: str
    dtypes: list[int]


def write(
    dataset: Any,
    directory: str,
    *,
    compression: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Written:
    """Store all of `dataset` in `directory`, an empty local directory or fsspec URL.

    `compression` is None or "gzip". `progress` is called after each block with the elements and
    the uncompressed bytes so far; an exception from it stops the write. After any exception the
    directory has no manifest, so `read` refuses it.
    """
    codec = (compression or "").upper()
    if codec not in ("", "GZIP"):
        raise ValueError(f'compression must be None or "gzip", not {compression!r}.')
    check_storable(dataset)

    write_id = uuid.uuid4().hex
    digest = hashlib.sha256()
    files: list[dict[str, Any]] = []
    num_elements = num_bytes = 0
    with closing(_blocks(dataset)) as blocks:  # stops the pipeline on an exception
        for first in blocks:
            name = f"{len(files):05d}.tfrecord"
            full_at = num_bytes + _FILE_BYTES
            with storage.record_writer(storage.locate(directory, name), codec) as writer:
                for index, (rows, checksum, records) in enumerate(chain([first], blocks)):
                    writer.write(f"{write_id}/{name} {index} {checksum}")
                    for record in records:
                        writer.write(record)
                    digest.update(f"{checksum}\n".encode())
                    num_elements += rows
                    num_bytes += sum(map(len, records))
                    if progress:
                        progress(num_elements, num_bytes)
                    if num_bytes >= full_at:
                        break
            files.append({"name": name, "blocks": index + 1})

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
    return Written(num_elements, digest.hexdigest(), private.runtime_dtypes(spec))


def _blocks(dataset: Any) -> Generator[tuple[int, int, list[bytes]], None, None]:
    # A fixed prefetch: without one, TensorFlow adds its own, which may grow to half of RAM.
    for rows, checksum, records in pack(dataset).prefetch(2):
        if count := int(rows):  # a large element leaves blocks of blanks behind it
            yield count, int(checksum), [record.numpy() for record in records]
