"""Rebuilds a dataset from its graph, as it was before anything iterated over it.

A seeded shuffle moves on with each pass, and a cache keeps what it saw once. The graph shows
neither, so the data that belongs to a hash comes from a copy whose shuffles and caches are new.
"""

import tensorflow as tf

from snapreg.errors import Unhashable
from snapreg.tf._hashing import ops
from snapreg.tf._hashing.computed_paths import report_paths
from snapreg.tf._hashing.graph import Graph, Node, handle_name, is_handle, serialize
from snapreg.tf._hashing.randomness import is_unseeded, moves_on


def needs_copy(graph: Graph, *, read_only: bool) -> bool:
    """Whether the dataset holds anything that may differ from what its graph says.

    `read_only` is whether it leaves its variables and tables as they are. If it does not, and
    cannot be copied, this raises Unhashable.
    """
    if read_only:
        return any(is_handle(node) or node.op in ops.RESOURCE_SETUP for node in graph.main.nodes)
    stale = next(filter(_may_be_stale, graph.main.nodes), None)
    if stale and _may_share_resources(graph):
        raise Unhashable(
            f"Cannot hash the pipeline. Its {stale.op} may remember an earlier pass, and it cannot "
            "be copied, since several of its stages may write to one variable, as Keras's random "
            "layers do. Take the snapshot before those stages."
        )
    return stale is not None


def _may_be_stale(node: Node) -> bool:
    if "seed_generator" in node.inputs:
        return moves_on(node) and not is_unseeded(node)
    return node.op in ("CacheDatasetV2", "InitializeTableFromTextFileV2")


def _may_share_resources(graph: Graph) -> bool:
    """The graph gives each stage a copy of its own, so only unequal contents rule sharing out."""
    contents = [
        tuple(edge.node.attr("value").SerializeToString() for edge in node.edges[1:])
        for node in graph.main.nodes
        if node.op in ("AssignVariableOp", "LookupTableImportV2")
    ]
    return len(set(contents)) < len(contents)


def rebuild(
    graph: Graph, original: tf.data.Dataset, *, report: bool = False, has_sources: bool = False
) -> tf.data.Dataset:
    """A new dataset with resources of its own. Changes `graph` to name them.

    With `report`, it tells the build that this thread runs of the paths that it computes.
    """
    owners: dict[str, tf.Tensor] = {}  # by the old name, so stages that shared one still do
    for node in graph.main.nodes:
        if node.op not in ops.PASS_STATE:
            continue
        handle = node.inputs[ops.PASS_STATE[node.op]][0].node
        name = handle_name(handle)
        if name not in owners:
            owners[name] = _new_owner(node)
        (fresh,) = (
            proto.attr["value"].tensor
            for proto in serialize(owners[name]).node
            if is_handle(Node(proto, proto.op))
        )
        handle.attr("value").tensor.CopyFrom(fresh)
    callback = report_paths(graph, has_sources=has_sources) if report else None
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.proto.SerializeToString())
    dataset = tf.data.experimental.from_variant(variant, original.element_spec)
    # Resources and Python callbacks last only as long as the dataset that made them.
    dataset.snapreg_keep_alive = original, owners, callback
    return dataset


def _new_owner(stage: Node) -> tf.Tensor:
    """A tiny dataset that creates a resource like the one that `stage` started with."""
    common = {
        "input_dataset": tf.data.experimental.to_variant(tf.data.Dataset.range(1)),
        "output_types": [tf.int64],
        "output_shapes": [[]],
    }
    if stage.op == "CacheDatasetV2":
        return tf.raw_ops.CacheDatasetV2(filename="", cache=tf.raw_ops.DummyMemoryCache(), **common)
    seeds = {name: stage.inputs[name][0].node.values()[0] for name in ("seed", "seed2")}
    return tf.raw_ops.ShuffleDatasetV3(
        buffer_size=1,
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        reshuffle_each_iteration=moves_on(stage),
        **seeds,
        **common,
    )
