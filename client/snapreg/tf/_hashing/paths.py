"""Traces constant strings through a pipeline, to learn which paths its readers are given."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence

import tensorflow as tf

from snapreg.tf._hashing import ops
from snapreg.tf._hashing.graph import Body, Edge, Graph, Node, is_stage

# For a tensor, the constants that all its strings come from. For a dataset, a value for each
# component. None for anything computed, and for anything that passed an op not listed below.
type Value = "frozenset[Node] | tuple[Value, ...] | None"

# Ops whose output holds only elements of the inputs named here.
_SELECTIONS = {
    **dict.fromkeys(("Identity", "Squeeze", "ExpandDims", "StridedSlice", "Slice"), ("input",)),
    **dict.fromkeys(("EnsureShape", "Tile"), ("input",)),
    **dict.fromkeys(("Reshape", "ReverseV2"), ("tensor",)),
    **dict.fromkeys(("Unpack", "RandomShuffle"), ("value",)),
    **dict.fromkeys(("Pack", "ConcatV2"), ("values",)),
    **dict.fromkeys(("GatherV2", "GatherNd"), ("params",)),
    "SelectV2": ("t", "e"),
    "ConcatenateDataset": ("input_dataset", "another_dataset"),
    "DirectedInterleaveDataset": ("data_input_datasets",),
    **dict.fromkeys(
        (
            *ops.TUNING_STAGES,
            *("OptionsDataset", "CacheDataset", "CacheDatasetV2", "AssertCardinalityDataset"),
            *("ShuffleDataset", "ShuffleDatasetV3", "GlobalShuffleDataset", "RepeatDataset"),
            *("TakeDataset", "SkipDataset", "ShardDataset", "UniqueDataset", "IgnoreErrorsDataset"),
            *("BatchDatasetV2", "ParallelBatchDataset", "UnbatchDataset", "RebatchDatasetV2"),
        ),
        ("input_dataset",),
    ),
}
_FILTERS = {"FilterDataset", "TakeWhileDataset"}
_CALLS = {
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), "args"),
    **dict.fromkeys(("If", "StatelessIf", "Case", "StatelessCase"), "input"),
}


class ReadPaths:
    """The paths that a graph's readers may open, and the readers whose paths are unknown."""

    def __init__(self, graph: Graph) -> None:
        self.untraced = {node for node in graph.nodes() if _reads_untraceably(node)}
        self._graph = graph
        self._constants: dict[str, set[Node]] = defaultdict(set)
        self._calls: dict[tuple[Body, Value], tuple[Value, ...]] = {}
        self._call(graph.main, ())

    def constants_given_to(self, readers: Iterable[str]) -> set[Node]:
        return {node for op in readers for node in self._constants[op]}

    def given_to(self, readers: Iterable[str]) -> list[str]:
        constants = self.constants_given_to(readers)
        return sorted({os.fsdecode(path) for node in constants for path in node.values()})

    def _call(self, body: Body, arguments: tuple[Value, ...]) -> tuple[Value, ...]:
        if (body, arguments) not in self._calls:
            outputs: dict[Node, Value | list[Value]] = dict(
                zip(body.arguments, arguments, strict=False)
            )

            def value(edge: Edge) -> Value:
                output = outputs[edge.node]
                return output[edge.position] if isinstance(output, list) else output

            for node in body.nodes:
                if node not in outputs:
                    inputs = {name: tuple(map(value, edges)) for name, edges in node.inputs.items()}
                    outputs[node] = self._apply(node, inputs)
            self._calls[body, arguments] = tuple(map(value, body.results))
        return self._calls[body, arguments]

    def _apply(self, node: Node, inputs: dict[str, tuple[Value, ...]]) -> Value | list[Value]:
        """The value of all of a node's outputs, or a list with one for each."""
        op, callees = node.op, self._graph.callees(node)
        if op == "Const":
            is_text = node.attr("dtype").type == tf.string.as_datatype_enum
            return frozenset({node}) if is_text else None
        if op in _SELECTIONS:
            return _merge([value for name in _SELECTIONS[op] for value in inputs[name]])
        if op == "IdentityN":
            return list(inputs["input"])
        if op in ("TensorDataset", "TensorSliceDataset"):
            return inputs["components"]
        if op == "ListDataset":
            width = _width(node)
            return tuple(_merge(inputs["tensors"][i::width]) for i in range(width))
        if op == "ZipDataset":
            parts = [part for part in inputs["input_datasets"] if isinstance(part, tuple)]
            components = tuple(component for part in parts for component in part)
            return components if len(components) == _width(node) else None
        if op in _CALLS:
            results = [self._call(body, inputs[_CALLS[op]]) for body in callees]
            return [_merge(branches) for branches in zip(*results, strict=True)]
        if op in ops.MAPS or op in _FILTERS or op in ops.FLAT_MAPS:
            return self._apply_stage(node, inputs["input_dataset"][0], inputs["other_arguments"])
        for body in callees:
            self._call(body, ())
        if op in ops.READERS:
            (paths,) = inputs[ops.READERS[op]]
            if isinstance(paths, frozenset):
                self._constants[op] |= paths
            else:
                self.untraced.add(node)
        # The files that a pattern matches are found through the pattern.
        if op == "MatchingFiles":
            return frozenset()
        if op == "MatchingFilesDataset":
            return (frozenset(),)
        return (None,) * _width(node) if is_stage(node) else None

    def _apply_stage(self, node: Node, element: Value, captured: tuple[Value, ...]) -> Value:
        (body,) = self._graph.callees(node)
        if not isinstance(element, tuple):
            element = (None,) * (len(body.arguments) - len(captured))
        results = self._call(body, element + captured)
        if node.op in _FILTERS:
            return element
        return results if node.op in ops.MAPS else results[0]


def _merge(values: Sequence[Value]) -> Value:
    """A value that stands for any one of `values`."""
    tensors = [value for value in values if isinstance(value, frozenset)]
    datasets = [value for value in values if isinstance(value, tuple)]
    if len(values) == 1:
        return values[0]
    if len(tensors) == len(values):
        return frozenset[Node]().union(*tensors)
    if len(datasets) == len(values):
        return tuple(map(_merge, zip(*datasets, strict=False)))
    return None


def _width(node: Node) -> int:
    """The number of components in the elements of a dataset."""
    return len(node.attr("output_shapes").list.shape) or 1  # readers of records do not say


def _reads_untraceably(node: Node) -> bool:
    descriptors = node.attr("descriptor_source").s  # where decode_proto finds its message types
    in_file = descriptors and not descriptors.startswith((b"local://", b"bytes://"))
    return node.op in ops.UNTRACEABLE_READERS or bool(in_file)
