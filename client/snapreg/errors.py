"""What snapreg raises. The server raises the same classes, and `reason` carries them over gRPC."""

from snapreg.v1.resources_pb2 import Snapshot

REASON_TRAILER = "snapreg-reason"


class Error(Exception):
    """The base of every snapreg error. `reason` is a stable word for programs to test."""

    reason = "ERROR"
    code = "INTERNAL"  # the name of its gRPC status code


class UsageError(Error):
    """The call itself is wrong. Change the program."""


class RegistryError(Error):
    """The registry answered, and refused. The same call would be refused again."""


class TransientError(Error):
    """Time ran out. The same call may work later."""


class DataError(Error):
    """A dataset cannot be keyed, stored or trusted."""


class InvalidArgument(UsageError, ValueError):
    """A value is missing, malformed or past a limit. Nothing was changed."""

    reason = code = "INVALID_ARGUMENT"


class NotFound(RegistryError, LookupError):
    """The registry has no such snapshot or run."""

    reason = code = "NOT_FOUND"


class AlreadyExists(RegistryError):
    """A chosen id belongs to something else."""

    reason = code = "ALREADY_EXISTS"


class WrongState(RegistryError):
    """The snapshot's state does not allow this."""

    reason = "WRONG_STATE"
    code = "FAILED_PRECONDITION"


class LeaseLost(RegistryError):
    """The claim was taken over or aborted, so its work cannot be finalized."""

    reason = "LEASE_LOST"
    code = "FAILED_PRECONDITION"


class BuildFailed(RegistryError):
    """Three builds in a row raised while this job waited for them. Calling again tries afresh."""

    reason = "BUILD_FAILED"
    code = "FAILED_PRECONDITION"


class InUse(RegistryError):
    """A snapshot cannot be deleted while it is being written or read."""

    reason = "IN_USE"
    code = "FAILED_PRECONDITION"


class ExecutionEnded(RegistryError):
    """The execution has ended or is unknown. The clients start another by themselves."""

    reason = "EXECUTION_ENDED"
    code = "FAILED_PRECONDITION"


class HistoryGone(RegistryError):
    """A watch cannot resume from its cursor. Start a new one, then list."""

    reason = "HISTORY_GONE"
    code = "OUT_OF_RANGE"


class Unauthenticated(RegistryError):
    """The token is missing or wrong."""

    reason = code = "UNAUTHENTICATED"


class PermissionDenied(RegistryError):
    """The token may only read."""

    reason = code = "PERMISSION_DENIED"


class Unavailable(TransientError):
    """The registry or its database did not answer in time. Trying later may work."""

    reason = code = "UNAVAILABLE"


class Overloaded(Unavailable):
    """The registry has too much work in hand."""

    reason = "OVERLOADED"
    code = "RESOURCE_EXHAUSTED"


class Busy(TransientError):
    """A wait ran out while another job was still writing. `holder` is that job's snapshot."""

    reason = "BUSY"

    def __init__(self, message: str, holder: Snapshot | None = None) -> None:
        super().__init__(message)
        self.holder = holder


class Misuse(UsageError, RuntimeError):
    """A call that could only hang or fail, such as a claim nested in its own holder."""

    reason = "MISUSE"


class Unhashable(DataError):
    """Something that decides a pipeline's data cannot be seen, so no safe key can be made."""

    reason = "UNHASHABLE"


class InputsChanged(DataError):
    """Input files changed between hashing and finalizing, so the data may not match its key."""

    reason = "INPUTS_CHANGED"


class Unstorable(DataError):
    """A dataset is infinite, or its elements cannot be written to files."""

    reason = "UNSTORABLE"


class Damaged(DataError):
    """A snapshot's files are missing or are not what was written."""

    reason = "DAMAGED"


class Diverged(DataError):
    """Workers of one run hold different data for one graph hash."""

    reason = "DIVERGED"


def for_reason(reason: str) -> type[Error]:
    """The class whose `reason` this is."""
    kinds = (kind for kind in globals().values() if isinstance(kind, type))
    return next((k for k in kinds if issubclass(k, Error) and k.reason == reason), Error)
