"""A registry for training jobs: one job makes a dataset, and the rest reuse it."""

from snapreg._client import Claim, Client, Watch
from snapreg._datasets.progress import report_progress
from snapreg._keys.keys import make_key
from snapreg.errors import (
    AlreadyExists,
    Busy,
    Damaged,
    Diverged,
    Error,
    HistoryGone,
    InputsChanged,
    InUse,
    InvalidArgument,
    LeaseLost,
    Misuse,
    NotFound,
    Overloaded,
    PermissionDenied,
    Unauthenticated,
    Unavailable,
    Unhashable,
    Unstorable,
    WrongState,
)
from snapreg.v1.resources_pb2 import (
    Cursor,
    Execution,
    ExecutionState,
    File,
    ResourceHandle,
    Run,
    Snapshot,
    SnapshotState,
)
from snapreg.v1.tensorflow_pb2 import (
    DataServiceMetadata,
    DataType,
    MemoryDump,
    ResourceHandleProto,
    SnapShot,
    SnapshotMetadataRecord,
    VarLenFeatureProto,
)

WRITING = SnapshotState.SNAPSHOT_STATE_WRITING
FINALIZED = SnapshotState.SNAPSHOT_STATE_FINALIZED
DUPLICATE = SnapshotState.SNAPSHOT_STATE_DUPLICATE
ABANDONED = SnapshotState.SNAPSHOT_STATE_ABANDONED
INVALID = SnapshotState.SNAPSHOT_STATE_INVALID
DELETED = SnapshotState.SNAPSHOT_STATE_DELETED

__all__ = [
    "ABANDONED",
    "DELETED",
    "DUPLICATE",
    "FINALIZED",
    "INVALID",
    "WRITING",
    "AlreadyExists",
    "Busy",
    "Claim",
    "Client",
    "Cursor",
    "Damaged",
    "DataServiceMetadata",
    "DataType",
    "Diverged",
    "Error",
    "Execution",
    "ExecutionState",
    "File",
    "HistoryGone",
    "InUse",
    "InputsChanged",
    "InvalidArgument",
    "LeaseLost",
    "MemoryDump",
    "Misuse",
    "NotFound",
    "Overloaded",
    "PermissionDenied",
    "ResourceHandle",
    "ResourceHandleProto",
    "Run",
    "SnapShot",
    "Snapshot",
    "SnapshotMetadataRecord",
    "SnapshotState",
    "Unauthenticated",
    "Unavailable",
    "Unhashable",
    "Unstorable",
    "VarLenFeatureProto",
    "Watch",
    "WrongState",
    "make_key",
    "report_progress",
]
