"""Finds unseeded draws that two snapshots would have to agree on.

Each snapshot is written by whichever job comes first, from that job's own draw. That is harmless
while the draw only orders or perturbs the elements of one snapshot. It is not once the draw is
kept for other pipelines to share, or decides which elements this one holds.
"""

from collections.abc import Iterable
from typing import NamedTuple

from tensorflow.core.framework import dataset_options_pb2

from snapreg.errors import Unhashable
from snapreg.tf._hashing import ops
from snapreg.tf._hashing.graph import Body, Graph, Node, is_stage

_SHUFFLES = {"ShuffleDataset", "ShuffleDatasetV3", "GlobalShuffleDataset"}
_RANDOM_SOURCES = {"RandomDataset", "RandomDatasetV2"}
_CACHES = {"CacheDataset", "CacheDatasetV2"}
_FILTERS = {"FilterDataset", "TakeWhileDataset", "UniqueDataset"}
# Stages that keep the same elements in whatever order they get them. Any other may select.
_BLIND_TO_ORDER = {
    *_SHUFFLES,
    *ops.TUNING_STAGES,
    *ops.MAPS,
    *ops.FLAT_MAPS,
    *ops.BATCHES,
    *("OptionsDataset", "AssertCardinalityDataset", "IgnoreErrorsDataset", "FilterDataset"),
    *("RepeatDataset", "UnbatchDataset", "ConcatenateDataset", "UniqueDataset"),
    *("GroupByWindowDataset", "ParseExampleDatasetV2"),
}


class _Draws(NamedTuple):
    """The unseeded op that decides each aspect of a dataset or tensor, or "" for none."""

    order: str = ""
    rows: str = ""  # which elements a batch holds
    values: str = ""


def refuse_shared_draws(graph: Graph) -> None:
    """Raises Unhashable if the pipeline keeps an unseeded draw, or selects by one."""
    _Tracer(graph).trace(graph.main, _Draws())


def is_sloppy(graph: Graph) -> bool:
    """Whether the options let parallel stages give their elements in any order."""
    every = (options_of(node) for node in graph.nodes() if node.op == "OptionsDataset")
    return any(options.HasField("deterministic") and not options.deterministic for options in every)


def options_of(node: Node) -> dataset_options_pb2.Options:
    return dataset_options_pb2.Options.FromString(node.attr("serialized_options").s)


def is_unordered(node: Node, sloppy: bool) -> bool:
    """Whether a parallel stage gives its elements as they get ready."""
    setting = node.attr("deterministic").s
    return bool(setting == b"false" or (setting == b"default" and sloppy))


def is_unseeded(node: Node) -> bool:
    """Whether a shuffle, a random source or a random op draws its own seed."""
    if "seed2" in node.inputs:
        return bool(node.constant("seed") == node.constant("seed2") == [0])
    return node.op in ops.RANDOM and not node.attr("seed").i and not node.attr("seed2").i


def shuffle_seeds(node: Node) -> list[int]:
    """Empty unless it is a shuffle whose seeds are constants."""
    seeds = [node.constant(name) for name in ("seed", "seed2") if node.op in _SHUFFLES]
    return [int(each[0]) for each in seeds if each] if all(seeds) else []


def moves_on(node: Node) -> bool:
    """Whether a shuffle or a random source draws anew for each pass."""
    return bool(
        node.attr("reshuffle_each_iteration").b or node.attr("rerandomize_each_iteration").b
    )


class _Tracer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sloppy = is_sloppy(graph)
        self._traced: dict[tuple[Body, _Draws], _Draws] = {}

    def trace(self, body: Body, given: _Draws) -> _Draws:
        """The draws in a body's results, if its arguments hold the `given` ones."""
        if (body, given) not in self._traced:
            draws = dict.fromkeys(body.arguments, given)
            for node in body.nodes:
                if node not in draws:
                    inputs = _merged(draws[edge.node] for edge in node.edges)
                    if inputs.rows and _cuts_rows(node):
                        raise _selects(f"{node.op} on a batch", inputs.rows)
                    apply = self._stage if is_stage(node) else self._op
                    draws[node] = apply(node, inputs)
            self._traced[body, given] = _merged(draws[edge.node] for edge in body.results)
        return self._traced[body, given]

    def _op(self, node: Node, inputs: _Draws) -> _Draws:
        if node.op in ("Shape", "Size", "Rank"):
            return _Draws(values=inputs.values)
        results = [self.trace(body, inputs) for body in self._graph.callees(node)]
        return _merged([inputs, *results, _Draws(values=node.op * is_unseeded(node))])

    def _stage(self, node: Node, inputs: _Draws) -> _Draws:
        name = ops.title(node.op)
        if is_unseeded(node) and not moves_on(node):
            raise _keeps(name, name)
        if node.op in _CACHES and any(inputs):
            raise _keeps(name, next(filter(None, inputs)))
        if inputs.order and node.op not in _BLIND_TO_ORDER:
            raise _selects(name, inputs.order)

        element = inputs._replace(order="")
        results = _merged(self.trace(body, element) for body in self._graph.callees(node))
        draws = _merged([inputs, results])
        if node.op in _FILTERS and (cause := draws.values or draws.rows):
            raise _selects(name, cause)

        if node.op in _RANDOM_SOURCES:
            return _Draws(values=name * is_unseeded(node))
        order = draws.order or name * is_unseeded(node)
        if is_unordered(node, self._sloppy):
            order = order or f"{name} with deterministic=False"
        if node.op in ops.BATCHES:
            return _Draws(order, draws.rows or order, draws.values)
        if node.op in ("UnbatchDataset", "TensorSliceDataset"):
            return _Draws(order or draws.rows, "", draws.values)
        if node.op in ops.FLAT_MAPS or node.op == "DirectedInterleaveDataset":
            order = order or draws.values  # they may decide how many elements come, and whose
        return draws._replace(order=order)


def _merged(draws: Iterable[_Draws]) -> _Draws:
    return _Draws(*(next(filter(None, aspect), "") for aspect in zip(*draws, strict=True)))


def _cuts_rows(node: Node) -> bool:
    """Whether this is `batch[:n]` or the like, on a function's own argument."""
    if node.op != "StridedSlice" or node.inputs["input"][0].node.op != "_Arg":
        return False
    masks = {name: node.attr(f"{name}_mask").i for name in ("begin", "end", "ellipsis", "new_axis")}
    return not (masks["begin"] & masks["end"] | masks["ellipsis"] | masks["new_axis"]) & 1


def _keeps(stage: str, cause: str) -> Unhashable:
    return _refusal(
        f"{stage} keeps one draw for every pipeline that is built on it, but each of their "
        "snapshots would hold a draw of its own",
        cause,
    )


def _selects(stage: str, cause: str) -> Unhashable:
    return _refusal(
        f"What {stage} selects depends on a draw, and another snapshot would select from another "
        "draw: the two would overlap",
        cause,
    )


def _refusal(problem: str, cause: str) -> Unhashable:
    remedy = (
        f"Remove deterministic=False from {cause.split()[0]} and from the options"
        if "deterministic" in cause
        else f"Give {cause} a seed (list_files and sample_from_datasets take one too)"
    )
    return Unhashable(f"Cannot hash the pipeline. {problem}. {remedy}, or snapshot before it.")
