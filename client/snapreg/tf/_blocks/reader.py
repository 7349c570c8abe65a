"""Read directories of blocks back as one dataset.

Its stages show in users' iterator checkpoints, and in the hash of any pipeline built on it. Adding
or removing one breaks the first and rebuilds the second.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from snapreg.tf import _private as private
from snapreg.tf import _sharding as sharding
from snapreg.tf._blocks import storage
from snapreg.tf._blocks.columns import columns_of, join
from snapreg.tf._blocks.manifest import Manifest, describe
from snapreg.tf._blocks.packing import checksum


def read(directories: Sequence[str], element_spec: Any = None) -> Any:
    """The elements of `directories`, in list order, as a tf.data.Dataset.

    The parts must share one element spec. Give it as `element_spec` to get your own namedtuple
    classes and dict order. A missing or damaged manifest raises Damaged here. Damage to a data
    file raises a `tf.errors.OpError` during iteration, before any wrong element is given out.
    """
    if isinstance(directories, str) or not directories:
        raise ValueError("Give a list of one or more directories.")
    with ThreadPoolExecutor(16) as pool:
        manifests = list(pool.map(Manifest.load, directories))
    spec = manifests[0].spec() if element_spec is None else element_spec
    _check_specs(spec, directories, manifests)
    flat_spec = private.components(spec)
    columns = columns_of(spec)

    blocks = _blocks(directories, manifests, len(columns)).prefetch(2)
    parsed = private.map_inline(blocks, _parse, flat_spec)
    dataset = parsed.prefetch(2).unbatch()
    if not all(column.stacked for column in columns):
        dataset = private.map_inline(dataset, _element, flat_spec)
    count = sum(manifest.num_elements for manifest in manifests)
    dataset = private.with_spec(dataset, spec).apply(tf.data.experimental.assert_cardinality(count))
    return sharding.by_element(dataset)


def _check_specs(spec: Any, directories: Sequence[str], manifests: list[Manifest]) -> None:
    checked = {describe(spec)["element_spec"]}
    for directory, manifest in zip(directories, manifests, strict=True):
        # Equal specs can be encoded differently, as with another name for a namedtuple class.
        if manifest.element_spec not in checked and manifest.spec() != spec:
            raise ValueError(f"{directory} holds elements of {manifest.spec()}, not {spec}.")
        checked.add(manifest.element_spec)


def _blocks(directories: Sequence[str], manifests: list[Manifest], num_columns: int) -> Any:
    """For each block that should exist: its file, how its header should start, its records."""
    locations, compressions, stamps, counts = [], [], [], []
    for directory, manifest in zip(directories, manifests, strict=True):
        for file in manifest.files:
            locations.append(storage.locate(directory, file["name"]))
            compressions.append(manifest.compression)
            stamps.append(f"{manifest.id}/{file['name']}")
            counts.append(file["blocks"])
    remote = any(map(storage.is_url, locations))
    records_of = storage.streamed_records if remote else storage.local_records

    def blocks_of(location: Any, compression: Any, stamp: Any, count: Any) -> Any:
        whole = records_of(location, compression).batch(1 + num_columns, drop_remainder=True)
        # Bounded, or a file that cannot be opened would be tried for ever.
        found = tf.data.Dataset.zip((tf.data.Dataset.range(count), whole))
        if not remote:
            found = _log_errors(found)
        # A file that ends early or in an error runs into this blank block, which fails its check.
        blank = tf.data.Dataset.from_tensors((count, tf.fill([1 + num_columns], "")))
        file = tf.data.Dataset.from_tensors((location, stamp)).repeat(count)
        return tf.data.Dataset.zip((file, tf.data.Dataset.range(count), found.concatenate(blank)))

    texts = [tf.constant(values, tf.string) for values in (locations, compressions, stamps)]
    files = tf.data.Dataset.from_tensor_slices((*texts, tf.constant(counts, tf.int64)))
    return private.flat_map(files, blocks_of)


def _log_errors(dataset: Any) -> Any:
    """TensorFlow's error for a bad record names neither the file nor the remedy; `_parse` does."""
    # The op of `ignore_errors()` would make tuning count in the hash of a pipeline built on this.
    variant = tf.raw_ops.ExperimentalIgnoreErrorsDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        output_types=[spec.dtype for spec in dataset.element_spec],
        output_shapes=[spec.shape for spec in dataset.element_spec],
        log_warning=True,
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def _parse(spec: Any, file: Any, index: Any, found: Any) -> tuple[Any, ...]:
    (location, stamp), (_, block) = file, found
    header, *records = tf.unstack(block)
    expected = tf.strings.join([stamp, tf.as_string(index), tf.as_string(checksum(records))], " ")
    whole = tf.raw_ops.Assert(
        condition=tf.equal(header, expected),
        data=[
            "A snapshot file is damaged or cannot be read. Run `snapreg verify ROOT --deep`, "
            "so that the next job rebuilds what is damaged.",
            location,
        ],
    )
    with tf.control_dependencies([whole]):
        return tuple(
            tf.ensure_shape(tf.io.parse_tensor(record, column.row_dtype), [None, *column.row_shape])
            for column, record in zip(columns_of(spec), records, strict=True)
        )


def _element(spec: Any, *rows: Any) -> tuple[Any, ...]:
    tensors = [
        row if column.stacked else tf.io.parse_tensor(row, column.dtype)
        for column, row in zip(columns_of(spec), rows, strict=True)
    ]
    return join(spec, tensors)
