"""`snapshot` and `load`: tf.data pipelines through the registry."""

import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from snapreg._client import Client
from snapreg._datasets.building import Recipe
from snapreg._datasets.getting import OnUnavailable, get_all, get_existing
from snapreg._datasets.materialize import with_part_label
from snapreg._datasets.progress import report_progress
from snapreg._datasets.recorded import shared_memo
from snapreg._default import client_or_default
from snapreg._keys.making import Ignore
from snapreg._keys.sources import Sources
from snapreg._rpc.messages import ours
from snapreg._storage.paths import StrPath
from snapreg._storage.roots import open_root
from snapreg.errors import Diverged, Error, InvalidArgument, Misuse
from snapreg.tf import _blocks as blocks
from snapreg.tf import _private as private
from snapreg.tf import _saved as saved
from snapreg.tf import _sharding as sharding
from snapreg.tf._hashing import Callbacks, HashedPipeline
from snapreg.v1 import resources_pb2 as pb
from snapreg.v1.tensorflow_pb2 import DataServiceMetadata, VarLenFeatureProto


def snapshot(
    dataset: tf.data.Dataset | Sequence[tf.data.Dataset],
    root: StrPath,
    *,
    registry: Client | None = None,
    name: str = "",
    labels: Mapping[str, str] | None = None,
    sources: Sources | None = None,
    version: object = None,
    ignore: Ignore = (),
    compression: str | None = None,
    timeout: float | None = None,
    on_unavailable: OnUnavailable = "raise",
) -> tf.data.Dataset:
    """The dataset's elements, read from files under `root` that only one job has to write.

    A list of datasets is a dataset in parts: jobs build them side by side, and read them in order.
    `sources`, `version` and `ignore` are as in `graph_hash`, `timeout` and `on_unavailable` as in
    `Client.materialize`. `compression` is None or "gzip".
    """
    if not tf.executing_eagerly():
        raise Misuse("snapshot() writes files at once, so call it outside tf.function")
    in_parts = isinstance(dataset, list | tuple)
    parts: list[Any] = list(dataset) if in_parts else [dataset]
    _check_parts(parts)
    registry, where = client_or_default(registry), open_root(root)
    if sources is not None and not isinstance(sources, str | os.PathLike | set | frozenset):
        sources = list(sources)  # every part reads it

    memo = shared_memo(where, create=True)
    recipes, callbacks, by_file = [], Callbacks(version, ignore, memo), True
    for index, part in enumerate(parts):
        pipeline = HashedPipeline(
            part, sources=sources, version=version, callbacks=callbacks, memo=memo
        )
        by_file &= sharding.splits_by_file(pipeline.graph)
        recipes.append(
            _recipe(
                pipeline,
                part,
                name,
                with_part_label(labels, index) if in_parts else labels,
                compression,
            )
        )
    if version is not None and len({recipe.key for recipe in recipes}) < len(recipes):
        raise InvalidArgument(
            "two parts have the same hash, so they differ only in what version= hides, or not at "
            "all. Put what tells them apart in the graph, as with from_generator(args=...)."
        )
    snapshots = [d.snapshot for d in get_all(registry, where, recipes, timeout, on_unavailable)]
    _check_agreement(registry, snapshots)
    original = sharding.Original(parts[0].options(), by_file)
    read = blocks.read([where.child(s.path) for s in snapshots], parts[0].element_spec, original)
    if not in_parts:  # Keras leaves `class_names` and `file_paths` on the datasets that it makes
        vars(read).update({k: v for k, v in vars(dataset).items() if not k.startswith("_")})
    return read


