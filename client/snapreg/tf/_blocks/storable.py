"""Refuse, before any element is computed, a dataset that could not be written."""

from typing import Any

import tensorflow as tf

from snapreg.errors import Unstorable
from snapreg.tf import _private as private
from snapreg.tf._blocks.columns import columns_of
from snapreg.tf._blocks.packing import MAX_ELEMENT_BYTES, TOO_LARGE

# Those that tf.io.serialize_tensor can write and tf.io.parse_tensor can read.
_DTYPES = frozenset(
    tf.as_dtype(name)
    for family in (
        ("bool", "string", "complex64", "complex128"),
        ("bfloat16", "float16", "float32", "float64"),
        ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    )
    for name in family
)


def check_storable(dataset: Any) -> None:
    """Raise Unstorable if the dataset never ends or its elements cannot be stored."""
    if not isinstance(dataset, tf.data.Dataset):
        raise Unstorable(f"Expected a tf.data.Dataset, not {type(dataset).__name__}.")
    _check_spec(dataset.element_spec)
    if _is_endless(dataset):
        raise Unstorable(
            "The dataset is infinite. Call repeat() after the snapshot, or take() before it."
        )


def _check_spec(element_spec: Any) -> None:
    for spec in private.components(element_spec):
        is_tensor = isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec)
        if not is_tensor or spec.dtype not in _DTYPES:
            raise Unstorable(
                f"A component of the elements cannot be stored: {spec}. "
                "Turn it into dense, ragged or sparse tensors of a standard dtype."
            )
    try:
        private.encode_spec(element_spec)
    except TypeError as error:
        raise Unstorable(
            f"The structure of the elements cannot be stored: {element_spec}. "
            "Use tuples, namedtuples and dicts with string keys."
        ) from error
    if sum(column.least_row_bytes for column in columns_of(element_spec)) > MAX_ELEMENT_BYTES:
        raise Unstorable(TOO_LARGE)


def _is_endless(dataset: Any) -> bool:
    # A filter or flat_map after repeat() makes the cardinality unknown, so look behind them.
    pending = [dataset]
    while pending:
        step = pending.pop()
        cardinality = int(step.cardinality())
        if cardinality == tf.data.INFINITE_CARDINALITY:
            return True
        if cardinality == tf.data.UNKNOWN_CARDINALITY:
            pending += private.inputs_read_to_the_end(step)
    return False
