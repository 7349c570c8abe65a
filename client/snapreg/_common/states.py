"""A snapshot's states, by number and by name."""

from snapreg.errors import InvalidArgument
from snapreg.v1.resources_pb2 import SnapshotState

State = int | str  # such as snapreg.FINALIZED, or "finalized"


def state_number(state: State | None) -> SnapshotState.ValueType:
    if not isinstance(state, str):
        return SnapshotState.ValueType(state or 0)
    try:
        return SnapshotState.Value("SNAPSHOT_STATE_" + state.strip().upper())
    except ValueError:
        names = ", ".join(state_name(number) for number in SnapshotState.values() if number)
        raise InvalidArgument(f"state: {state!r} is not one of {names}") from None


def state_name(state: SnapshotState.ValueType) -> str:
    return SnapshotState.Name(state).removeprefix("SNAPSHOT_STATE_").lower()
