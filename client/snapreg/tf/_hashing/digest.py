"""The digest of a graph, blind to names and tuning but to nothing that can change the data."""

import hashlib
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from snapreg._keys.digests import digest_bytes, digest_json
from snapreg.tf._hashing import ops
from snapreg.tf._hashing.blind_spots import is_unknown_state
from snapreg.tf._hashing.graph import (
    Body,
    Edge,
    Graph,
    Node,
    dependency_order,
    handle_name,
    is_handle,
)
from snapreg.tf._hashing.randomness import (
    is_sloppy,
    is_unordered,
    is_unseeded,
    options_of,
    shuffle_seeds,
)

_SEQUENTIAL_FORM = {
    "ParallelMapDatasetV2": "MapDataset",
    "ParallelBatchDataset": "BatchDatasetV2",
    "ParallelInterleaveDatasetV4": "InterleaveDataset",
    "ParseExampleDatasetV2": "ParseExampleDatasetV2",
}
_PARALLELISM_INPUTS = {"num_parallel_calls", "buffer_output_elements", "prefetch_input_elements"}
_NAME_ATTRS = {"metadata", "shared_name", "container", "debug_name", "token"}
_TUNING_ATTRS = {
    *("use_inter_op_parallelism", "use_unbounded_threadpool", "force_synchronous"),
    *("parallel_copy", "use_node_name_sharing"),
}
# An option that is not listed here counts, so one that TensorFlow adds later is safe.
_TUNING_OPTIONS = {
    *("dataset_name", "framework_type", "autotune_options", "distribute_options", "slack"),
    *("optimization_options", "service_options", "threading_options", "external_state_policy"),
    *("symbolic_checkpoint", "warm_start"),
}


def graph_digest(graph: Graph, callbacks: dict[bytes, str], *, seeds: bool = True) -> str:
    """`callbacks` holds a digest for the token of each Python callback.

    Without the `seeds` of shuffles, the digest is only fit to explain a miss.
    """
    # Kernels, and so their results, may change between releases.
    release = tf.__version__.split(".")[:2]
    return digest_json([release, _Digester(graph, callbacks, seeds).summary(graph.main).digest])


@dataclass(frozen=True)
class _Summary:
    digest: str
    order_sensitive: bool  # the result of one call depends on the calls before it


class _Digester:
    def __init__(self, graph: Graph, callbacks: dict[bytes, str], seeds: bool) -> None:
        self._seeds = seeds
        self._graph = graph
        self._callbacks = callbacks
        self._summaries: dict[Body, _Summary] = {}
        self._handles: dict[str, int] = {}
        self._sloppy = is_sloppy(graph)
        self._keep_tuning = (
            _shares_a_shuffle(graph) or _shares_a_random_op(graph) or _drops_errors_unevenly(graph)
        )
        # The optimizer copies and fuses functions, and a copy draws from the start of its seed.
        self._tuning_options = _TUNING_OPTIONS - (
            {"optimization_options"} if any(map(_is_seeded_op, graph.nodes())) else set()
        )

    def summary(self, body: Body) -> _Summary:
        if body not in self._summaries:
            self._summaries[body] = _Summary(
                self._digest(body), any(map(self._is_order_sensitive, body.nodes))
            )
        return self._summaries[body]

    def _digest(self, body: Body) -> str:
        """Nodes go by their place in a depth-first walk, so one used twice differs from twins."""
        skipped: dict[Node, Edge] = {}
        inputs: dict[Node, list[Edge]] = {}
        for node in body.nodes:
            inputs[node] = [
                skipped.get(edge.node, edge) for edge in _deciding_inputs(node, self._seeds)
            ]
            if self._is_tuning_stage(node):
                skipped[node] = inputs[node][0]

        def kept(nodes: list[Node]) -> list[Node]:
            return [skipped[node].node if node in skipped else node for node in nodes]

        results = [skipped.get(edge.node, edge) for edge in body.results]
        order = dependency_order(
            body.arguments + [edge.node for edge in results] + kept(body.effects),
            lambda node: [edge.node for edge in inputs.get(node, [])] + kept(node.controls),
        )
        number = {node: i for i, node in enumerate(order)}

        def links(edges: list[Edge], controls: list[Node]) -> object:
            data = [(number[edge.node], edge.port, edge.position) for edge in edges]
            return data, sorted({number[node] for node in kept(controls)})

        nodes = [(self._label(node), links(inputs.get(node, []), node.controls)) for node in order]
        return digest_json([nodes, links(results, body.effects), body.compiled])

    def _label(self, node: Node) -> object:
        if is_handle(node):  # its name is arbitrary, but it matters which stages share it
            return "handle", self._handles.setdefault(handle_name(node), len(self._handles))
        if node.mark:
            types = [_attr_digest(node, name) for name in ("output_types", "output_shapes")]
            return "snapshot", node.mark.digest, types, self._counted_options(node)
        attrs: dict[str, object] = {
            name: _attr_digest(node, name) for name in node.proto.attr if _attr_counts(name)
        }
        for name, functions in node.functions().items():
            attrs[name] = [self.summary(self._graph.functions[f]).digest for f in functions]
        if node.op in ops.PYTHON_CALLBACKS:
            attrs["token"] = self._callbacks[node.attr("token").s]
        if _cycle_depends_on_cores(node):
            attrs["cores"] = _cores()
        elif node.op in _SEQUENTIAL_FORM and not self._races(node):
            del attrs["deterministic"]
            return _SEQUENTIAL_FORM[node.op], sorted(attrs.items())
        return node.op, sorted(attrs.items())

    def _races(self, node: Node) -> bool:
        """Whether a parallel stage can give other data than its sequential form."""
        unordered = is_unordered(node, self._sloppy)
        # Calls that each open a captured dataset take turns at its shuffle.
        captures_dataset = tf.variant.as_datatype_enum in node.attr("Targuments").list.type
        return unordered or captures_dataset or self._keep_tuning or self._is_order_sensitive(node)

    def _is_order_sensitive(self, node: Node) -> bool:
        return (
            _is_seeded_op(node)
            or is_unknown_state(node)
            or any(self.summary(body).order_sensitive for body in self._graph.callees(node))
        )

    def _is_tuning_stage(self, node: Node) -> bool:
        if node.controls or node.mark or self._keep_tuning:
            return False
        if node.op != "OptionsDataset":
            return node.op in ops.TUNING_STAGES
        return not self._sloppy and not self._counted_options(node)

    def _counted_options(self, node: Node) -> str:
        options = options_of(node)
        for name in self._tuning_options | (set() if self._sloppy else {"deterministic"}):
            options.ClearField(name)
        return str(options.SerializeToString(deterministic=True).hex())


