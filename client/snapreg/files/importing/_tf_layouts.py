"""Reads the directories that TensorFlow writes, without TensorFlow."""

import hashlib
import os
import re
from collections.abc import Iterable

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from snapreg._common import limits
from snapreg._keys.contents import outwait
from snapreg._keys.digests import digest_bytes
from snapreg._keys.sources import named_sources
from snapreg._storage.base import Root
from snapreg.errors import Damaged
from snapreg.v1.resources_pb2 import File, Snapshot
from snapreg.v1.tensorflow_pb2 import DataServiceMetadata, SnapshotMetadataRecord

METADATA = "snapshot.metadata"
SAVE = "tensorflow-save"
SNAPSHOT = "tensorflow-snapshot"
LEGACY = "tensorflow-legacy-snapshot"
DISTRIBUTED = "tensorflow-distributed-save"

RUN = re.compile("[0-9]{10,20}|[0-9a-f]{16}")  # a random 64-bit number
SHARD_FILE = re.compile(r"[^/]+/(?:(?P<shard>[0-9]+)\.shard/)?(?P<index>[0-9]+)\.snapshot")
CHUNK_FILE = re.compile("chunks/chunk_(?P<shard>[0-9]+)_(?P<index>[0-9]+)_(?P<count>-?[0-9]+)")

_SPEC = "dataset_spec.pb"
_COMPRESSION = re.compile(rb'^\s*compression: *"(\w*)"\s*$', re.MULTILINE)


def is_inner(name: str) -> bool:
    """Whether a directory of this name, beside the metadata, holds TensorFlow's data."""
    return bool(RUN.fullmatch(name)) or name in ("chunks", "streams", "prefetched_splits")


def digest(*parts: str | bytes) -> str:
    """32 hex digits, as an id has."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def identity(parent: Root, name: str) -> str:
    """It changes when TensorFlow finishes writing to the directory, or starts again."""
    data = _read(parent, f"{name}/{METADATA}")
    if not _is_distributed(data):
        return digest(data)  # it holds a random run id
    stamp = _write_stamp(parent.locate(f"{name}/{METADATA}"), data)
    return digest(data, stamp, str(parent.exists(f"{name}/DONE")))


def _write_stamp(name: str, data: bytes) -> str:
    """Tells one writing of a file from another of the same `data`. Stored ids are made of it."""
    ((_, location, state, _),) = named_sources(name)[0].scan()
    if isinstance(state, str):
        return f"{state} {name}"
    outwait([state.mtime])
    place = os.path.realpath(os.path.dirname(location))
    return f"{state.size} {state.mtime} {place} {digest_bytes(data)}"


def describe(parent: Root, name: str) -> Snapshot:
    """The record, format, files and element spec of a directory. Raises Damaged."""
    data = _read(parent, f"{name}/{METADATA}")
    sizes = {path: size for path, (size, _) in parent.listing(name).items()}
    for path in sizes:  # TensorFlow reads through links
        if parent.local_path(path) and (entry := parent.stat(f"{name}/{path}")):
            sizes[path] = entry[0]
    if _is_distributed(data):
        snapshot, files = _distributed(name, data, sizes), list(sizes)
    else:
        snapshot = _recorded(parent, name, data)
        files = _run_files(snapshot, sizes)
    if snapshot.record.finalized:
        _check_data(snapshot, {path: sizes[path] for path in files})
    snapshot.files.extend(File(path=path, size=sizes[path]) for path in sorted(files))
    return snapshot


def _read(parent: Root, path: str) -> bytes:
    try:
        data = parent.read(path)
    except FileNotFoundError, NotADirectoryError, IsADirectoryError:
        raise Damaged(f"{path.rpartition('/')[2]} is missing") from None
    if not 0 < len(data) <= limits.SNAPSHOT_BYTES:
        raise Damaged(f"{path.rpartition('/')[2]} has {len(data):,} bytes, which cannot be right")
    return data


def _is_distributed(data: bytes) -> bool:
    return data.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"element_spec")


def _recorded(parent: Root, name: str, data: bytes) -> Snapshot:
    try:
        record = SnapshotMetadataRecord.FromString(data)
    except DecodeError, UnicodeDecodeError:
        raise Damaged(f"{METADATA} is not a SnapshotMetadataRecord") from None
    if not re.fullmatch(r"[\w-]+", record.run_id):
        raise Damaged(f"{METADATA} names no run directory")
    snapshot = Snapshot(record=record, run_id=record.run_id)
    if record.graph_hash:
        snapshot.format = SNAPSHOT if record.version >= 2 else LEGACY
        return snapshot
    snapshot.format = SAVE
    snapshot.record.graph_hash = f"tf-{digest(name, record.run_id)}"
    if record.finalized:
        snapshot.metadata.cardinality = record.num_elements
        if parent.exists(f"{name}/{_SPEC}"):  # a save inside tf.function writes none
            snapshot.metadata.element_spec = _read(parent, f"{name}/{_SPEC}")
    return snapshot


def _run_files(snapshot: Snapshot, names: Iterable[str]) -> list[str]:
    run = snapshot.record.run_id
    files = []
    for path in names:
        in_run = path.partition("/")[0] == run
        if path in (METADATA, _SPEC) or (in_run and SHARD_FILE.fullmatch(path)):
            files.append(path)
        elif in_run and (path == run or path.endswith(".shard")):
            raise Damaged(f"{path!r} is a link or a file, not a directory")
    return files


def _distributed(name: str, data: bytes, sizes: dict[str, int]) -> Snapshot:
    if "ERROR" in sizes:
        raise Damaged("the save failed, as its file ERROR tells")
    snapshot = Snapshot(format=DISTRIBUTED, run_id="import")
    # But for the compression, which is a string here, the text is that of a DataServiceMetadata.
    try:
        text_format.Parse(_COMPRESSION.sub(b"", data).decode("utf-8-sig"), snapshot.metadata)
    except text_format.ParseError, ValueError:
        raise Damaged(f"{METADATA} is not a DistributedSnapshotMetadata") from None
    if b"SNAPPY" in _COMPRESSION.findall(data):
        snapshot.metadata.compression = DataServiceMetadata.COMPRESSION_SNAPPY
    record = snapshot.record
    record.graph_hash = f"tf-{digest(name, snapshot.metadata.element_spec)}"
    if "DONE" in sizes:
        counts = [int(chunk["count"]) for chunk in map(CHUNK_FILE.fullmatch, sizes) if chunk]
        known = all(0 <= count < 2**40 for count in counts)
        record.num_elements = snapshot.metadata.cardinality = sum(counts) if known else -2
        record.finalized = True
    return snapshot


def _check_data(snapshot: Snapshot, sizes: dict[str, int]) -> None:
    """TensorFlow lists its files nowhere, but it makes each for an element, so none is empty."""
    pattern = CHUNK_FILE if snapshot.format == DISTRIBUTED else SHARD_FILE
    data = list(filter(pattern.fullmatch, sizes))
    if not data and (snapshot.format != SAVE or snapshot.record.num_elements):
        raise Damaged("it is finalized, but has no data files")
    # The legacy writer opens a file for each of its threads, whether or not that gets any work.
    if snapshot.format != LEGACY and (empty := [path for path in data if not sizes[path]]):
        raise Damaged(f"{min(empty)!r} is empty")