def load(
    graph_hash: str | Sequence[str], root: StrPath, *, registry: Client | None = None
) -> tf.data.Dataset:
    """Opens a snapshot, or a list of parts, by graph hash, without the pipeline's code."""
    registry, where = client_or_default(registry), open_root(root)
    if isinstance(graph_hash, str):
        imported = saved.load(registry, where, graph_hash)
        if imported is not None:
            return imported
    hashes = [graph_hash] if isinstance(graph_hash, str) else graph_hash
    snapshots = [get_existing(registry, where, str(each)).snapshot for each in hashes]
    for found in snapshots:
        if not found.format.startswith(blocks.FORMAT.rstrip("0123456789")):
            raise Error(f"snapshot {found.id} was not written by snapreg.tf.snapshot")
    _check_agreement(registry, snapshots)
    return blocks.read([where.child(s.path) for s in snapshots])


def _check_parts(parts: list[Any]) -> None:
    if not parts:
        raise InvalidArgument("the list of parts is empty")
    for index, part in enumerate(parts):
        if not isinstance(part, tf.data.Dataset):
            raise TypeError(f"expected a tf.data.Dataset, not {type(part).__name__}")
        blocks.check_storable(part)
        if part.element_spec != parts[0].element_spec:
            raise InvalidArgument(
                f"part {index} has elements of {part.element_spec}, "
                f"but part 0 has {parts[0].element_spec}"
            )


def _recipe(
    pipeline: HashedPipeline,
    dataset: tf.data.Dataset,
    name: str,
    labels: Mapping[str, str] | None,
    compression: str | None,
) -> Recipe:
    def build(directory: str) -> blocks.Written:
        total = max(0, int(dataset.cardinality()))
        return blocks.write(
            pipeline.first_pass(),
            directory,
            compression=compression,
            progress=lambda elements, size: report_progress(elements, total=total, bytes=size),
        )

    def describe(written: blocks.Written) -> pb.Snapshot:
        found = pb.Snapshot(format=blocks.FORMAT, content_digest=written.digest)
        found.record.version = int(blocks.FORMAT.rpartition("/")[2])
        found.record.dtype.extend(written.dtypes)  # type: ignore[arg-type]
        found.record.num_elements = found.metadata.cardinality = written.num_elements
        found.metadata.element_spec = private.encode_spec(dataset.element_spec)
        if not compression:  # the enum has no value for gzip
            found.metadata.compression = DataServiceMetadata.COMPRESSION_OFF
        for feature, proto in pipeline.var_len_features.items():
            found.features[feature].CopyFrom(ours(VarLenFeatureProto, proto))
        return found

    return Recipe(pipeline.key, build, name, labels or {}, describe, lists_files=False)


def _check_agreement(registry: Client, snapshots: Sequence[pb.Snapshot]) -> None:
    """Workers that shard different draws would repeat some elements and drop others.

    Each looks only after its own snapshot is on record, so of any two the later sees the earlier.
    """
    if any(not mine.finalized_at for mine in snapshots):
        return  # the job is going on without the registry
    for mine in snapshots:
        for other in registry.list_snapshots(graph_hash=mine.record.graph_hash):
            if other.content_digest not in ("", mine.content_digest) and _held(registry, other):
                raise Diverged(
                    f"Run {registry.run_id!r} has two versions of {mine.name or 'a dataset'}: "
                    f"{mine.uri} and {other.uri}. The pipeline is random, so workers that shard it "
                    "would repeat and drop elements. Set a seed (also on list_files and shuffle), "
                    "or give all workers one shared root."
                )


def _held(registry: Client, other: pb.Snapshot) -> bool:
    if other.state == pb.SNAPSHOT_STATE_FINALIZED:
        readers = registry.list_snapshots(
            graph_hash=other.record.graph_hash, read_by=registry.run_id
        )
        return other.run_id == registry.run_id or any(s.id == other.id for s in readers)
    # It has been replaced, which matters only while another worker is still reading it.
    return any(
        execution.run_id == registry.run_id
        and execution.state == pb.EXECUTION_STATE_LIVE
        and (execution.host, execution.pid) != (socket.gethostname(), os.getpid())
        for execution in registry.get_snapshot(other.id).pinned_by
    )
