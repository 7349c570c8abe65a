"""Snapshots and their file lists.

A row's `body` is its Snapshot framed as field 1, which is where lookups, lists and watches carry
snapshots. Joining bodies therefore makes a valid response, with no parsing. Likewise, a file list
is stored as a Snapshot that has only `files`, which merges into one that it is appended to.
"""

import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from sqlalchemy import bindparam, case, func, insert, select, update

from snapreg._common import limits
from snapreg._common.parts import is_part
from snapreg.v1.registry_pb2 import ListSnapshotsResponse
from snapreg.v1.resources_pb2 import File, Snapshot
from snapreg_server.store import search
from snapreg_server.store.dialects import Row, among
from snapreg_server.store.executions import Lease
from snapreg_server.store.session import Session
from snapreg_server.store.tables import (
    IS_CLAIMED,
    IS_FINALIZED,
    NOT_FINALIZED,
    Number,
    answers,
    events,
    executions,
    file_lists,
    snapshots,
)
from snapreg_server.store.transaction import Transaction

_c = snapshots.c
_OF_HASH = _c.graph_hash == bindparam("graph_hash")
_ON_VOLUME = _c.volume == bindparam("volume")

_ADD_EVENTS = insert(events).from_select(
    events.c.keys(),
    select(_c.revision, bindparam("at", type_=Number), _c.graph_hash, _c.body).where(
        _c.created_at.between(bindparam("first"), bindparam("last"))
    ),
)
_INSERT_FILES = insert(file_lists)
_SAVE = (
    update(snapshots).where(_c.created_at == bindparam("created_at")).values(body=bindparam("body"))
)
_CHANGE = _SAVE.values(state=bindparam("state"), revision=bindparam("revision"))
_DROP_FILES = file_lists.delete().where(file_lists.c.snapshot == bindparam("snapshot"))

_BY_ID = select(_c.body).where(_c.id == bindparam("id"))
_BY_IDS = select(_c.body).where(among(_c.id, "ids"))
_SIZES = select(_c.id, func.length(_c.body)).where(among(_c.id, "ids"))
_BY_PREFIX = select(_c.body).where(_c.id >= bindparam("low"), _c.id < bindparam("high")).limit(2)
_FILES = select(file_lists.c.body).where(file_lists.c.snapshot == bindparam("snapshot"))
_FILES_SIZE = func.length(file_lists.c.body)
_FEW_FILES = _FILES.with_only_columns(
    _FILES_SIZE, case((bindparam("most") >= _FILES_SIZE, file_lists.c.body))
)

_FINALIZED = select(_c.body).where(IS_FINALIZED, _OF_HASH, _ON_VOLUME)
_ANYWHERE = select(_c.body).where(IS_FINALIZED, _OF_HASH).limit(2)
_NEWEST = _ANYWHERE.order_by(_c.revision.desc()).limit(1)
_OF_HASHES = (IS_FINALIZED, among(_c.graph_hash, "graph_hashes"))
_MANY = select(_c.graph_hash, _c.body).where(*_OF_HASHES)
_MANY_ON_VOLUME = _MANY.where(_ON_VOLUME)
_IN_ORDER = {many: many.order_by(_c.graph_hash) for many in (_MANY, _MANY_ON_VOLUME)}
_KEYS = select(_c.graph_hash, _c.volume).where(*_OF_HASHES)

_UNFINALIZED = (
    select(_c.body)
    .where(NOT_FINALIZED, _OF_HASH, _ON_VOLUME, _c.created_at >= bindparam("since"))
    .order_by(_c.created_at.desc())
    .limit(100)
)

# These two ask several things at once, since on PostgreSQL each read is a round trip.
_STANDING = select(
    executions,
    _FINALIZED.scalar_subquery(),
    select(_c.created_at).where(NOT_FINALIZED, _OF_HASH).limit(1).scalar_subquery(),
    select(answers.c.at).where(answers.c.request_id == bindparam("mark")).scalar_subquery(),
).where(executions.c.id == bindparam("execution_id"))
_this = snapshots.alias("this").c
_WITH_WINNER = select(
    _this.body,
    select(_c.body)
    .where(IS_FINALIZED, _c.graph_hash == _this.graph_hash, _c.volume == _this.volume)
    .scalar_subquery(),
).where(_this.id == bindparam("id"))

_CLAIMS = select(_c.claim_id, _c.body).where(IS_CLAIMED)
_CLAIM_OF_KEY = _CLAIMS.where(_OF_HASH, _ON_VOLUME)
_CLAIMS_OF_EXECUTION = _CLAIMS.where(_c.execution_id == bindparam("execution_id"))


