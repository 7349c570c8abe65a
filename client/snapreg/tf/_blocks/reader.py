"""Read directories of blocks back as one dataset.

Its stages show in users' iterator checkpoints, so adding or removing one breaks those. Every
job traces its functions, at a cost for each op, so they use raw ops where those are fewer.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from snapreg._storage.base import Root
from snapreg.tf import _private as private
from snapreg.tf import _sharding as sharding
from snapreg.tf._blocks import records
from snapreg.tf._blocks.columns import Column, columns_of, join
from snapreg.tf._blocks.extents import NUMBERS, TEXTS, Extent
from snapreg.tf._blocks.index import DTYPES, Index
from snapreg.tf._blocks.packing import checksum

FETCHES_AT_ONCE = 3


def read(
    directories: Sequence[Root],
    element_spec: Any = None,
    original: sharding.Original = sharding.UNKNOWN,
) -> Any:
    """The elements of `directories`, in list order, as a tf.data.Dataset.

    The parts must share one element spec. Give it as `element_spec` to get your own namedtuple
    classes and dict order. A missing or damaged manifest raises Damaged here. Damage to a data
    file raises a `tf.errors.OpError` during iteration, before any wrong element is given out.
    """
    if not directories:
        raise ValueError("Give a list of one or more directories.")
    index = Index.of(directories, element_spec)
    blocks = private.flat_map(
        sharding.worker_position(),
        share,
        private.components(index.spec),
        is_remote(directories[0]),
        # Files whose blocks have no recorded sizes are large, and are fetched whole.
        FETCHES_AT_ONCE if index.has_sizes else 1,
        captured=tuple(map(tf.constant, index.arrays(), DTYPES, strict=False)),
    )
    counted = tf.data.experimental.assert_cardinality(index.count)
    identity = index.identity()
    return sharding.mark(elements(blocks, index.spec).apply(counted), original, lambda: identity)


def is_remote(directory: Root) -> bool:
    return directory.local_path("") is None


def elements(blocks: Any, spec: Any) -> Any:
    dataset = private.unbatch(blocks.prefetch(2))
    if not all(column.stacked for column in columns_of(spec)):
        dataset = private.map_inline(dataset, _element, private.components(spec))
    return private.with_spec(dataset, spec)


def share(spec: Any, remote: bool, at_once: int, position: Any, *index: Any) -> Any:
    """The parsed blocks that hold one worker's elements. A lone worker gets them all."""
    starts, texts, numbers = index
    texts, numbers = tf.reshape(texts, [-1, TEXTS]), tf.reshape(numbers, [-1, NUMBERS])
    worker, workers = sharding.worker_and_count(position)
    span = starts[-1] * tf.stack([worker, worker + 1]) // workers
    begin, end = tf.unstack(span)
    *_, first, blocks = tf.unstack(numbers, axis=1)
    wanted = tf.where((_at(starts, first + blocks) > begin) & (_at(starts, first) < end))
    mine = tuple(tf.gather_nd(table, wanted) for table in (texts, numbers))

    rows = tf.maximum(span - tf.expand_dims(starts, 1), 0)  # of each block, those to keep
    fetched = private.map_at_once(
        tf.data.Dataset.from_tensor_slices(mine),
        _blocks,
        remote,
        1 + len(columns_of(spec)),
        calls=at_once if remote else min(at_once, 2),  # a local read takes a core
        captured=(rows,),
    )
    return private.map_inline(private.unbatch(fetched), _parse, spec)


def _at(table: Any, indices: Any) -> Any:
    return tf.raw_ops.Gather(params=table, indices=indices)


def _blocks(remote: bool, width: int, texts: Any, numbers: Any, rows: Any) -> tuple[Any, ...]:
    """For each block: its file, how its header starts, the wanted rows, its records."""
    extent = Extent(*tf.unstack(texts), *tf.unstack(numbers))
    each = tf.range(extent.blocks)
    found = (records.remote if remote else records.local)(extent, extent.blocks * width)
    return (
        tf.fill([extent.blocks], extent.location),
        tf.strings.join([extent.stamp, tf.as_string(extent.block_in_file + each)], " "),
        _at(rows, extent.block_in_dataset + each),
        tf.reshape(found, [-1, width]),
    )


def _parse(spec: Any, location: Any, stamp: Any, rows: Any, block: Any) -> tuple[Any, ...]:
    header, *columns = tf.unstack(block)
    found = checksum(tf.fingerprint(block)[1:])
    whole = tf.raw_ops.Assert(
        condition=tf.equal(header, tf.strings.join([stamp, tf.as_string(found)], " ")),
        data=[
            "A snapshot file is damaged or cannot be read. Run `snapreg verify ROOT --deep`, "
            "so that the next job rebuilds what is damaged.",
            location,
        ],
    )
    (begin, end), step = tf.split(rows, 2), tf.constant([1], tf.int64)

    def parse(column: Column, record: Any) -> Any:
        tensor = tf.io.parse_tensor(record, column.row_dtype)
        kept = tf.raw_ops.StridedSlice(input=tensor, begin=begin, end=end, strides=step)
        return tf.ensure_shape(kept, [None, *column.row_shape])

    with tf.control_dependencies([whole]):
        return tuple(map(parse, columns_of(spec), columns, strict=True))


def _element(spec: Any, *rows: Any) -> tuple[Any, ...]:
    tensors = [
        row if column.stacked else tf.io.parse_tensor(row, column.dtype)
        for column, row in zip(columns_of(spec), rows, strict=True)
    ]
    return join(spec, tensors)
