"""Cuts a pipeline at its source, where that provably changes nothing.

A source is a list of files, a range or slices. If every later stage treats each element alone, the
pipelines over consecutive runs of the source give, one after another, what the whole gives.
"""

import copy
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from snapreg._keys.digests import digest_bytes, digest_json
from snapreg.tf._hashing import ops
from snapreg.tf._hashing.blind_spots import blind_spots, is_unknown_state
from snapreg.tf._hashing.graph import Graph, Node, handle_name, is_stage
from snapreg.tf._hashing.inputs import KINDS_OF_READERS, GraphFiles
from snapreg.tf._hashing.paths import ReadPaths
from snapreg.tf._hashing.randomness import is_unseeded, moves_on

_NO_EFFECT = {*ops.TUNING_STAGES, "OptionsDataset", "CacheDatasetV2"}
_ONE_TO_MANY = {
    *ops.FLAT_MAPS,
    *("FilterDataset", "UnbatchDataset", "IgnoreErrorsDataset"),
}
_SELECTIONS = {"TakeDataset", "SkipDataset", "ShardDataset", "ShuffleDatasetV3"}

Rows = Any  # positions in a source: a range, or an array once they are shuffled


class NotDivided(Exception):
    """Its text names the stage that prevents the cut."""


@dataclass
class _Trace:
    """Where a stage's elements come from."""

    sources: dict[Node, Rows]  # for each source, the rows that are used; all of one length
    one_to_one: bool = True  # each element comes from `step` rows
    step: int = 1  # a cut may fall only on a multiple of this
    selections: list[Node] = field(default_factory=list)  # stages that `sources` accounts for
    may_fail: bool = False  # a function has been applied
    selects_results: bool = False  # a selection follows one, and does not count its failures

    @property
    def length(self) -> int:
        return min(map(len, self.sources.values()))