_ids = random.Random()  # seeded by the system; ids are no secret, and this makes no system call


def new_ids() -> Iterator[str]:
    """Random, but with one first byte, so that a batch lands on few pages of the index."""
    first = _ids.randbytes(1)
    while True:
        yield (first + _ids.randbytes(15)).hex()


class Claim(NamedTuple):
    id: str
    snapshot: Snapshot


class Standing(NamedTuple):
    """What a claim is first decided by."""

    claimant: Lease
    finalized: Snapshot | None
    has_unfinalized: bool  # on any volume, since the index has none
    is_marked: bool  # among the stored answers


class FileList(NamedTuple):
    """Ready to store."""

    entries: int
    total_bytes: int
    body: bytes


def pack_files(files: Sequence[File]) -> FileList:
    """In pieces, since protobuf keeps the interpreter's lock for the whole of each call."""
    pieces, total_bytes = [], 0
    for start in range(0, len(files), limits.BATCH):
        piece = files[start : start + limits.BATCH]
        pieces.append(Snapshot(files=piece).SerializeToString())
        total_bytes += sum(file.size for file in piece)
    return FileList(len(files), total_bytes, b"".join(pieces))


def pack(snapshot: Snapshot) -> bytes:
    data = snapshot.SerializeToString()
    return frame(1, len(data)) + data


@lru_cache(maxsize=4096)
def frame(field: int, size: int) -> bytes:
    """What comes before `size` bytes in a field numbered below 16: its tag, and a varint."""
    head = bytearray([field << 3 | 2])
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size])


def unpack(bodies: bytes) -> Sequence[Snapshot]:
    return ListSnapshotsResponse.FromString(bodies).snapshots


def add(tx: Transaction, new: Sequence[Snapshot], claim_id: str | None = None) -> list[bytes]:
    """Gives each its `created_at` and revision, and returns the bodies."""
    if not new:
        return []
    rows: list[Row] = []
    first, revision = tx.stamp(len(new)), tx.status.revision
    for created_at, snapshot in enumerate(new, first):
        snapshot.created_at = created_at
        snapshot.revision = revision = revision + 1
        rows.append(
            (
                created_at,
                snapshot.id,
                snapshot.record.graph_hash,
                snapshot.volume,
                snapshot.state,
                revision,
                claim_id and snapshot.writer.execution_id,
                claim_id,
                pack(snapshot),
                int(is_part(snapshot)),
            )
        )
    tx.status.revision = revision
    tx.append(snapshots, rows)
    tx.write(_ADD_EVENTS, at=tx.status.now, first=first, last=created_at)
    search.index(tx, new)
    return [row[-2] for row in rows]


def change(tx: Transaction, snapshot: Snapshot) -> None:
    """Stores a change of state under the next revision."""
    revision = snapshot.revision = tx.status.revision = tx.status.revision + 1
    key = snapshot.created_at
    tx.write(_CHANGE, created_at=key, state=snapshot.state, revision=revision, body=pack(snapshot))
    tx.write(_ADD_EVENTS, at=tx.status.now, first=key, last=key)


def save(tx: Transaction, snapshot: Snapshot) -> None:
    """Stores use or progress, which have no revision."""
    tx.write(_SAVE, created_at=snapshot.created_at, body=pack(snapshot))


def add_files(tx: Transaction, snapshot: Snapshot, listed: FileList) -> None:
    tx.write(_INSERT_FILES, snapshot=snapshot.created_at, body=listed.body)


def drop_files(tx: Transaction, snapshot: Snapshot) -> None:
    if snapshot.file_count:
        tx.write(_DROP_FILES, snapshot=snapshot.created_at)


def files(db: Session, snapshot: Snapshot) -> Snapshot:
    """A Snapshot that has only `files`."""
    return Snapshot.FromString(file_list(db, snapshot))


def file_list(db: Session, snapshot: Snapshot) -> bytes:
    row = db.one(_FILES, snapshot=snapshot.created_at) if snapshot.file_count else None
    return row[0] if row else b""


def short_file_list(db: Session, snapshot: Snapshot, most: int) -> tuple[int, bytes | None]:
    """The list's size, and the list itself unless that is over `most`."""
    return db.one(_FEW_FILES, snapshot=snapshot.created_at, most=most) or (0, b"")


def get(db: Session, snapshot_id: str) -> Snapshot | None:
    row = db.one(_BY_ID, id=snapshot_id)
    return unpack(row[0])[0] if row else None


