"""How the registry's entries show that a dataset is in parts."""

from snapreg.v1.resources_pb2 import Snapshot

WHOLE_FORMAT = "snapreg-parts/1"  # its `inputs` are its parts
PART_OF_LABEL = "part_of"  # on each part of a whole: the whole's name
PARTS_BYTES_LABEL = "parts_bytes"  # on a whole, whose own files only list its parts


def is_finished_part(snapshot: Snapshot) -> bool:
    """Lists for people leave these out. A part that is being built, or that failed, is news."""
    return bool(snapshot.finalized_at) and PART_OF_LABEL in snapshot.labels


def size_with_parts(snapshot: Snapshot) -> int:
    """For people. Sums use `total_bytes`, since wholes may share parts."""
    text = snapshot.labels.get(PARTS_BYTES_LABEL, "") if snapshot.format == WHOLE_FORMAT else ""
    return snapshot.total_bytes + (int(text) if text.isdecimal() and len(text) < 19 else 0)
