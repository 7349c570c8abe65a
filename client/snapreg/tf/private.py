"""Every use of TensorFlow's private API, so that a new release can break only this file."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import struct_pb2
from tensorflow.python.data.ops import dataset_ops, map_op, take_op, take_while_op
from tensorflow.python.data.util import nest, structure
from tensorflow.python.ops import script_ops
from tensorflow.python.saved_model import nested_structure_coder

# Older releases lack this switch. They may run the map in parallel: slower, but still in order.
_SYNCHRONOUS = (
    {"force_synchronous": True}
    if "force_synchronous" in inspect.signature(map_op._MapDataset).parameters
    else {}
)


def encode_spec(spec: Any) -> bytes:
    """An element spec as `DataServiceMetadata.element_spec` holds it.

    Raises TypeError for a structure that TensorFlow cannot encode.
    """
    try:
        with warnings.catch_warnings():
            # It asks that the type of a None component be registered, which it always is.
            warnings.filterwarnings("ignore", ".*NoneTensorSpec")
            message = nested_structure_coder.encode_structure(spec)
    except nested_structure_coder.NotEncodableError as error:
        raise TypeError(str(error)) from error
    return bytes(message.SerializeToString(deterministic=True))


def decode_spec(data: bytes) -> Any:
    """The inverse of `encode_spec`, except for dict order and namedtuple classes."""
    return nested_structure_coder.decode_proto(struct_pb2.StructuredValue.FromString(data))


def components(element: Any) -> list[Any]:
    """The components of an element or spec in tf.data's order, without those that are None."""
    return [
        leaf
        for leaf in nest.flatten(element)
        if leaf is not None and not isinstance(leaf, structure.NoneTensorSpec)
    ]


def runtime_dtypes(spec: Any) -> list[int]:
    """The DataType numbers that TensorFlow records: a ragged or sparse component is a variant."""
    return [dtype.as_datatype_enum for dtype in structure.get_flat_tensor_types(spec)]


def to_runtime(spec: Any, value: Any) -> Any:
    """The one tensor that carries a dense, ragged or sparse component through a pipeline."""
    (tensor,) = structure.to_tensor_list(spec, value)
    return tensor


def with_spec(dataset: Any, spec: Any) -> Any:
    """Present a dataset of runtime tensors as having `spec`, at no cost per element."""
    return dataset_ops._RestructuredDataset(dataset, spec)


def map_inline(dataset: Any, function: Callable[..., Any]) -> Any:
    """`Dataset.map` on the calling thread: several times faster for a handful of cheap ops."""
    return map_op._MapDataset(
        dataset,
        tf.autograph.experimental.do_not_convert(function),
        use_inter_op_parallelism=False,
        preserve_cardinality=True,
        **_SYNCHRONOUS,
    )


def callback(token: bytes) -> Any:
    """The Python callable behind an op's token, or None. It may be inside a wrapper function."""
    function = script_ops._py_funcs.get(token.decode())
    if isinstance(function, script_ops.EagerFunc):
        function = function._func
    owner = getattr(getattr(function, "__wrapped__", None), "__self__", None)
    is_generator = isinstance(owner, dataset_ops.DatasetV2._GeneratorState)
    return owner._generator if is_generator else function  # type: ignore[union-attr]


def inputs_read_to_the_end(dataset: Any) -> list[Any]:
    """The datasets that `dataset` is sure to exhaust before it ends."""
    if isinstance(dataset, take_op._TakeDataset | take_while_op._TakeWhileDataset):
        return []
    inputs = list(dataset._inputs())
    # Of the steps with several inputs, zip and the samplers may stop at the shortest.
    return inputs if len(inputs) == 1 or type(dataset).__name__ == "_ConcatenateDataset" else []
