"""A pipeline's graph and its functions, in one form that is easy to walk."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.dataset_metadata_pb2 import Metadata

from snapreg.errors import Unhashable
from snapreg.tf import _marks as marks

_IGNORE_EXTERNAL_STATE = 1  # blind_spots.py judges state, op by op


class Edge(NamedTuple):
    """An output of a node. `port` names the output inside functions and is empty outside."""

    node: Node
    port: str
    position: int


@dataclass(eq=False, repr=False)
class Node:
    """An op, or an argument of a function. `inputs` go by the names in the op's definition.

    A snapshot is one node, with a `mark` and no inputs: how it is read does not matter.
    """

    proto: Any
    op: str
    inputs: dict[str, list[Edge]] = field(default_factory=dict)
    controls: list[Node] = field(default_factory=list)
    mark: marks.Mark | None = None
    digests: dict[str, object] = field(default_factory=dict)  # of attributes, which may be huge

    @property
    def edges(self) -> list[Edge]:
        return [edge for edges in self.inputs.values() for edge in edges]

    def attr(self, name: str) -> Any:
        """An attribute, or an empty one if the node has none of that name."""
        return self.proto.attr[name] if name in self.proto.attr else tf.compat.v1.AttrValue()

    def functions(self) -> dict[str, list[str]]:
        """The names of the functions that this node calls, by attribute."""
        calls = {
            name: [value.func] if value.HasField("func") else value.list.func
            for name, value in self.proto.attr.items()
            if not name.startswith("_")
        }
        return {name: [f.name for f in funcs] for name, funcs in calls.items() if funcs}

    def constant(self, name: str) -> list[Any] | None:
        """The values of an input, or None if they are computed while the pipeline runs."""
        nodes = [edge.node for edge in self.inputs[name]]
        if any(node.op != "Const" for node in nodes):
            return None
        return [value for node in nodes for value in node.values()]

    def array(self) -> Any:
        """The value of a Const."""
        tensor = self.attr("value").tensor
        # tf.make_ndarray cannot read the packed strings of these graphs.
        parsed = tf.io.parse_tensor(tensor.SerializeToString(), tensor.dtype)
        return np.asarray(parsed.numpy(), parsed.dtype.as_numpy_dtype)

    def values(self) -> list[Any]:
        """The elements of a Const."""
        return list(self.array().flat)


@dataclass(eq=False)
class Body:
    """The main graph or one function. In `nodes`, each node follows all that it depends on."""

    nodes: list[Node]
    arguments: list[Node]
    results: list[Edge]
    effects: list[Node]
    compiled: bool


class Graph:
    """The graph of a dataset, with the present contents of its variables and tables."""

    @classmethod
    def of(cls, dataset: tf.data.Dataset) -> Graph:
        if not isinstance(dataset, tf.data.Dataset):
            raise Unhashable(f"Expected a tf.data.Dataset, not {type(dataset).__name__}.")
        if not tf.executing_eagerly():
            raise Unhashable("A pipeline can be hashed only in eager mode, outside tf.function.")
        return cls(serialize(tf.data.experimental.to_variant(dataset)))

    def __init__(self, proto: Any) -> None:
        self.proto = proto
        results = [node.input[0] for node in self.proto.node if node.op == "_Retval"]
        self.main = _body(self.proto.node, [], results, [], compiled=False)
        library = {function.signature.name: function for function in self.proto.library.function}
        self.functions: dict[str, Body] = {}
        pending = [self.main]
        while pending:
            for node in pending.pop().nodes:
                for name in (name for names in node.functions().values() for name in names):
                    if name not in self.functions:
                        self.functions[name] = _function_body(library[name])
                        pending.append(self.functions[name])

    def nodes(self) -> Iterator[Node]:
        for body in (self.main, *self.functions.values()):
            yield from body.nodes

    def callees(self, node: Node) -> list[Body]:
        return [self.functions[name] for names in node.functions().values() for name in names]

    def reached_from(self, node: Node) -> Iterator[Node]:
        """The nodes of the functions that `node` calls, and of those that they call."""
        bodies = self.callees(node)
        for body in bodies:
            for inner in body.nodes:
                yield inner
                bodies += [callee for callee in self.callees(inner) if callee not in bodies]


def serialize(variant: tf.Tensor) -> Any:
    """The GraphDef of a dataset's variant tensor."""
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=variant,
            external_state_policy=_IGNORE_EXTERNAL_STATE,
        ).numpy()
        proto = tf.compat.v1.GraphDef.FromString(serialized)
    except tf.errors.OpError as error:
        raise Unhashable(
            "TensorFlow cannot give this pipeline's graph, as when it holds an anonymous lookup "
            f"table. Replace the part that it names: {error.message}"
        ) from error
    except DecodeError:
        proto = None
    if proto is None or not proto.node:  # protobuf writes nothing for a message that is too large
        raise Unhashable(
            "The pipeline's constants, variables and tables exceed the 2 GB that a TensorFlow "
            "graph can hold. Read the data from files, or split it into parts."
        )
    return proto


