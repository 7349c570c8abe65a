"""Finds the parts of a pipeline whose effect on the data is not written in its graph."""

from collections.abc import Iterator

import tensorflow as tf

from snapreg.tf._hashing import ops
from snapreg.tf._hashing.graph import Graph, Node, is_handle, op_definition


def blind_spots(graph: Graph) -> Iterator[str]:
    """For each such part, a phrase that names the op and says what is hidden."""
    main = set(graph.main.nodes)
    for node in graph.nodes():
        if node in main and node.op in ops.RESOURCE_SETUP:
            continue
        if reason := _hidden_behaviour(node) or _hidden_input(node):
            yield f"{node.op} {reason}"


def changes_resources(graph: Graph) -> bool:
    """Whether running the pipeline may write to a variable or table."""
    return any(_writes(node) for body in graph.functions.values() for node in body.nodes)


def is_unknown_state(node: Node) -> bool:
    known = node.op == "_Arg" or node.op in ops.REPEATABLE or node.op in ops.RANDOM
    return not known and op_definition(node.op).is_stateful


def _writes(node: Node) -> bool:
    return is_unknown_state(node) and any(
        argument.type == tf.resource.as_datatype_enum
        for argument in op_definition(node.op).input_arg
    )


def _hidden_behaviour(node: Node) -> str | None:
    if node.op in ops.PYTHON_CALLBACKS:
        return None  # their Python is keyed apart
    if node.op in ("CacheDataset", "CacheDatasetV2") and node.constant("filename") != [b""]:
        return "serves a cache file that an earlier run may have left"
    if node.op in ops.STATELESS_BUT_OPAQUE:
        return "serves data that the rest of the graph does not decide"
    if is_unknown_state(node):
        return "changes or depends on state outside the graph"
    if node.op != "_Arg" and not hasattr(tf.raw_ops, node.op):
        return "is not one of TensorFlow's own ops"
    return None


def _hidden_input(node: Node) -> str | None:
    for name, edges in node.inputs.items():
        for source in (edge.node for edge in edges):
            if is_handle(source) and ops.PASS_STATE.get(node.op) != name:
                return "uses a resource with hidden contents, such as a DenseHashTable or iterator"
            if _is_wrapped_dataset(source):
                return "holds a dataset that TensorFlow does not write into the graph"
    return None


def _is_wrapped_dataset(node: Node) -> bool:
    return (
        node.op == "Const"
        and node.attr("dtype").type == tf.variant.as_datatype_enum
        and b"DatasetVariantWrapper" in node.attr("value").SerializeToString()
    )
