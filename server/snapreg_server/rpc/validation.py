"""Checks each request against its constraints before any rule sees it."""

import re
from collections.abc import Callable
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from snapreg.errors import InvalidArgument
from snapreg.v1 import registry_pb2, resources_pb2, tensorflow_pb2
from snapreg_server.rpc.constraints import MESSAGE_BYTES, Constraint, constraint_of, most_entries

Check = Callable[[Any], None]

_FIRST_OUTPUT_FIELD = resources_pb2.Snapshot.STATE_FIELD_NUMBER
_GROUP = 3  # a wire type
_ID = re.compile("[0-9a-f]{32}")


class _Bad(Exception):
    """Gathers the field's path on its way out."""

    def __init__(self, problem: str, path: str = "") -> None:
        self.problem = problem
        self.path = path

    def within(self, step: str) -> _Bad:
        self.path = step + self.path
        return self


def validate(request: Message) -> None:
    """Also clears what is not the caller's to store, such as a Snapshot's state."""
    try:
        _CHECKS[request.DESCRIPTOR.name](request)
    except _Bad as bad:
        raise InvalidArgument(f"{bad.path.lstrip('.')}: {bad.problem}") from None


def _message(descriptor: Descriptor) -> Check:
    required = [field.name for field in descriptor.fields if constraint_of(field).required]
    most_bytes = MESSAGE_BYTES.get(descriptor.name)
    checks = {field: _field(field) for field in descriptor.fields}
    is_snapshot = descriptor.name == "Snapshot"
    is_kept_whole = is_snapshot or descriptor.file.name == tensorflow_pb2.DESCRIPTOR.name
    is_progress = descriptor.name == "Progress"

    def check(message: Any) -> None:
        if is_snapshot:
            _snapshot(message)
        if is_progress:
            message.DiscardUnknownFields()  # they would escape its snapshot's size limit
        elif is_kept_whole and (unknown := UnknownFieldSet(message)):
            _unknown_fields(unknown, descriptor)
        if most_bytes and message.ByteSize() > most_bytes:
            raise _Bad(f"is over the limit of {most_bytes:,} bytes")
        for name in required:
            if not getattr(message, name):
                raise _Bad("must not be empty", f".{name}")
        for field, value in message.ListFields():
            if is_snapshot and field.number >= _FIRST_OUTPUT_FIELD:
                message.ClearField(field.name)
            elif check_field := checks[field]:
                try:
                    check_field(value)
                except _Bad as bad:
                    raise bad.within(f".{field.name}") from None

    return check


def _snapshot(snapshot: resources_pb2.Snapshot) -> None:
    if not snapshot.record.graph_hash:
        raise _Bad("must not be empty", ".record.graph_hash")
    if snapshot.id and not _ID.fullmatch(snapshot.id):
        raise _Bad("must be empty, or 32 lower-case hex digits", ".id")


def _unknown_fields(unknown: Any, descriptor: Descriptor) -> None:
    """They are stored as they come, so they must not trouble whoever reads them back."""
    for field in unknown:
        # Groups nest without bound, and one answer too deep to parse would spoil every list.
        if field.wire_type == _GROUP:
            raise _Bad(f"its unknown field {field.field_number} is a group, which proto3 lacks")
        # Another protobuf library might read a value here that was never checked.
        if known := descriptor.fields_by_number.get(field.field_number):
            raise _Bad("is not encoded as its type requires", f".{known.name}")


def _field(field: Any) -> Check | None:
    most, constraint = most_entries(field), constraint_of(field)
    if field.message_type and field.message_type.GetOptions().map_entry:
        key = _text(constraint.key_bytes)
        value = _value(field.message_type.fields_by_name["value"], constraint)
        return _map(_label_name(key) if constraint.label_names else key, value, most)
    if not most:
        return _value(field, constraint)
    if field.message_type is resources_pb2.File.DESCRIPTOR:
        return _files(field.message_type, most)
    return _each(_value(field, constraint), most)


def _value(field: Any, constraint: Constraint) -> Check | None:
    if field.message_type:
        return _message(field.message_type)
    if field.type == FieldDescriptor.TYPE_STRING:
        text = _text(constraint.text_bytes)
        return _relative_path(text) if constraint.relative_path else text
    if field.file.name == tensorflow_pb2.DESCRIPTOR.name or field.type == FieldDescriptor.TYPE_BOOL:
        return None  # TensorFlow's values are stored as they come
    return _number(*constraint.between)


def _text(most: int) -> Check:
    def check(text: str) -> None:
        if len(text) * 4 > most and len(text[: most + 1].encode()) > most:
            raise _Bad(f"is over the limit of {most:,} bytes")
        if "\0" in text:
            raise _Bad("must not contain NUL")

    return check


def _relative_path(text: Check) -> Check:
    def check(path: str) -> None:
        text(path)
        bounded = f"/{path}/"
        if "//" in bounded or "/../" in bounded:
            raise _Bad("must be a relative path with no '..' and no empty part")

    return check


def _label_name(text: Any) -> Check:
    def check(name: str) -> None:
        text(name)
        if "=" in name:
            raise _Bad("a label's name must not contain '='")

    return check


def _number(least: float, most: float) -> Check:
    def check(number: float) -> None:
        if not least <= number <= most:
            upper = f" and at most {most:,}" if most < 2**63 else ""
            raise _Bad(f"must be at least {least}{upper}, not {number}")

    return check


def _count(items: Any, most: int) -> None:
    if len(items) > most:
        raise _Bad(f"has {len(items):,} entries; the limit is {most:,}")


def _each(check_item: Check | None, most: int) -> Check:
    def check(items: Any) -> None:
        _count(items, most)
        if check_item is None:
            return
        for index, item in enumerate(items):
            try:
                if isinstance(item, str) and not item:
                    raise _Bad("must not be empty")
                check_item(item)
            except _Bad as bad:
                raise bad.within(f"[{index}]") from None

    return check


def _files(descriptor: Descriptor, most: int) -> Check:
    """Goes straight to each field, since `_message` is slow for a long list."""
    checks = [(field.name, _field(field)) for field in descriptor.fields]

    def check(files: Any) -> None:
        _count(files, most)
        paths = set()
        for index, file in enumerate(files):
            file.DiscardUnknownFields()  # they would escape the size limits
            paths.add(file.path)
            for name, check_value in checks:
                try:
                    if (value := getattr(file, name)) and check_value:
                        check_value(value)
                except _Bad as bad:
                    raise bad.within(f"[{index}].{name}") from None
        if "" in paths or len(paths) < len(files):
            raise _Bad("each file needs a path of its own")

    return check


def _map(check_key: Any, check_value: Any, most: int) -> Check:
    def check(entries: Any) -> None:
        _count(entries, most)
        for key in entries:
            try:
                if not key:
                    raise _Bad("a name must not be empty")
                check_key(key)
                check_value(entries[key])
            except _Bad as bad:
                raise bad.within(f"[{key[:40]!r}]") from None

    return check


_CHECKS = {
    method.input_type.name: _message(method.input_type)
    for method in registry_pb2.DESCRIPTOR.services_by_name["RegistryService"].methods
    if not method.client_streaming
}