class Cut:
    """A pipeline as `size` inputs, of which any run is a pipeline too.

    An input is one of the source's `rows`, or as many as make a batch.

    Raises NotDivided, also for fewer than `least_cheap_rows` that take little work. It takes
    `graph` over, and changes it.
    """

    def __init__(self, graph: Graph, least_cheap_rows: int) -> None:
        trace = _trace(graph)
        self.rows = trace.length
        self.size = -(-trace.length // trace.step)
        if self.size < 2:
            raise NotDivided("its source has only one input")
        reads = any(source.op in ops.FILE_READERS for source in trace.sources)
        if not graph.functions and not reads:
            raise NotDivided("it computes nothing")
        inner = {node.op for body in graph.functions.values() for node in body.nodes}
        self.is_heavy = any(map(ops.is_heavy, inner))
        # A row may stand for any amount of work if it opens a file or a dataset.
        opens = reads or any(op in ops.READERS or "Dataset" in op for op in inner)
        self.has_cheap_rows = not self.is_heavy and not opens
        if self.has_cheap_rows and self.rows < least_cheap_rows:
            raise NotDivided("it has too little work to share")
        self._step, self._sources = trace.step, trace.sources
        self._values = {
            edge.node: edge.node.array()
            for source in trace.sources
            for edge in _source_inputs(source)
        }
        paths = ReadPaths(graph)
        self._path_lists = [
            [node for node in self._values if node in paths.constants_given_to(readers)]
            for readers in KINDS_OF_READERS
        ]
        # An input is either a whole file of elements, or just one element.
        self.has_files = any(self._path_lists) and not trace.one_to_one

        for stage in trace.selections:
            _bypass(stage)
        self._proto = graph.proto
        self._set(0, 0)
        self.template = Graph(copy.deepcopy(graph.proto))  # what all parts have in common

    def names(self) -> list[str] | None:
        """The path in each input, if there is one."""
        for node in (node for nodes in self._path_lists for node in nodes):
            paths = self._slices(0, self.size)[node][:: self._step]
            if paths.ndim == 1:
                return [os.fsdecode(path) for path in paths]
        return None

    def digest(self, start: int, stop: int) -> str:
        """Of the values of these inputs, wherever in the source they lie."""
        return digest_json([_digest(array) for array in self._slices(start, stop).values()])

    def files(self, start: int, stop: int) -> GraphFiles:
        """Those that these inputs name."""
        slices = self._slices(start, stop)

        def paths(nodes: list[Node]) -> list[str]:
            flat = (path for node in nodes for path in slices[node].flat)
            return sorted(set(map(os.fsdecode, flat)))

        return GraphFiles(*map(paths, self._path_lists))

    def graph(self, start: int, stop: int) -> Graph:
        """The pipeline over just these inputs."""
        self._set(start, stop)
        return Graph(copy.deepcopy(self._proto))

    def _set(self, start: int, stop: int) -> None:
        for node, array in self._slices(start, stop).items():
            tensor = node.attr("value").tensor
            tensor.CopyFrom(tf.make_tensor_proto(array, tensor.dtype))

    def _slices(self, start: int, stop: int) -> dict[Node, Any]:
        """The constants that make the sources give just these inputs."""
        slices: dict[Node, Any] = {}
        for source, all_rows in self._sources.items():
            rows = all_rows[start * self._step : stop * self._step]
            nodes = [edge.node for edge in _source_inputs(source)]
            values = [self._values[node] for node in nodes]
            if source.op == "RangeDataset":
                run = range(*map(int, values))[rows.start : rows.stop : rows.step] or range(0)
                arrays = [np.array(n, np.int64) for n in (run.start, run.stop, run.step)]
            else:
                # A slice copies nothing. Selections give only ranges that go upwards.
                where = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
                arrays = [np.atleast_1d(value)[where] for value in values]
            slices |= dict(zip(nodes, arrays, strict=True))
        return slices


def _digest(array: Any) -> object:
    if array.dtype != object:
        return array.shape, digest_bytes(array.tobytes())
    digest = hashlib.sha256()
    for text in array.flat:
        digest.update(b"%d " % len(text) + text)
    return array.shape, digest.hexdigest()


def _source_inputs(source: Node) -> Sequence[Any]:
    return source.inputs["filenames"] if source.op in ops.FILE_READERS else source.edges


def _bypass(stage: Node) -> None:
    identity = tf.compat.v1.NodeDef(name=stage.proto.name, op="Identity")
    identity.input.append(stage.proto.input[0])
    identity.attr["T"].type = tf.variant.as_datatype_enum
    stage.proto.CopyFrom(identity)


def _trace(graph: Graph) -> _Trace:
    if hidden := next(blind_spots(graph), None):
        raise NotDivided(hidden)
    last = graph.main.results[0].node
    traces: dict[Node, _Trace] = {}
    _check_shuffles(stages := _stages(last))
    for stage in stages:
        _check_functions(graph, stage)
        inputs = [traces[edge.node] for edge in stage.edges if edge.node in traces]
        trace = _combine(stage, inputs) if inputs else _source(stage)
        if trace is None:
            raise NotDivided(f"{ops.title(stage.op)} does not treat each element alone")
        traces[stage] = trace
    return traces[last]


def _stages(last: Node) -> list[Node]:
    """Those that feed `last`, each after its inputs. Not those that fill a table."""
    stages = [last]
    for stage in stages:
        stages += [edge.node for edge in stage.edges if is_stage(edge.node)]
    return stages[::-1]


def _check_shuffles(stages: list[Node]) -> None:
    generators = [
        handle_name(stage.inputs["seed_generator"][0].node)
        for stage in stages
        if "seed_generator" in stage.inputs and moves_on(stage)
    ]
    if len(set(generators)) < len(generators):
        raise NotDivided("one shuffle() is read twice, and gives another order each time")


def _check_functions(graph: Graph, stage: Node) -> None:
    name = ops.title(stage.op)
    if tf.variant.as_datatype_enum in stage.attr("Targuments").list.type:
        raise NotDivided(f"{name} reads another dataset")
    for node in graph.reached_from(stage):
        if node.op in ops.PYTHON_CALLBACKS and is_unknown_state(node):
            raise NotDivided(f"{name} calls Python that may keep state; see stateful=False")
        if (node.op in ops.RANDOM or "seed2" in node.inputs) and not is_unseeded(node):
            raise NotDivided(f"{name} has seeded draws, which follow on from element to element")


def _source(stage: Node) -> _Trace:
    if stage.op == "TensorDataset":
        raise NotDivided("its source is a generator or from_tensors()")
    is_list = stage.op == "TensorSliceDataset" or "filenames" in stage.inputs
    if not (is_list or stage.op == "RangeDataset"):
        name = "a snapshot" if stage.mark else ops.title(stage.op)
        raise NotDivided(f"its source is {name}, not a list of files, a range or slices")
    nodes = [edge.node for edge in _source_inputs(stage)]
    if any(n.op != "Const" or n.attr("dtype").type == tf.variant.as_datatype_enum for n in nodes):
        raise NotDivided("its source holds ragged or sparse tensors, or datasets")
    if not is_list:
        numbers = range(*(int(node.values()[0]) for node in nodes))
        return _Trace({stage: range(len(numbers[: 2**62]))})
    sizes = [dim.size for dim in nodes[0].attr("value").tensor.tensor_shape.dim] or [1]
    return _Trace({stage: range(sizes[0])}, one_to_one=stage.op == "TensorSliceDataset")


def _combine(stage: Node, inputs: list[_Trace]) -> _Trace | None:
    trace = inputs[0]
    by_row = all(each.one_to_one and each.step == 1 for each in inputs)
    if stage.op in _NO_EFFECT:
        return trace
    if stage.op in ops.MAPS or stage.op == "ParseExampleDatasetV2":
        return replace(trace, may_fail=True)
    if stage.op in _ONE_TO_MANY:
        # An error shifts the batches and selections that follow it.
        if stage.op == "IgnoreErrorsDataset" and (trace.step > 1 or trace.selects_results):
            return None
        if "cycle_length" in stage.inputs and stage.constant("cycle_length") != [1]:
            raise NotDivided("interleave() mixes the elements of several inputs")
        trace.one_to_one = False
        return trace
    if stage.op in ops.BATCHES and trace.one_to_one:
        trace.step *= int(stage.inputs["batch_size"][0].node.values()[0])
        return trace
    if stage.op == "ZipDataset" and by_row:
        length = min(each.length for each in inputs)
        sources = {node: rows[:length] for each in inputs for node, rows in each.sources.items()}
        return _Trace(
            sources,
            selections=[node for each in inputs for node in each.selections],
            may_fail=any(each.may_fail for each in inputs),
            selects_results=any(each.selects_results for each in inputs),
        )
    if stage.op in _SELECTIONS and by_row:
        chosen = _chosen(stage, trace)
        sources = {
            node: rows[chosen] if isinstance(chosen, slice) else np.asarray(rows)[chosen]
            for node, rows in trace.sources.items()
        }
        selections = [*trace.selections, stage]
        return replace(
            trace, sources=sources, selections=selections, selects_results=trace.may_fail
        )
    return None


def _chosen(stage: Node, trace: _Trace) -> Any:
    """The positions that a stage passes on, which do not depend on the elements."""
    number = {
        name: int(edges[0].node.values()[0])
        for name, edges in stage.inputs.items()
        if name not in ("input_dataset", "seed_generator")
    }
    if stage.op == "ShardDataset":
        return slice(number["index"], None, number["num_shards"])
    if stage.op != "ShuffleDatasetV3":
        count = trace.length if number["count"] < 0 else number["count"]
        return slice(count) if stage.op == "TakeDataset" else slice(count, None)
    if is_unseeded(stage):
        raise NotDivided("shuffle() or list_files() has no seed")
    if any(source.op == "RangeDataset" for source in trace.sources):
        raise NotDivided("shuffle() mixes the numbers of a range")
    positions = tf.data.Dataset.range(trace.length)
    variant = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=tf.data.experimental.to_variant(positions),
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        reshuffle_each_iteration=moves_on(stage),
        output_types=[tf.int64],
        output_shapes=[[]],
        **number,
    )
    shuffled = tf.data.experimental.from_variant(variant, positions.element_spec)
    return next(shuffled.batch(max(1, trace.length)).as_numpy_iterator(), slice(0))
