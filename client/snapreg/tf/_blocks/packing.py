"""Gather elements into blocks of bounded size, inside TensorFlow.

tf.data can batch by count but not by bytes. So an element whose size varies takes as many slots
of a batch as its bytes need: the first holds it, and the others are blanks that are dropped
afterwards. Block boundaries thus depend on the elements alone.

The constants here decide the boundaries and so the content digest: they are part of the format.
"""

from typing import Any

import tensorflow as tf

from snapreg.tf import _private as private
from snapreg.tf._blocks.columns import Column, columns_of, split

# A serialized tensor must stay below 2 GiB, and one element shares its block with others.
MAX_ELEMENT_BYTES = 2_000_000_000
TOO_LARGE = "An element is larger than 2 GB, the most that can be stored. Split it up."

MAX_ROWS = 512
_BLOCK_BYTES = 1 << 20
_VARYING_BLOCK_BYTES = 4 << 20


def pack(dataset: Any) -> Any:
    """A dataset of blocks: (number of elements, checksum, a serialized tensor for each column)."""
    spec = private.components(dataset.element_spec)
    dataset = private.with_spec(dataset, spec)
    columns = columns_of(spec)
    fixed_bytes = max(1, sum(column.least_row_bytes for column in columns))

    if all(column.row_dtype != tf.string for column in columns):
        rows = min(MAX_ROWS, max(1, _BLOCK_BYTES // fixed_bytes))
        return private.map_inline(dataset.batch(rows), _serialize)

    slot_bytes = max(fixed_bytes, _VARYING_BLOCK_BYTES // MAX_ROWS)
    slots = private.map_inline(dataset, _slots, spec, slot_bytes)
    batches = private.unbatch(slots).batch(max(1, _VARYING_BLOCK_BYTES // slot_bytes))
    return private.map_inline(batches, _serialize_occupied)


def checksum(fingerprints: Any) -> Any:
    """A block's checksum as an int64, from the `tf.fingerprint` of each serialized column."""
    joined = tf.fingerprint(tf.reshape(fingerprints, [1, -1]))
    return tf.squeeze(tf.bitcast(joined, tf.int64))


def _slots(spec: Any, slot_bytes: int, *element: Any) -> tuple[Any, ...]:
    columns, tensors = columns_of(spec), split(spec, element)
    size = tf.add_n(
        [
            _bytes(tensor)
            for column, tensor in zip(columns, tensors, strict=True)
            if column.row_dtype == tf.string
        ]
    )
    # Serializing a larger tensor would abort the process.
    fits = tf.raw_ops.Assert(condition=size <= MAX_ELEMENT_BYTES, data=[TOO_LARGE])
    with tf.control_dependencies([fits]):
        count = tf.cast(tf.truncatediv(size, tf.constant(slot_bytes, tf.int64)), tf.int32) + 1
        rows = [
            tensor if column.stacked else tf.io.serialize_tensor(tensor)
            for column, tensor in zip(columns, tensors, strict=True)
        ]
    occupied = tf.one_hot(0, count, dtype=tf.int32)

    def spread(column: Column, row: Any) -> Any:
        blank = tf.zeros(column.row_shape, column.row_dtype)
        if column.row_dtype == tf.string and not column.row_shape:  # one copy instead of two
            return tf.one_hot(0, count, row, blank)
        return tf.gather(tf.stack([blank, row]), occupied)

    return occupied, *map(spread, columns, rows, strict=False)


def _bytes(tensor: Any) -> Any:
    if tensor.dtype != tf.string:
        return tf.size(tensor, tf.int64) * tensor.dtype.size
    lengths = tf.cast(tf.strings.length(tensor), tf.int64)
    # Each string costs a few bytes even when it is empty.
    return lengths if tensor.shape.rank == 0 else tf.reduce_sum(lengths + 8)


def _serialize_occupied(occupied: Any, *slots: Any) -> tuple[Any, ...]:
    kept = tf.reshape(tf.where(occupied), [-1])
    return _serialize(*[tf.gather(column, kept) for column in slots])


def _serialize(*columns: Any) -> tuple[Any, ...]:
    records = tuple(tf.io.serialize_tensor(column) for column in columns)
    fingerprints = [tf.fingerprint(tf.reshape(record, [1])) for record in records]
    return tf.shape(columns[0])[0], checksum(fingerprints), records
