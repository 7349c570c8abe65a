"""Every use of TensorFlow's private API, so that a new release can break only this file."""

import inspect
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, wraps
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import struct_pb2
from tensorflow.python.data.experimental.ops import distribute
from tensorflow.python.data.ops import dataset_ops, debug_mode, take_op, take_while_op, unbatch_op
from tensorflow.python.data.util import nest, structure
from tensorflow.python.ops import script_ops
from tensorflow.python.saved_model import nested_structure_coder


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


def components(element: Any) -> tuple[Any, ...]:
    """The components of an element or spec in tf.data's order, without those that are None."""
    return tuple(
        leaf
        for leaf in nest.flatten(element)
        if leaf is not None and not isinstance(leaf, structure.NoneTensorSpec)
    )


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


def map_inline(
    dataset: Any, function: Callable[..., Any], *constants: Hashable, captured: tuple[Any, ...] = ()
) -> Any:
    """`Dataset.map` on the calling thread: several times faster for a handful of cheap ops.

    Elements are tuples. `function` takes `constants`, an element's members, and `captured`.
    """
    options = {
        "use_inter_op_parallelism": False,
        "preserve_cardinality": True,
        "force_synchronous": True,
    }
    return _Stage(tf.raw_ops.MapDataset, dataset, function, constants, captured, **options)


def map_at_once(
    dataset: Any,
    function: Callable[..., Any],
    *constants: Hashable,
    calls: int,
    captured: tuple[Any, ...],
) -> Any:
    """Like `map_inline`, but works ahead, in order, on threads that may wait for a long time."""
    options = {
        "num_parallel_calls": calls,
        "deterministic": "true",
        "use_unbounded_threadpool": True,
        "use_inter_op_parallelism": False,
        "preserve_cardinality": True,
    }
    op = tf.raw_ops.ParallelMapDatasetV2
    return _Stage(op, dataset, function, constants, captured, **options)


def flat_map(
    dataset: Any, function: Callable[..., Any], *constants: Hashable, captured: tuple[Any, ...] = ()
) -> Any:
    """`Dataset.flat_map`, with a quicker start and the arguments of `map_inline`."""
    return _Stage(tf.raw_ops.FlatMapDataset, dataset, function, constants, captured)


def apply_traced(function: Callable[..., Any], dataset: Any, *constants: Hashable) -> Any:
    """The dataset `function(*constants, dataset)`. Eagerly, each stage takes 1 or 2 ms to make."""
    specs = (tf.data.DatasetSpec(dataset.element_spec),)
    traced, spec = _trace(specs, function, *constants, for_stage=False)
    (variant,) = traced(dataset._variant_tensor)
    return tf.data.experimental.from_variant(variant, spec.element_spec)


def is_debug_mode() -> bool:
    return bool(debug_mode.DEBUG_MODE)


def unbatch(dataset: Any) -> Any:
    """`Dataset.unbatch` for tuples of dense tensors, without the map that it starts with."""
    return unbatch_op._UnbatchDataset(dataset)


def only_element(function: Callable[..., Any], *tensors: Any) -> tuple[Any, ...]:
    """The one element of the dataset `function(*tensors)`, which must depend on nothing else.

    Neither iterator checkpoints nor tf.distribute see that dataset's stages.
    """
    specs = tuple(tf.TensorSpec(t.shape, t.dtype) for t in tensors)
    traced, spec = _trace(specs, _only_element, function)
    # Unlike a plain call, a branch does not go through the graph optimizer.
    branches = {"then_branch": traced, "else_branch": traced}
    dtypes = structure.get_flat_tensor_types(spec)
    return tuple(tf.raw_ops.StatelessIf(cond=True, input=tensors, Tout=dtypes, **branches))


