"""Finding snapshots from what a person typed. No answer's work grows with the registry."""

from collections.abc import Sequence
from string import hexdigits
from typing import NamedTuple

from snapreg._common import limits, misses
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import Snapshot, SnapshotState
from snapreg_server.registry import pages, queries
from snapreg_server.store import browse, snapshots
from snapreg_server.store.dialects import Row
from snapreg_server.store.session import Session

_SHORTEST_PREFIX = 4
_REACH = 5 * limits.BATCH  # how far back within a name to look for the same part


class Found(NamedTuple):
    snapshots: Sequence[Snapshot]
    next_page_token: str
    too_short: bool = False  # as a prefix, the text fits more snapshots than were considered


def listed(db: Session, request: rpc.ListSnapshotsRequest) -> Found:
    response = rpc.ListSnapshotsResponse.FromString(queries.list_snapshots(db, request))
    return Found(response.snapshots, response.next_page_token)


def search(
    db: Session, text: str, state: SnapshotState.ValueType, page_size: int, page_token: str
) -> Found:
    """By hash, name, run, label, feature or volume, or by the start of an id or a hash.

    With a `state`, a page looks through 1,000 matches, so it may be empty and yet not the last.
    """
    request = rpc.ListSnapshotsRequest(state=state, page_size=page_size, page_token=page_token)
    if not text.strip():
        request.without_parts = True
        return listed(db, request)
    request.name = text  # only to tie page tokens to it
    prefixed = _by_prefix(db, text.strip())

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


def _by_prefix(db: Session, text: str) -> list[list[browse.Match]]:
    """Text other than hex digits counts as a prefix only if nothing has it in full."""
    start = text.partition("…")[0]  # as lists shorten a hash
    if len(start) < _SHORTEST_PREFIX:
        return []
    if start.strip(hexdigits) and any(browse.matching(db, text, pages.END_OF_TIME, 1)):
        return []
    return [
        matches
        for spelling in {start, start.lower(), start.upper()}
        for matches in browse.starting_with(db, spelling, limits.BATCH)
    ]


def previous(db: Session, snapshot: Snapshot) -> Snapshot | None:
    """The snapshot to compare with, to say why this one was built."""
    if not snapshot.name:
        return None
    request = rpc.ListSnapshotsRequest(
        name=snapshot.name,
        labels=misses.part_labels(snapshot),
        created_before=snapshot.created_at,
        page_size=misses.LOOK_BACK,
    )
    if request.labels:  # without that filter, the first rows of the name are the page
        request.created_since = browse.reach_of_name(db, snapshot, _REACH)
    return misses.previous(snapshot, listed(db, request).snapshots)
