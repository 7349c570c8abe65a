"""Finding snapshots from what a person typed. No answer's work grows with the registry."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from snapreg._common import limits, misses, parts
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import Snapshot, SnapshotState
from snapreg_server.registry import pages, queries
from snapreg_server.store import browse, snapshots
from snapreg_server.store.dialects import Row
from snapreg_server.store.search import page as matching_page
from snapreg_server.store.session import Session

_PREFIX = re.compile("[0-9a-f]{4,}")
_REACH = 5 * limits.BATCH  # how far back within a name to look for the same part


class Found(NamedTuple):
    snapshots: Sequence[Snapshot]
    next_page_token: str
    too_short: bool = False  # as a prefix, the text fits more snapshots than were considered


def listed(db: Session, request: rpc.ListSnapshotsRequest) -> Found:
    response = rpc.ListSnapshotsResponse.FromString(queries.list_snapshots(db, request))
    return Found(response.snapshots, response.next_page_token)


def without_parts(db: Session, request: rpc.ListSnapshotsRequest) -> Found:
    """A page looks through about as many as one dataset has parts, so it may be short."""

    def fetch(before: int, limit: int) -> tuple[list[Row], bool]:
        shown: list[Row] = []
        window, seen = limit, 0
        while True:
            rows, cut = matching_page(db, request, before, window)
            for position, body in rows:
                (snapshot,) = rpc.ListSnapshotsResponse.FromString(body).snapshots
                if not parts.is_finished_part(snapshot):
                    shown.append((position, snapshot))
            if len(shown) >= limit or not (cut or len(rows) == window):
                return shown, False
            before, window, seen = rows[-1][0], limits.BATCH, seen + len(rows)
            if seen > limits.INPUTS:  # the extra row only says where the next page starts
                return [*shown, (before, None)], True

    rows, token = pages.read(request, pages.END_OF_TIME, fetch)
    return Found([row[1] for row in rows if row[1]], token)


def search(
    db: Session, text: str, state: SnapshotState.ValueType, page_size: int, page_token: str
) -> Found:
    """By hash, name, run, label, feature or volume, or by the start of an id or a hash.

    With a `state`, a page looks through 1,000 matches, so it may be empty and yet not the last.
    """
    request = rpc.ListSnapshotsRequest(state=state, page_size=page_size, page_token=page_token)
    if not text.strip():
        return without_parts(db, request)
    request.name = text  # only to tie page tokens to it
    digits = text.strip().lower()
    prefixed = browse.starting_with(db, digits, limits.BATCH) if _PREFIX.fullmatch(digits) else []

    def fetch(before: int, limit: int) -> tuple[list[Row], bool]:
        window = limits.BATCH if state else limit
        exact = [
            matches
            for spelling in {text, text.strip()}
            for matches in browse.matching(db, spelling, before, window)
        ]
        # Before this, a source that filled its window may have more.
        horizon = max((m[-1].created_at for m in exact if len(m) == window), default=0)
        wanted = {
            match
            for matches in (*exact, *prefixed)
            for match in matches
            if horizon <= match.created_at < before and state in (0, match.state)
        }
        rows: list[Row] = [*sorted(wanted, reverse=True)]
        # The extra row has no id. It only says where the next page starts.
        return ([*rows, (horizon, "")], True) if horizon else (rows, False)

    rows, token = pages.read(request, pages.END_OF_TIME, fetch)
    found = snapshots.get_many(db, [row[1] for row in rows if row[1]])
    return Found(
        sorted(found, key=lambda snapshot: -snapshot.created_at),
        token,
        too_short=any(len(matches) >= limits.BATCH for matches in prefixed),
    )


def previous(db: Session, snapshot: Snapshot) -> Snapshot | None:
    """The snapshot to compare with, to say why this one was built."""
    if not snapshot.name:
        return None
    request = rpc.ListSnapshotsRequest(
        name=snapshot.name,
        labels=misses.part_labels(snapshot),
        created_before=snapshot.created_at,
        page_size=misses.LOOK_BACK,
        created_since=browse.reach_of_name(db, snapshot.name, snapshot.created_at, _REACH),
    )
    return misses.previous(snapshot, listed(db, request).snapshots)
