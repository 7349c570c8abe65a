"""Reads an imported directory of `Dataset.save` or `distributed_save`."""

from collections import defaultdict
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from snapreg._client import Client
from snapreg._storage.base import Root
from snapreg.errors import Damaged, Error, NotFound
from snapreg.files.importing import _imported as imported
from snapreg.files.importing import _tf_layouts as tf_layouts
from snapreg.tf import _private as private
from snapreg.tf import _sharding as sharding
from snapreg.v1 import resources_pb2 as pb

# Shards are read in turn, this many at a time. TensorFlow takes the number of cores instead.
_OPEN_SHARDS = 32
# Snappy comes last: it alone has no header that would rule a file out.
_COMPRESSIONS = ("", "GZIP", "ZLIB", "SNAPPY")

_as_is = tf.autograph.experimental.do_not_convert


def load(registry: Client, root: Root, graph_hash: str) -> Any:
    """The dataset, pinned and checked, or None if nothing was imported with this hash."""
    wanted = {"graph_hash": graph_hash, "state": pb.SNAPSHOT_STATE_FINALIZED}
    if not (newest := next(imported.entries(registry, **wanted), None)):
        return None
    place = next(imported.under(registry, root.resolved(), **wanted), None)
    if place is None:
        raise NotFound(f"{graph_hash} was imported from {newest.uri}, which is not in {root.uri}")
    parent, found = place
    if not found.metadata.element_spec:
        raise Error(f"{found.uri} records no element spec, so only its own pipeline can read it")
    snapshot = registry.reuse(graph_hash, volume=found.volume, files=True)
    if problem := imported.damage(parent, snapshot):
        if parent.exists(snapshot.path):  # or else this host may just not have it mounted
            imported.retire(registry, snapshot, problem)
        raise Damaged(f"{snapshot.uri} is not as it was imported: {problem}")
    return _read(parent, snapshot)


def _read(parent: Root, snapshot: pb.Snapshot) -> Any:
    try:
        spec = private.decode_spec(snapshot.metadata.element_spec)
    except (DecodeError, ValueError, TypeError) as error:
        raise Damaged(f"the element spec of {snapshot.uri} is damaged: {error}") from error
    top = parent.locate(snapshot.path)
    shards = [[f"{top}/{path}" for path in shard] for shard in _shards(snapshot)]
    compression = _compression(shards[0][0], spec) if shards else ""

    paths = tf.ragged.constant(shards, tf.string, ragged_rank=1)
    dataset = tf.data.Dataset.from_tensor_slices(paths).interleave(
        _as_is(lambda shard: _elements(shard, spec, compression)), cycle_length=_OPEN_SHARDS
    )
    if (count := snapshot.record.num_elements) >= 0:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
    return sharding.by_element(dataset)


def _shards(snapshot: pb.Snapshot) -> list[list[str]]:
    """The data files of each shard or stream, in order."""
    distributed = snapshot.format == tf_layouts.DISTRIBUTED
    pattern = tf_layouts.CHUNK_FILE if distributed else tf_layouts.SHARD_FILE
    shards = defaultdict(list)
    for file in snapshot.files:
        if match := pattern.fullmatch(file.path):
            shards[int(match["shard"] or 0)].append((int(match["index"]), file.path))
    return [[path for _, path in sorted(files)] for _, files in sorted(shards.items())]


def _elements(paths: Any, spec: Any, compression: str) -> Any:
    """These very files. `Dataset.load` would read whichever the directory holds by then."""
    dtypes = private.runtime_dtypes(spec)

    def read_file(path: Any) -> Any:
        variant = tf.raw_ops.SnapshotChunkDataset(
            chunk_file=path,
            compression=compression,
            output_types=dtypes,
            output_shapes=[tf.TensorShape(None)] * len(dtypes),
        )
        return tf.data.experimental.from_variant(variant, spec)

    return tf.data.Dataset.from_tensor_slices(paths).flat_map(_as_is(read_file))


def _compression(path: str, spec: Any) -> str:
    """It is recorded nowhere, but records have checksums, so only the right one reads."""
    for compression in _COMPRESSIONS:
        try:
            next(iter(_elements([path], spec, compression)))
        except tf.errors.UnimplementedError as error:
            raise Error(f"TensorFlow cannot open {path}: {error.message}") from error
        except (tf.errors.OpError, StopIteration) as error:
            problem = error
        else:
            return compression
    raise Damaged(f"{path} cannot be read with any compression") from problem
