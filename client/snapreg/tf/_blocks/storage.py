"""TFRecord files in a local directory or behind an fsspec URL.

TensorFlow's own builds reach few remote stores, so it is only ever given local paths.
"""

import os
import struct
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from snapreg.errors import Damaged

_RECORD_START = struct.Struct("<Q4x")  # the length, and its CRC
_RECORD_END_BYTES = 4  # the data's CRC
_MAX_RECORD_BYTES = 2**31


def is_url(location: str) -> bool:
    return "://" in location


def locate(directory: str, name: str) -> str:
    """A file of a directory, as an absolute path if it is local and as a URL if not."""
    if is_url(directory):
        filesystem, path = url_to_fs(directory)
        if not isinstance(filesystem, LocalFileSystem):
            return f"{directory.rstrip('/')}/{name}"
        directory = path
    return os.path.join(os.path.abspath(directory), name)


def open_file(location: str, mode: str, compression: str | None = None) -> Any:
    filesystem, path = url_to_fs(location) if is_url(location) else (LocalFileSystem(), location)
    # A listing cached before another job wrote the file would hide it.
    filesystem.invalidate_cache(path)
    return filesystem.open(path, mode, compression=compression)


@contextmanager
def record_writer(location: str, compression: str) -> Iterator[Any]:
    """A TFRecordWriter. A remote file is staged on local disk and uploaded once it is whole."""
    if is_url(location):
        with tempfile.TemporaryDirectory(prefix="snapreg-") as staging:
            staged = os.path.join(staging, "blocks")
            with record_writer(staged, compression) as writer:
                yield writer
            filesystem, path = url_to_fs(location)
            filesystem.put_file(staged, path)
    else:
        # The fastest level: the writer compresses on one thread while other jobs wait for it.
        options = tf.io.TFRecordOptions(compression, compression_level=1)
        with tf.io.TFRecordWriter(location, options) as writer:
            yield writer


def local_records(path: Any, compression: Any) -> Any:
    # Records are large, so a buffer would only add a copy.
    return tf.data.TFRecordDataset(path, compression, buffer_size=0)


def streamed_records(location: Any, compression: Any) -> Any:
    """Like `local_records`, through fsspec. CRCs are skipped: blocks have their own checksums."""
    records = tf.data.Dataset.from_generator(
        lambda *file: _without_blocking(_stream(*file)),
        args=(location, compression),
        output_signature=tf.TensorSpec([], tf.string),
    )
    return records.filter(lambda record: tf.strings.length(record) > 0)


def _without_blocking(records: Iterator[bytes]) -> Iterator[bytes]:
    """The records, with an empty one whenever the next is slow to come.

    Destroying a tf.data iterator waits for the running callback. Python's garbage collector may
    do that on fsspec's I/O thread, so a callback that waited for that thread would never return.
    """
    pool = ThreadPoolExecutor(1)
    try:
        while True:
            fetch = pool.submit(lambda: next(records, None))
            while not wait([fetch], timeout=0.1).done:
                yield b""
            if (record := fetch.result()) is None:
                return
            yield record
    finally:
        pool.shutdown(wait=False)


def _stream(location: bytes, compression: bytes) -> Iterator[bytes]:
    with open_file(location.decode(), "rb", compression.decode().lower() or None) as file:
        while len(start := file.read(_RECORD_START.size)) == _RECORD_START.size:
            (length,) = _RECORD_START.unpack(start)
            if length > _MAX_RECORD_BYTES:
                raise Damaged(f"{location.decode()} is damaged: a record's length is impossible.")
            yield file.read(length)
            file.read(_RECORD_END_BYTES)
