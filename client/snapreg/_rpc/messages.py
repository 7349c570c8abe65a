"""Takes TensorFlow's messages or ours, and plain Python values, and gives ours."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from google.protobuf.message import Message

from snapreg.v1 import tensorflow_pb2 as tf
from snapreg.v1.resources_pb2 import File

_TENSORFLOW_PACKAGES = {
    "SnapshotMetadataRecord": "tensorflow.data.experimental",
    "DataServiceMetadata": "tensorflow.data",
}


Files = Mapping[str, int] | Iterable[File]  # a mapping gives each path's size


def is_a(kind: type[Message], value: object) -> bool:
    name = kind.DESCRIPTOR.name
    theirs = f"{_TENSORFLOW_PACKAGES.get(name, 'tensorflow')}.{name}"
    return isinstance(value, kind) or (
        isinstance(value, Message) and value.DESCRIPTOR.full_name == theirs
    )


def ours[M: Message](kind: type[M], value: Any) -> M:
    if isinstance(value, kind):
        return value
    # The bytes of another type of message would parse without complaint.
    if not is_a(kind, value):
        raise TypeError(f"expected a {kind.DESCRIPTOR.name}, not {type(value).__name__}")
    return kind.FromString(value.SerializeToString())


def snapshot_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """The same keys, with values that a Snapshot or a finalize request accepts."""
    fields = {key: value for key, value in given.items() if value is not None}
    if "record" in fields:
        fields["record"] = ours(tf.SnapshotMetadataRecord, fields["record"])
    if isinstance(fields.get("inputs"), str):
        raise TypeError("inputs: expected a list of snapshot ids, not one string")
    if "uri" in fields:
        fields["uri"] = os.fspath(fields["uri"])
    if isinstance(files := fields.get("files"), Mapping):
        fields["files"] = [File(path=path, size=size) for path, size in files.items()]
    if "metadata" in fields:
        fields["metadata"] = ours(tf.DataServiceMetadata, fields["metadata"])
    if features := fields.get("features"):
        fields["features"] = {name: ours(tf.VarLenFeatureProto, f) for name, f in features.items()}
    return fields


def microseconds(moment: datetime | int | None) -> int:
    if isinstance(moment, datetime):
        return max(1, round(moment.timestamp() * 1e6))  # 0 would mean no filter
    return moment or 0
