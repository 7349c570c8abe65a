"""What each field of a request may hold, by its message and its name.

A field that is not listed gets the defaults of `Constraint`, so a new one is always bounded.
"""

from typing import Any, NamedTuple

from snapreg._common import limits
from snapreg.v1 import registry_pb2, resources_pb2


class Constraint(NamedTuple):
    required: bool = False
    text_bytes: int = limits.TEXT_BYTES  # of a string, or of each string in a list or a map
    key_bytes: int = limits.KEY_BYTES  # of each key in a map
    entries: int = limits.BATCH  # of a list or a map
    between: tuple[float, float] = (0, 2**63)
    relative_path: bool = False
    label_names: bool = False  # a map whose keys hold no "="


_REQUIRED = Constraint(required=True)
_ID = Constraint(text_bytes=limits.ID_BYTES)
_REQUIRED_ID = _ID._replace(required=True)
_KEY = Constraint(text_bytes=limits.KEY_BYTES)
_REQUIRED_KEY = _KEY._replace(required=True)
_URI = Constraint(text_bytes=limits.PATH_BYTES)
_PATH = _URI._replace(relative_path=True)
_LABELS = Constraint(entries=limits.LABELS, label_names=True)
_INGREDIENTS = Constraint(entries=limits.INGREDIENTS)
_STATE = Constraint(between=(0, max(resources_pb2.SnapshotState.values())))

# Fields that mean the same in several messages.
_DESCRIPTION = {"name": _KEY, "labels": _LABELS}
_FILTERS = {**_DESCRIPTION, "run_id": _KEY, "graph_hash": _KEY, "state": _STATE}
_CONTENTS = {
    "uri": _URI,
    "path": _PATH,
    "features": Constraint(entries=limits.SNAPSHOT_BYTES // 32),
    "files": Constraint(entries=limits.FILES),
    "inputs": _ID._replace(entries=limits.INPUTS),
}
_CHANGE = {"snapshot_id": _REQUIRED, "request_id": _ID}

_FIELDS: dict[str, dict[str, Constraint]] = {
    "Snapshot": {**_DESCRIPTION, **_CONTENTS, "run_id": _KEY, "ingredients": _INGREDIENTS},
    "SnapshotMetadataRecord": {
        "graph_hash": _KEY,
        "run_id": _KEY,
        "dtype": Constraint(entries=limits.SNAPSHOT_BYTES),
    },
    # The sizes of a snapshot's files must add up within 64 bits.
    "File": {"path": _PATH, "size": Constraint(between=(0, 2**63 // limits.FILES))},
    "TensorShapeProto.Dim": {"name": _KEY},
    "RegisterSnapshotsRequest": {"snapshots": _REQUIRED, "request_id": _ID},
    "FinalizeSnapshotRequest": {
        **_CHANGE,
        **_CONTENTS,
        "num_elements": Constraint(between=(-2, 2**63)),  # TensorFlow's "unknown" is -2
    },
    "LookupByGraphHashRequest": {"graph_hash": _REQUIRED_KEY},
    "BatchLookupByGraphHashRequest": {"graph_hashes": _KEY},
    "GetSnapshotRequest": {"snapshot_id": _REQUIRED},
    "ListSnapshotsRequest": {**_FILTERS, "read_by": _KEY, "feature": _KEY},
    "StartExecutionRequest": {
        "execution_id": _ID,
        "run_id": _REQUIRED_KEY,
        "host": _KEY,
        "lease_seconds": Constraint(between=limits.LEASE_SECONDS),
    },
    "HeartbeatRequest": {"execution_id": _REQUIRED_ID},
    "HeartbeatRequest.Held": {"claim_id": _REQUIRED_ID},
    "HeartbeatRequest.GivenUp": {"claim_id": _REQUIRED_ID},
    "EndExecutionRequest": {"execution_id": _REQUIRED_ID},
    "ReleasePinsRequest": {"execution_id": _REQUIRED_ID, "request_id": _ID},
    "ClaimSnapshotRequest": {
        **_DESCRIPTION,
        "execution_id": _REQUIRED_ID,
        "claim_id": _REQUIRED_ID,
        "graph_hash": _REQUIRED_KEY,
        "wait_seconds": Constraint(between=(0, limits.WAIT_SECONDS)),
        "stall_seconds": Constraint(between=limits.STALL_SECONDS),
        "ingredients": _INGREDIENTS,
    },
    "UndoReuseRequest": {**_CHANGE, "run_id": _REQUIRED_KEY},
    "AbortSnapshotRequest": _CHANGE,
    "InvalidateSnapshotRequest": _CHANGE,
    "DeleteSnapshotRequest": _CHANGE,
    "RecoverSnapshotRequest": _CHANGE,
    "RelocateSnapshotsRequest": {"root_uri": _URI._replace(required=True)},
    "WatchRequest": _FILTERS,
    "PutResourceHandlesRequest": {"run_id": _REQUIRED_KEY, "execution_id": _ID, "request_id": _ID},
    "ListResourceHandlesRequest": {"run_id": _KEY},
    "ReportMemoryRequest": {"run_id": _REQUIRED_KEY, "request_id": _ID},
    "GetRunRequest": {"run_id": _REQUIRED_KEY},
}
MESSAGE_BYTES = {"ResourceHandleProto": limits.HANDLE_BYTES, "SnapShot": limits.SAMPLE_BYTES}

# A name that the protos lack fails here, on import.
_BY_FIELD = {
    registry_pb2.DESCRIPTOR.pool.FindFieldByName(f"snapreg.v1.{message}.{name}"): constraint
    for message, fields in _FIELDS.items()
    for name, constraint in fields.items()
}


def constraint_of(field: Any) -> Constraint:
    return _BY_FIELD.get(field, Constraint())


def most_entries(field: Any) -> int:
    """0 unless the field is repeated."""
    return constraint_of(field).entries if field.is_repeated else 0
