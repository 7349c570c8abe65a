"""Keyset pages. A token holds a position, and a checksum that ties it to its filters."""

import base64
import struct
import zlib
from collections.abc import Callable

from snapreg._common import limits
from snapreg.errors import InvalidArgument
from snapreg.v1 import registry_pb2 as rpc
from snapreg_server.store.dialects import Row

Request = rpc.ListSnapshotsRequest | rpc.ListRunsRequest | rpc.ListResourceHandlesRequest

END_OF_TIME = 2**63 - 1

_TOKEN = struct.Struct(">qI")


def read(
    request: Request, start: int, fetch: Callable[[int, int], tuple[list[Row], bool]]
) -> tuple[list[Row], str]:
    """Calls `fetch(position, limit)` for rows that begin with their position."""
    size = min(request.page_size or limits.BATCH, limits.BATCH)
    rows, cut = fetch(_position(request) if request.page_token else start, size + 1)
    if not cut and len(rows) <= size:
        return rows, ""
    del rows[size:]
    return rows, _token(request, rows[-1][0])


def _token(request: Request, position: int) -> str:
    filters = type(request).FromString(request.SerializeToString())
    filters.page_size, filters.page_token = 0, ""
    meaning = f"{request.DESCRIPTOR.name} {position}".encode()
    checksum = zlib.crc32(meaning + filters.SerializeToString(deterministic=True))
    return base64.urlsafe_b64encode(_TOKEN.pack(position, checksum)).decode()


def _position(request: Request) -> int:
    try:
        position: int = _TOKEN.unpack(base64.urlsafe_b64decode(request.page_token))[0]
        if _token(request, position) == request.page_token:
            return position
    except ValueError, struct.error:
        pass
    raise InvalidArgument("page_token: it is not from an earlier page with the same filters")