def _only_element(function: Callable[..., Any], *tensors: Any) -> Any:
    """`get_single_element` counts as state, which checkpoints refuse. Indexing a cache does not."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    dataset = function(*tensors).apply(tf.data.experimental.assert_cardinality(1))
    variant = dataset.with_options(options)._variant_tensor
    cached = tf.raw_ops.CacheDataset(input_dataset=variant, filename="", **dataset._flat_structure)
    return tuple(tf.raw_ops.GetElementAtIndex(dataset=cached, index=0, **dataset._flat_structure))


@lru_cache(maxsize=64)  # every part of a dataset needs the same functions
def _trace(
    spec: Any, function: Callable[..., Any], *constants: Hashable, for_stage: bool = True
) -> tuple[Any, Any]:
    """The function as a graph over runtime tensors, and the spec of its result."""
    result_spec = None

    def on_tensors(*tensors: Any) -> Any:
        nonlocal result_spec
        result = function(*constants, *structure.from_compatible_tensor_list(spec, tensors))
        result_spec = structure.type_spec_from_value(result)
        return structure.to_tensor_list(result_spec, result)

    # tf.data runs a function with this attribute as it is, on one device. Any other goes through
    # the graph optimizer at the start of every pass, which takes about 15 ms.
    traced = tf.function(
        on_tensors,
        structure.get_flat_tensor_specs(spec),
        autograph=False,
        experimental_attributes={"experimental_ints_on_device": True} if for_stage else None,
    ).get_concrete_function()
    return traced, result_spec


class _Stage(dataset_ops.UnaryDataset):  # type: ignore[misc]
    def __init__(
        self,
        op: Any,
        dataset: Any,
        function: Callable[..., Any],
        constants: tuple[Hashable, ...],
        captured: tuple[Any, ...],
        **options: Any,
    ) -> None:
        # Without their sizes, so that datasets of any length share one trace.
        others = (tf.TensorSpec([None] * tensor.shape.rank, tensor.dtype) for tensor in captured)
        self._traced, spec = _trace((*dataset.element_spec, *others), function, *constants)
        self._spec = spec.element_spec if isinstance(spec, tf.data.DatasetSpec) else spec
        variant = op(
            input_dataset=dataset._variant_tensor,
            other_arguments=[*captured, *self._traced.captured_inputs],
            f=self._traced,
            **self._flat_structure,
            **options,
        )
        super().__init__(dataset, variant)

    @property
    def element_spec(self) -> Any:
        return self._spec


def token_of(function: Callable[..., Any]) -> str:
    """What names a Python callback in a graph. It does not keep `function` alive."""
    return str(script_ops._py_funcs.insert(function))


def poll_python(
    function: Callable[..., Any], arguments: list[Any], dtypes: Sequence[Any]
) -> tuple[Any, ...]:
    """Calls `function`, which gives vectors, until the first is not empty.

    Destroying a tf.data iterator waits for a running callback, and Python's garbage collector may
    do that on the very thread that the callback waits for. So a callback must never wait for long.
    """

    def call(*_: Any) -> list[Any]:
        # `tf.numpy_function` belongs to the default graph, which Keras's `clear_session` discards.
        token = token_of(function)
        found = tf.raw_ops.PyFuncStateless(input=arguments, token=token, Tout=list(dtypes))
        return [tf.reshape(each, [-1]) for each in found]

    return tuple(
        tf.while_loop(
            lambda first, *_: tf.size(first) == 0,
            call,
            [tf.constant([], dtype) for dtype in dtypes],
            shape_invariants=[tf.TensorShape([None])] * len(dtypes),
        )
    )


def before_auto_shard(hook: Callable[[Any, Any], Any]) -> None:
    """Has tf.distribute split `hook(dataset, number of workers)` in place of each dataset."""
    original = distribute._AutoShardDataset.__init__

    @wraps(original)
    def init(self: Any, input_dataset: Any, num_workers: Any, *rest: Any, **named: Any) -> None:
        original(self, hook(input_dataset, num_workers), num_workers, *rest, **named)

    distribute._AutoShardDataset.__init__ = init


def callback(token: bytes) -> Any:
    """The user's callable behind an op's token, or None."""
    function = script_ops._py_funcs.get(token.decode())
    if isinstance(function, script_ops.EagerFunc):
        function = function._func
    # TensorFlow wraps it to keep AutoGraph out, and again if it takes or gives ragged tensors.
    while getattr(function, "__globals__", {}).get("__name__", "").startswith("tensorflow."):
        held = inspect.getclosurevars(function).nonlocals
        if "generator_state" in held:
            return held["generator_state"]._generator
        if "func" not in held:
            break
        function = held["func"]
    owner = getattr(function, "__self__", None)
    is_generator = isinstance(owner, dataset_ops.DatasetV2._GeneratorState)
    return owner._generator if is_generator else function  # type: ignore[union-attr]


def inputs_read_to_the_end(dataset: Any) -> list[Any]:
    """The datasets that `dataset` is sure to exhaust before it ends."""
    if isinstance(dataset, take_op._TakeDataset | take_while_op._TakeWhileDataset):
        return []
    inputs = list(dataset._inputs())
    # Of the steps with several inputs, zip and the samplers may stop at the shortest.
    return inputs if len(inputs) == 1 or type(dataset).__name__ == "_ConcatenateDataset" else []
