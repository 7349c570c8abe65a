"""An extent's records, from a local file or through fsspec.

A record that cannot be read is blank, and so fails the reader's check, which names the file.
"""

import errno
import gzip
import struct
import threading
import zlib
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import tensorflow as tf

from snapreg._storage.base import Root
from snapreg.tf import _private as private
from snapreg.tf._blocks.extents import WHOLE_FILE, Extent

_RECORD_START = struct.Struct("<Q4x")  # the length, and its CRC
_RECORD_END_BYTES = 4  # the data's CRC
FRAME_BYTES = _RECORD_START.size + _RECORD_END_BYTES

# A graph holds only the URI of a remote directory, and so none of its credentials.
remote_directories: dict[str, Root] = {}

_POLL_SECONDS = 0.1
_MOST_DOWNLOADS = 32
_downloads: dict[tuple[Any, ...], Future[list[bytes]]] = {}
_downloads_lock = threading.Lock()


def local(extent: Extent, count: Any) -> Any:
    """A vector of `count` records."""
    # Apart, since symbolic checkpoints refuse `ignore_errors`, and tf.distribute would split the
    # reader at this file and not at `sharding.worker_position`.
    place = extent.location, extent.compression, extent.offset
    return private.only_element(_read, *place, count)[1]


def remote(extent: Extent, count: Any) -> Any:
    request = [extent.location, extent.compression, extent.offset, extent.size]
    (found,) = private.poll_python(_poll, [count, *request], [tf.string])
    return found


def _records(location: Any, compression: Any, offset: Any) -> Any:
    variant = tf.raw_ops.TFRecordDatasetV2(
        filenames=location,
        compression_type=compression,
        buffer_size=0,  # records are large, so a buffer would only add a copy
        byte_offsets=offset,
    )
    return tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))


def _read(location: Any, compression: Any, offset: Any, count: Any) -> Any:
    # Inside a function: TensorFlow cannot serialize that op, and tries to under op determinism.
    found = private.flat_map(
        tf.data.Dataset.from_tensors((location, compression, offset)), _records
    )
    # Unlike `take`, this counts failures too. A missing file would be tried for ever.
    tries = tf.data.Dataset.zip(tf.data.Dataset.range(count), found).ignore_errors(log_warning=True)
    blanks = tf.data.Dataset.from_tensors((count, "")).repeat()
    return tries.concatenate(blanks).batch(count).take(1)


def _poll(count: Any, *arguments: Any) -> Any:
    """The records, or none if they are still on their way."""
    request = tuple(np.asarray(argument).item() for argument in arguments)
    download = _find_or_start(request)
    if not wait([download], _POLL_SECONDS).done:
        return np.array([], object)
    with _downloads_lock:
        _downloads.pop(request, None)
    return np.array((download.result() + [b""] * int(count))[: int(count)], object)


def _find_or_start(request: tuple[Any, ...]) -> Future[list[bytes]]:
    with _downloads_lock:
        download = _downloads.pop(request, None)
        if download is None:
            pool = ThreadPoolExecutor(1, "snapreg-download")
            download = pool.submit(_download, *request)
            pool.shutdown(wait=False)
        _downloads[request] = download
        if len(_downloads) > _MOST_DOWNLOADS:  # the oldest was left by an iterator that is gone
            del _downloads[next(iter(_downloads))]
        return download


def _download(location: bytes, compression: bytes, offset: int, size: int) -> list[bytes]:
    """The records that can be read. Blocks have checksums, so CRCs are skipped."""
    uri, _, name = location.decode().rpartition("/")
    try:
        end = None if size == WHOLE_FILE else offset + size
        data = remote_directories[uri].read(name, offset, end)
        data = gzip.decompress(data) if compression else data
    except FileNotFoundError, gzip.BadGzipFile, zlib.error, EOFError:
        data = b""
    except OSError as error:
        if error.errno != errno.EINVAL:  # a range beyond the end of a file that was cut short
            raise
        data = b""
    records, at = [], 0
    while at + FRAME_BYTES <= len(data):
        (length,) = _RECORD_START.unpack_from(data, at)
        at += _RECORD_START.size
        records.append(data[at : at + length])
        at += length + _RECORD_END_BYTES
    return records
