"""Turns a request's bytes into a checked message, in bounded memory.

Two bytes on the wire can become hundreds in memory, and protobuf builds all of a message before
anything can be counted. So the values in a large request are counted first, on the wire.
"""

from functools import cache
from typing import Any, NamedTuple

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from snapreg._common import limits
from snapreg.errors import InvalidArgument
from snapreg.v1.registry_pb2 import ExchangeRequest
from snapreg.v1.resources_pb2 import File
from snapreg_server.registry.records import oversized
from snapreg_server.rpc.constraints import most_entries
from snapreg_server.rpc.validation import validate

_HARMLESS_BYTES = 2**19  # too few to hold `limits.REQUEST_VALUES`
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type; the other types are groups, which proto3 lacks


def parse(request_type: type[Message], data: bytes) -> Any:
    try:
        if len(data) > _HARMLESS_BYTES:
            _count(data, 0, len(data), request_type.DESCRIPTOR, limits.REQUEST_VALUES, "")
        request = request_type.FromString(data)
    except DecodeError, IndexError, KeyError:
        raise InvalidArgument(f"the request is not a {request_type.__name__}") from None
    validate(request)
    return request


def unwrap(data: bytes) -> tuple[str, bytes]:
    """An ExchangeRequest's method and request. Neither can swell."""
    try:
        wrapper = ExchangeRequest.FromString(data)
    except DecodeError:
        raise InvalidArgument("the request is not an ExchangeRequest") from None
    return wrapper.method, wrapper.request


def _count(data: bytes, at: int, end: int, message: Any, room: int, path: str) -> int:
    """Walks the message in `data[at:end]`, and returns how much of `room` is left."""
    fields = _fields(message)
    seen: dict[int, int] = {}
    without_files = end - at
    while at < end and room >= 0:
        room -= 1
        began = at
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            at = _varint(data, at)[1]
        elif tag & 7 != _DELIMITED:
            at += _FIXED_BYTES[tag & 7]
        else:
            size, start = _varint(data, at)
            if (at := start + size) > end:
                raise DecodeError
            if tag >> 3 not in fields:
                continue
            name, most, inner, packed, is_file = fields[tag >> 3]
            count = seen[tag] = seen.get(tag, 0) + 1
            if most and count > most:
                raise InvalidArgument(f"{path}{name}: has too many entries; the limit is {most:,}")
            if inner:
                place = f"{path}{name}[{count - 1}]." if most else f"{path}{name}."
                room = _count(data, start, at, inner, room, place)
            elif packed:
                room -= size  # each byte may be a number
            elif is_file:
                without_files -= at - began
    if room < 0:
        raise InvalidArgument(
            f"the request holds too many values; the limit is {limits.REQUEST_VALUES:,}, "
            "with each file as one. Send fewer at a time."
        )
    # The rules apply the exact limit, but only after copying the snapshot several times.
    if without_files > 2 * limits.SNAPSHOT_BYTES and any(f.is_file for f in fields.values()):
        raise oversized(path.rstrip(".") or "the snapshot", without_files)
    return room


class _Field(NamedTuple):
    name: str
    most: int  # entries, if it is repeated
    inner: Descriptor | None  # the message to walk into
    packed: bool
    is_file: bool  # a File cannot swell, so it is not walked into


@cache
def _fields(message: Descriptor) -> dict[int, _Field]:
    return {
        field.number: _Field(
            field.name,
            most_entries(field),
            None if field.message_type is File.DESCRIPTOR else field.message_type,
            bool(most_entries(field)) and field.type == field.TYPE_ENUM,
            field.message_type is File.DESCRIPTOR,
        )
        for field in message.fields
    }


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if (number := data[at]) < 0x80:
        return number, at + 1
    number = 0
    for index in range(10):
        number |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return number, at + index + 1
    raise DecodeError
