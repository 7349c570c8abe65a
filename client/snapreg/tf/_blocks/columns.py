"""How an element comes apart into dense tensors, one for each column, and goes back together."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import tensorflow as tf

from snapreg.tf import _private as private

_EMPTY_STRING_BYTES = 24


@dataclass(frozen=True)
class Column:
    """One dense tensor of every element.

    A block holds a column as one tensor with a row for each element. The rows of a stacked
    column are the tensors themselves; those of any other are the tensors serialized.
    """

    dtype: Any
    stacked_shape: tuple[int, ...] | None = None

    @property
    def stacked(self) -> bool:
        return self.stacked_shape is not None

    @property
    def row_dtype(self) -> Any:
        return self.dtype if self.stacked else tf.string

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.stacked_shape or ()

    @property
    def least_row_bytes(self) -> int:
        """The memory that a row takes, not counting the text of its strings."""
        item = _EMPTY_STRING_BYTES if self.row_dtype == tf.string else self.dtype.size
        return int(item * tf.TensorShape(self.row_shape).num_elements())


def columns_of(element_spec: Any) -> list[Column]:
    return [column for spec in private.components(element_spec) for column in _columns(spec)]


def split(element_spec: Any, element: Any) -> list[Any]:
    """The dense tensors of an element, in the order of its columns."""
    tensors = []
    for spec, value in zip(
        private.components(element_spec), private.components(element), strict=True
    ):
        if isinstance(spec, tf.SparseTensorSpec):
            tensors += [value.indices, value.values, value.dense_shape]
        elif isinstance(spec, tf.RaggedTensorSpec) and spec.ragged_rank:
            tensors += [value.flat_values, *value.nested_row_splits]
        else:
            tensors.append(value)
    return tensors


def join(element_spec: Any, tensors: Sequence[Any]) -> tuple[Any, ...]:
    """The inverse of `split`, giving the runtime tensors that `private.with_spec` takes."""
    remaining = iter(tensors)
    joined = []
    for spec in private.components(element_spec):
        value, *rest = islice(remaining, len(_columns(spec)))
        if isinstance(spec, tf.SparseTensorSpec):
            value = tf.SparseTensor(value, *rest)
        elif rest:
            value = tf.RaggedTensor.from_nested_row_splits(value, rest, validate=False)
        joined.append(private.to_runtime(spec, value))
    return tuple(joined)


def _columns(spec: Any) -> list[Column]:
    if isinstance(spec, tf.SparseTensorSpec):
        return [Column(tf.int64), Column(spec.dtype), Column(tf.int64)]
    if isinstance(spec, tf.RaggedTensorSpec):
        return [Column(spec.dtype), *[Column(spec.row_splits_dtype)] * spec.ragged_rank]
    # Rows that hold no values are not stacked. The block format fixes this.
    if spec.shape.is_fully_defined() and 0 not in spec.shape.as_list():
        return [Column(spec.dtype, tuple(spec.shape))]
    return [Column(spec.dtype)]