def get_with_winner(db: Session, snapshot_id: str) -> tuple[Snapshot | None, Snapshot | None]:
    """A snapshot, and the finalized one of its key."""
    body, winner = db.one(_WITH_WINNER, id=snapshot_id) or (None, None)
    return body and unpack(body)[0], winner and unpack(winner)[0]


def get_many(db: Session, ids: Sequence[str]) -> Sequence[Snapshot]:
    return _unpack_rows(db.all(_BY_IDS, ids=db.dialect.values(ids))) if ids else []


def sizes(db: Session, ids: Sequence[str]) -> dict[str, int]:
    """The bytes in each stored body, which need not be read for that."""
    return dict(db.all(_SIZES, ids=db.dialect.values(ids))) if ids else {}


def starting_with(db: Session, prefix: str) -> Sequence[Snapshot]:
    """At most two, which is enough to tell whether the prefix is ambiguous."""
    return _unpack_rows(db.all(_BY_PREFIX, low=prefix, high=prefix + "g"))


def _unpack_rows(rows: Iterable[tuple[bytes, ...]]) -> Sequence[Snapshot]:
    return unpack(b"".join(row[0] for row in rows))


def finalized(db: Session, graph_hash: str, volume: str) -> Snapshot | None:
    row = db.one(_FINALIZED, graph_hash=graph_hash, volume=volume)
    return unpack(row[0])[0] if row else None


def newest_body(db: Session, graph_hash: str, volume: str) -> bytes:
    """Here an empty volume means any."""
    rows = db.all(_FINALIZED if volume else _ANYWHERE, graph_hash=graph_hash, volume=volume)
    if len(rows) > 1:  # setting up a sort takes longer than all the rest, so it waits for a need
        rows = db.all(_NEWEST, graph_hash=graph_hash)
    return rows[0][0] if rows else b""


def newest_bodies(
    db: Session, graph_hashes: Sequence[str], volume: str
) -> tuple[Collection[bytes], list[str]]:
    """`newest_body` of as many hashes as fit in a page, and the hashes that did not."""
    wanted = db.dialect.values(graph_hashes)
    many = _MANY_ON_VOLUME if volume else _MANY
    rows, cut = db.page(many, graph_hashes=wanted, volume=volume)
    if cut:  # only now is the order worth its cost
        rows, cut = db.page(_IN_ORDER[many], graph_hashes=wanted, volume=volume)
    bodies: dict[str, bytes] = dict(rows)
    if len(bodies) < len(rows):  # some are on several volumes
        bodies = dict(sorted(rows, key=lambda row: unpack(row[1])[0].revision))
    if not cut:
        return bodies.values(), []
    last = rows[-1][0]  # the cut may have fallen among its volumes
    bodies[last] = newest_body(db, last, volume)
    return bodies.values(), [graph_hash for graph_hash in graph_hashes if graph_hash > last]


def finalized_keys(db: Session, graph_hashes: Sequence[str]) -> set[tuple[str, str]]:
    """The (graph hash, volume) pairs that are taken."""
    return set(db.all(_KEYS, graph_hashes=db.dialect.values(graph_hashes)) if graph_hashes else ())


def attempts_since(db: Session, graph_hash: str, volume: str, since: int) -> Sequence[Snapshot]:
    """The latest snapshots of a key, newest first, less the one that is finalized."""
    return _unpack_rows(db.page(_UNFINALIZED, graph_hash=graph_hash, volume=volume, since=since)[0])


def standing(
    db: Session, execution_id: str, graph_hash: str, volume: str, mark: str
) -> Standing | None:
    """None if the execution is unknown."""
    key = {"graph_hash": graph_hash, "volume": volume}
    if not (row := db.one(_STANDING, execution_id=execution_id, mark=mark, **key)):
        return None
    *lease, body, unfinalized, marked = row
    return Standing(Lease(*lease), body and unpack(body)[0], bool(unfinalized), bool(marked))


def claim_of_key(db: Session, graph_hash: str, volume: str) -> Claim | None:
    row = db.one(_CLAIM_OF_KEY, graph_hash=graph_hash, volume=volume)
    return Claim(row[0], unpack(row[1])[0]) if row else None


def claims_of_execution(db: Session, execution_id: str) -> list[Claim]:
    """Oldest first. A client may have used one claim id for several keys."""
    rows = db.all(_CLAIMS_OF_EXECUTION, execution_id=execution_id)
    found = [Claim(claim_id, unpack(body)[0]) for claim_id, body in rows]
    return sorted(found, key=lambda claim: claim.snapshot.created_at)
