"""A registry for training jobs: one job makes a dataset, and the rest reuse it."""

import importlib
from typing import TYPE_CHECKING

from snapreg._client import Client
from snapreg._common.version import VERSION as __version__
from snapreg._datasets.directory import Directory
from snapreg._datasets.progress import report_progress
from snapreg._keys import at_import as _at_import  # noqa: F401
from snapreg._rpc.client import Claim, Watch
from snapreg.errors import (
    AlreadyExists,
    BuildFailed,
    Busy,
    Damaged,
    DataError,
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
    RegistryError,
    TransientError,
    Unauthenticated,
    Unavailable,
    Unhashable,
    Unstorable,
    UsageError,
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

if TYPE_CHECKING:
    from snapreg._cached import cached
    from snapreg._keys.making import make_key
    from snapreg._keys.sources import content
    from snapreg._rows.making import rows
    from snapreg._rows.reading import Rows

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
    "BuildFailed",
    "Busy",
    "Claim",
    "Client",
    "Cursor",
    "Damaged",
    "DataError",
    "DataServiceMetadata",
    "DataType",
    "Directory",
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
    "RegistryError",
    "ResourceHandle",
    "ResourceHandleProto",
    "Rows",
    "Run",
    "SnapShot",
    "Snapshot",
    "SnapshotMetadataRecord",
    "SnapshotState",
    "TransientError",
    "Unauthenticated",
    "Unavailable",
    "Unhashable",
    "Unstorable",
    "UsageError",
    "VarLenFeatureProto",
    "Watch",
    "WrongState",
    "__version__",
    "cached",
    "content",
    "make_key",
    "report_progress",
    "rows",
]

# Loaded at first use, so that a job or a command that only asks the registry starts quickly.
_LAZY = {
    "cached": "snapreg._cached",
    "make_key": "snapreg._keys.making",
    "content": "snapreg._keys.sources",
    "rows": "snapreg._rows.making",
    "Rows": "snapreg._rows.reading",
}

if not TYPE_CHECKING:  # or a misspelt name would pass for a lazy one

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'snapreg' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(_LAZY[name]), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
