"""Read directories of blocks back as one dataset.

Its stages show in users' iterator checkpoints, so adding or removing one breaks those.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from snapreg._storage.base import Root
from snapreg.tf import _private as private
from snapreg.tf import _sharding as sharding
from snapreg.tf._blocks import records
from snapreg.tf._blocks.columns import columns_of, join
from snapreg.tf._blocks.extents import Extent
from snapreg.tf._blocks.index import DTYPES, Index
from snapreg.tf._blocks.packing import checksum

DOWNLOADS_AHEAD = 3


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
        # Files whose blocks have no recorded sizes are large, and are downloaded whole.
        DOWNLOADS_AHEAD if index.has_sizes else 1,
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


def share(spec: Any, remote: bool, ahead: int, position: Any, starts: Any, *fields: Any) -> Any:
    """The parsed blocks that hold one worker's elements. A lone worker gets them all."""
    worker, workers = sharding.worker_and_count(position)
    begin, end = starts[-1] * worker // workers, starts[-1] * (worker + 1) // workers
    table = Extent(*fields)
    first = tf.gather(starts, table.block_in_dataset)
    beyond = tf.gather(starts, table.block_in_dataset + table.blocks)
    wanted = tf.reshape(tf.where((beyond > begin) & (first < end)), [-1])
    mine = tf.data.Dataset.from_tensor_slices(tuple(tf.gather(field, wanted) for field in table))

    if remote:
        mine = private.map_inline(mine, records.start_download).prefetch(ahead)
    width = 1 + len(columns_of(spec))
    bounds = tf.maximum(begin - starts, 0), tf.maximum(end - starts, 0)
    fetched = private.map_inline(mine, _blocks, remote, width, captured=bounds)
    return private.map_inline(private.unbatch(fetched.prefetch(1)), _parse, spec)


def _blocks(remote: bool, width: int, *tensors: Any) -> tuple[Any, ...]:
    """For each block: its file, how its header starts, the wanted rows, its records."""
    *fields, begins, ends = tensors
    extent = Extent(*fields)
    each = tf.range(extent.blocks)
    found = (records.remote if remote else records.local)(extent, extent.blocks * width)
    return (
        tf.fill([extent.blocks], extent.location),
        tf.strings.join([extent.stamp, tf.as_string(extent.block_in_file + each)], " "),
        tf.gather(begins, extent.block_in_dataset + each),
        tf.gather(ends, extent.block_in_dataset + each),
        tf.reshape(found, [-1, width]),
    )


def _parse(
    spec: Any, location: Any, stamp: Any, begin: Any, end: Any, block: Any
) -> tuple[Any, ...]:
    header, *columns = tf.unstack(block)
    whole = tf.raw_ops.Assert(
        condition=tf.equal(header, tf.strings.join([stamp, tf.as_string(checksum(columns))], " ")),
        data=[
            "A snapshot file is damaged or cannot be read. Run `snapreg verify ROOT --deep`, "
            "so that the next job rebuilds what is damaged.",
            location,
        ],
    )
    with tf.control_dependencies([whole]):
        return tuple(
            tf.ensure_shape(
                tf.io.parse_tensor(record, column.row_dtype), [None, *column.row_shape]
            )[begin:end]
            for column, record in zip(columns_of(spec), columns, strict=True)
        )


def _element(spec: Any, *rows: Any) -> tuple[Any, ...]:
    tensors = [
        row if column.stacked else tf.io.parse_tensor(row, column.dtype)
        for column, row in zip(columns_of(spec), rows, strict=True)
    ]
    return join(spec, tensors)
