"""How tf.distribute divides a snapshot among workers.

It splits a pipeline at its source (policy FILE) or at its end (DATA), and neither is always right.
At the end, each worker reads everything, and an unseeded shuffle makes the shares overlap. At the
source, `take(100)` gives 100 to each worker, and `zip` loses its alignment.

Which is right depends on the stages after the snapshot, and only tf.distribute sees those. So a
snapshot asks for DATA, and a hook changes that to FILE when the whole pipeline is known.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from snapreg.errors import Misuse, Unhashable
from snapreg.tf import _private as private
from snapreg.tf._hashing import ops
from snapreg.tf._hashing.graph import Graph, Node, is_stage
from snapreg.tf._hashing.randomness import is_sloppy, is_unordered, is_unseeded, options_of
from snapreg.tf._marks import Mark, Split, new_name

log = logging.getLogger("snapreg")

Policy = tf.data.experimental.AutoShardPolicy

# What TensorFlow splits by file, and the stages that it looks through on its way there.
_FILE_SOURCES = ops.FILE_READERS.keys() - {"ReadFile", "SnapshotChunkDataset"}
_JOINS = {"ZipDataset", "ConcatenateDataset"}
_ONE_TO_ONE = {
    *ops.MAPS,
    *ops.TUNING_STAGES,
    *("OptionsDataset", "AssertCardinalityDataset", "CacheDataset", "CacheDatasetV2"),
}
_BY_POSITION = {"TakeDataset", "SkipDataset", "ShardDataset", "WindowDataset"}
_REBATCHES = {"RebatchDataset", "RebatchDatasetV2"}
_SEEN_THROUGH = {
    *_ONE_TO_ONE,
    *_BY_POSITION,
    *_REBATCHES,
    *ops.FLAT_MAPS,
    *ops.BATCHES,
    *("FilterDataset", "RepeatDataset", "ShuffleDataset", "ShuffleDatasetV3", "UnbatchDataset"),
    "ParseExampleDatasetV2",
}


class Original(NamedTuple):
    """What a snapshot takes over from the pipeline that it replaces."""

    options: Any = None
    by_file: bool = False
    snapshots: Mapping[str, str] = {}  # the ids of those that now hold its elements, by URI


UNKNOWN = Original()


def splits_by_file(graph: Graph) -> bool:
    """Whether tf.distribute would split this pipeline at its source."""
    return _flow(graph).by_file


def mark(reader: Any, original: Original, identity: Callable[[], tuple[str, int | None]]) -> Any:
    """The reader with the original's options, under a name that the hash and the hook know.

    `identity` gives the digest and the size of its mark.
    """
    options = tf.data.Options().merge(original.options or tf.data.Options())
    split: Split = "chosen"
    if options.experimental_distribute.auto_shard_policy == Policy.AUTO:
        options.experimental_distribute.auto_shard_policy = Policy.DATA
        split = "files" if original.by_file else "elements"
    return reader.with_options(
        options, name=new_name(lambda: Mark(*identity(), split, original.snapshots))
    )


def by_element(dataset: Any) -> Any:
    """For a dataset that has no source to split."""
    return _with_policy(dataset, Policy.DATA)


def worker_position() -> Any:
    """A dataset of one element, which `worker_and_count` reads.

    It is the start of 0, 1, 2... Of n workers that split it at its source, worker i sees i, i + n.
    """
    numbers = private.with_spec(tf.data.Dataset.range(2**31), (tf.TensorSpec([], tf.int64),))
    return private.map_inline(numbers, _pose_as_reader).take(2).batch(2)


def worker_and_count(position: Any) -> tuple[Any, Any]:
    first, second = tf.unstack(position, 2)
    return first, second - first


def _pose_as_reader(number: Any) -> tuple[Any]:
    no_files = tf.constant([], tf.string)
    tf.raw_ops.TFRecordDataset(filenames=no_files, compression_type="", buffer_size=0)
    return (number,)


class _Flow(NamedTuple):
    """What splitting at the source would mean for one stage's elements."""

    possible: bool = False  # TensorFlow finds a source to split behind every input
    by_file: bool = False  # and it would without the snapshots too
    size: int | None = None  # of the snapshot that these elements still match one to one
    batched: bool = False
    endless: bool = False
    random: bool = False  # each worker has an order of its own
    trimmed: bool = False  # a split would change how many elements are dropped
    selector: str = ""  # a stage that would pick or pair other elements after a split