def is_stage(node: Node) -> bool:
    """Whether the node's result is a dataset."""
    return "Dataset" in node.op and [
        output.name for output in op_definition(node.op).output_arg
    ] == ["handle"]


def is_handle(node: Node) -> bool:
    """Whether the node is a constant that only names a resource."""
    return node.op == "Const" and node.attr("dtype").type == tf.resource.as_datatype_enum


def handle_name(node: Node) -> str:
    return " ".join(handle.name for handle in node.attr("value").tensor.resource_handle_val)


@functools.cache
def op_definition(op: str) -> Any:
    try:
        return tf.Graph().op_def_for_type(op)
    except tf.errors.NotFoundError, RuntimeError:
        raise Unhashable(
            f"The pipeline calls {op!r}, which is not a registered op. "
            "If it is a TensorFlow 1 Defun, make it a tf.function."
        ) from None


def _function_body(function: Any) -> Body:
    signature = function.signature
    return _body(
        function.node_def,
        [argument.name for argument in signature.input_arg],
        [function.ret[result.name] for result in signature.output_arg],
        function.control_ret.values(),
        compiled="_XlaMustCompile" in function.attr and function.attr["_XlaMustCompile"].b,
    )


def _body(
    protos: Iterable[Any],
    arguments: list[str],
    results: list[str],
    effects: Iterable[str],
    *,
    compiled: bool,
) -> Body:
    nodes = {name: Node(tf.compat.v1.NodeDef(name=name), "_Arg") for name in arguments}
    nodes |= {proto.name: Node(proto, proto.op) for proto in protos if proto.op != "_Retval"}
    rank = {name: i for i, name in enumerate(nodes)}

    def edge(text: str) -> Edge:
        name, *rest = text.split(":")  # node, node:position or node:port:position
        return Edge(nodes[name], rest[0] if len(rest) == 2 else "", int(rest[-1]) if rest else 0)

    def in_written_order(names: Iterable[str]) -> list[Node]:
        # TensorFlow lists control edges in an order that changes from process to process.
        return [nodes[name] for name in sorted(names, key=rank.__getitem__)]

    for node in list(nodes.values())[len(arguments) :]:
        texts = list(node.proto.input)
        node.controls = in_written_order(text[1:] for text in texts if text[0] == "^")
        edges = (edge(text) for text in texts if text[0] != "^")
        for argument in op_definition(node.op).input_arg:
            node.inputs[argument.name] = [next(edges) for _ in range(_length(node, argument))]
        if node.op == "OptionsDataset":
            node.mark = marks.find(Metadata.FromString(node.attr("metadata").s).name.decode())
        if node.mark:
            node.inputs = {"input_dataset": []}
    outputs, must_run = [edge(text) for text in results], in_written_order(effects)
    ordered = dependency_order(
        [output.node for output in outputs] + must_run,
        lambda node: [edge.node for edge in node.edges] + node.controls,
    )
    return Body(ordered, [nodes[name] for name in arguments], outputs, must_run, compiled)


def _length(node: Node, argument: Any) -> int:
    if argument.number_attr:
        return int(node.attr(argument.number_attr).i)
    return len(node.attr(argument.type_list_attr).list.type) if argument.type_list_attr else 1


def dependency_order(roots: list[Node], needs: Callable[[Node], list[Node]]) -> list[Node]:
    """Depth-first post-order, with a stack of its own: pipelines can be thousands deep."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((needed, False) for needed in reversed(needs(node)))
    return order