def _deciding_inputs(node: Node, seeds: bool) -> list[Edge]:
    ignored = set()
    if node.op in _SEQUENTIAL_FORM and not _cycle_depends_on_cores(node):
        ignored = _PARALLELISM_INPUTS
    elif node.op in ops.FILE_READERS:
        ignored = {"buffer_size"}
    elif not seeds and shuffle_seeds(node):
        ignored = {"seed", "seed2"}
    elif node.op == "Assert":
        ignored = {"data"}  # the message, which quotes the names of tensors
    return [edge for name, edges in node.inputs.items() if name not in ignored for edge in edges]


def _attr_counts(name: str) -> bool:
    if name.startswith("_"):
        return name == "_XlaMustCompile"  # XLA rounds and draws differently
    return name not in _NAME_ATTRS and name not in _TUNING_ATTRS


def _attr_digest(node: Node, name: str) -> object:
    if name not in node.digests:
        node.digests[name] = _value_digest(node.attr(name))
    return node.digests[name]


def _value_digest(value: Any) -> object:
    if content := value.tensor.tensor_content:  # may be huge: do not serialize it once more
        shape = [dim.size for dim in value.tensor.tensor_shape.dim]
        return value.tensor.dtype, shape, digest_bytes(content)
    return hashlib.sha256(value.SerializeToString(deterministic=True)).hexdigest()


def _is_seeded_op(node: Node) -> bool:
    return node.op in ops.RANDOM and not is_unseeded(node)


def _shares_a_random_op(graph: Graph) -> bool:
    """Whether two stages call one seeded random op, so that reading ahead changes the draws."""
    calls = Counter(body for node in graph.nodes() for body in graph.callees(node))
    return any(
        _is_seeded_op(inner)
        for node in graph.nodes()
        if any(calls[body] > 1 for body in graph.callees(node))
        for inner in graph.reached_from(node)
    )


def _shares_a_shuffle(graph: Graph) -> bool:
    """Whether two stages draw from one seeded shuffle, so that reading ahead changes the draws."""
    names = [
        handle_name(node.inputs["seed_generator"][0].node)
        for node in graph.main.nodes
        if "seed_generator" in node.inputs and not is_unseeded(node)
    ]
    return len(set(names)) < len(names)


def _drops_errors_unevenly(graph: Graph) -> bool:
    """Whether `ignore_errors` may follow a batch or an interleave.

    What those lose to an error depends on whether they run in parallel, or fused with a map.
    """
    ignorers = [node for node in graph.nodes() if node.op == "IgnoreErrorsDataset"]
    if not ignorers:
        return False
    upstream = dependency_order(ignorers, lambda node: [edge.node for edge in node.edges])
    upstream += [node for body in graph.functions.values() for node in body.nodes]
    return any("BatchDataset" in node.op or "InterleaveDataset" in node.op for node in upstream)


def _cycle_depends_on_cores(node: Node) -> bool:
    """Whether an interleave may leave its cycle length, and so its order, to the machine."""
    if "cycle_length" not in node.inputs:
        return False
    return node.constant("cycle_length") in (None, [tf.data.AUTOTUNE])


def _cores() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