def _choose_policy(dataset: Any, workers: Any) -> Any:
    if not tf.executing_eagerly() or workers == 1:
        return dataset
    if dataset.options().experimental_distribute.auto_shard_policy != Policy.DATA:
        return dataset
    try:
        graph = Graph.of(dataset)
    except Unhashable as error:
        log.warning(
            "Any snapshot in this pipeline is split at its end: seed its shuffles. %s", error
        )
        return dataset
    if any(_sets_policy(node) for node in graph.main.nodes):
        return dataset
    flow = _flow(graph)
    if not flow.random:
        exact = flow.by_file and not flow.selector and not flow.trimmed
        return _with_policy(dataset, Policy.FILE) if exact else dataset
    if flow.possible and not flow.selector:
        return _with_policy(dataset, Policy.FILE)
    if flow.by_file:
        raise Misuse(
            f"Workers cannot share this pipeline: it has both {flow.selector} and an unseeded "
            "shuffle after a snapshot, so they would repeat some elements and miss others. "
            f"Give the shuffle a seed, or move {flow.selector} before the snapshot."
        )
    return dataset  # it would be split at its end without the snapshot too


def _sets_policy(node: Node) -> bool:
    """Whether the user chose the policy here."""
    if node.mark:
        return node.mark.split == "chosen"
    return (
        node.op == "OptionsDataset" and options_of(node).distribute_options.auto_shard_policy != 0
    )


def _with_policy(dataset: Any, policy: Any) -> Any:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policy
    # TensorFlow would warn the user of a change to a policy that only snapreg had set.
    absl = logging.getLogger("absl")
    absl.addFilter(_is_not_about_policy)
    try:
        return dataset.with_options(options)
    finally:
        absl.removeFilter(_is_not_about_policy)


def _is_not_about_policy(record: logging.LogRecord) -> bool:
    return "option auto_shard_policy" not in record.getMessage()


def _flow(graph: Graph) -> _Flow:
    flows: dict[Node, _Flow] = {}
    sloppy = is_sloppy(graph)
    for node in filter(is_stage, graph.main.nodes):
        inputs = [flows[edge.node] for edge in node.edges if edge.node in flows]
        inner = list(graph.reached_from(node))
        random = (
            any(flow.random for flow in inputs)
            or is_unseeded(node)
            or is_unordered(node, sloppy)
            or (node.op not in ops.MAPS and any(map(is_unseeded, inner)))
        )
        if node.mark:
            flow = _Flow(True, node.mark.split == "files", node.mark.size)
        elif node.op in _FILE_SOURCES or (
            node.op in ops.FLAT_MAPS and any(each.op in _FILE_SOURCES for each in inner)
        ):
            flow = _Flow(True, True)
        elif node.op in _JOINS:
            flow = _joined(node, inputs)
        elif node.op in _SEEN_THROUGH and inputs:
            flow = _continued(node, inputs[0])
        else:
            flow = _Flow()
        flows[node] = flow._replace(random=random)
    return flows.get(graph.main.results[0].node, _Flow())


def _joined(node: Node, inputs: list[_Flow]) -> _Flow:
    sizes = {flow.size for flow in inputs}
    size = sizes.pop() if node.op == "ZipDataset" and len(sizes) == 1 else None
    # Elements in a random order have no partners to lose.
    misaligned = node.op == "ZipDataset" and size is None and not all(f.random for f in inputs)
    return _Flow(
        possible=all(flow.possible for flow in inputs),
        by_file=all(flow.by_file for flow in inputs),
        size=size,
        batched=all(flow.batched for flow in inputs),
        trimmed=any(flow.trimmed for flow in inputs),
        selector=max(flow.selector for flow in inputs) or "zip()" * misaligned,
    )


def _continued(node: Node, flow: _Flow) -> _Flow:
    if node.op in _ONE_TO_ONE:
        return flow
    flow = flow._replace(size=None)
    if node.op in _BY_POSITION:
        selector = flow.selector or ops.title(node.op) * (not flow.random)
        return flow._replace(trimmed=True, selector=selector)
    if node.op in ops.BATCHES:
        drops = node.constant("drop_remainder") != [False] and not flow.endless
        return flow._replace(batched=True, trimmed=flow.trimmed or drops)
    if node.op in _REBATCHES and not flow.batched:
        # Stored batches cannot be shared evenly, and Keras stops all workers at the mean.
        return flow._replace(trimmed=not flow.endless or flow.trimmed)
    if node.op == "RepeatDataset" and node.constant("count") == [-1]:
        return flow._replace(endless=True)
    return flow


private.before_auto_shard(_choose_policy)
