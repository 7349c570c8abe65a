"""How a column's type is written down, and when two types agree.

A column is an Arrow field. Where its Arrow type does not say what the values were, a tag in its
metadata does: "list", "tuple", "scalar" for NumPy's numbers, or "array" and a dtype.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

TAG = b"snapreg"
SHAPE = pa.large_list(pa.int64())


class Mismatch(Exception):
    """A value that does not fit. Each level adds its name to `path` on the way up."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path: list[str] = []

    def __str__(self) -> str:
        where = f"the column {'.'.join(reversed(self.path))!r}" if self.path else "a row"
        return f"{where} {self.problem}"


def field(name: str, kind: pa.DataType, tag: str = "") -> pa.Field:
    return pa.field(name, kind, metadata={TAG: tag} if tag else None)


def tag_of(column: pa.Field) -> str:
    return str((column.metadata or {}).get(TAG, b"").decode())


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_large_list(kind) or pa.types.is_list(kind))


def dtype_of(kind: pa.DataType) -> np.dtype:
    """Of a number."""
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    return np.dtype(f"{letter}{kind.byte_width}")


def describe(column: pa.Field) -> str:
    tag, kind = tag_of(column), column.type
    if tag.startswith("array"):
        return f"an array of {np.dtype(tag.split()[1])}"
    if tag:
        return f"a NumPy {kind}" if tag == "scalar" else f"a {tag}"
    names = {pa.int64(): "an int", pa.float64(): "a float", pa.bool_(): "a bool"}
    names |= {pa.large_string(): "text", pa.large_binary(): "bytes"}
    return names.get(kind) or ("a dict" if pa.types.is_struct(kind) else f"Arrow's {kind}")


def differing_keys(now: list[object], before: list[str]) -> Mismatch:
    new, gone = [k for k in now if k not in before], [k for k in before if k not in now]
    if new:
        return Mismatch(f"has {new[0]!r}, which other rows lack")
    return Mismatch(f"lacks {gone[0]!r}, which other rows have. Use None for a missing value")


def unify(before: pa.Field, now: pa.Field) -> pa.Field:
    """The field that holds both. One that has only seen None or empty lists fits any other."""
    if pa.types.is_null(now.type) or before.equals(now, check_metadata=True):
        return before
    if pa.types.is_null(before.type):
        return now
    tag, old, new = tag_of(before), before.type, now.type
    if tag == tag_of(now):
        if tag.startswith("array"):  # one has only arrays of one dimension
            return before if pa.types.is_struct(old) else now
        if pa.types.is_struct(old) and pa.types.is_struct(new):
            return before.with_type(pa.struct(_unify_members(old, new)))
        if is_list(old) and old.id == new.id:
            make = pa.large_list if pa.types.is_large_list(old) else pa.list_
            return before.with_type(make(unify(old.value_field, new.value_field)))
        if old == new:
            return before
    raise Mismatch(f"holds {describe(now)}, where other rows hold {describe(before)}")


def unify_schemas(before: pa.Schema | None, now: pa.Schema) -> pa.Schema:
    if before is None or before.equals(now, check_metadata=True):
        return now
    return pa.schema(_unify_members(before, now))


def _unify_members(before: pa.Schema, now: pa.Schema) -> list[pa.Field]:
    old, new = ({member.name: member for member in each} for each in (before, now))
    if old.keys() != new.keys():
        raise differing_keys([*new], [*old])
    members = []
    for name, member in old.items():
        try:
            members.append(unify(member, new[name]))
        except Mismatch as mismatch:
            mismatch.path.append(name)
            raise
    return members


def conform(array: pa.Array, column: pa.Field) -> pa.Array:
    """The same values in a field from `unify`. It copies none of them."""
    kind = column.type
    if array.type == kind:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if array.offset:  # a slice that a function yielded
        array = pa.concat_arrays([array])
    if is_list(kind):
        values = conform(array.values, kind.value_field)
        return pa.Array.from_buffers(kind, len(array), array.buffers()[:2], children=[values])
    if is_list(array.type):  # arrays of one dimension, which now need their shapes
        item_bytes = np.dtype(tag_of(column).split()[1]).itemsize
        lengths = np.diff(array.offsets) * array.type.value_type.byte_width // item_bytes
        members = [array, pa.LargeListArray.from_arrays(np.arange(len(array) + 1), lengths)]
    else:
        members = [conform(array.field(member.name), member) for member in kind]
    return pa.Array.from_buffers(kind, len(array), array.buffers()[:1], children=members)


def without_dictionaries(array: pa.Array) -> pa.Array:
    """Decodes them at any depth."""
    kind = _decoded(array.type)
    return array if kind == array.type else array.cast(kind)


def _decoded(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _decoded(kind.value_type)
    members = [m.with_type(_decoded(m.type)) for m in map(kind.field, range(kind.num_fields))]
    if pa.types.is_struct(kind):
        return pa.struct(members)
    if pa.types.is_map(kind):
        return pa.map_(*members[0].type, keys_sorted=kind.keys_sorted)
    if pa.types.is_large_list(kind):
        return pa.large_list(*members)
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(*members, getattr(kind, "list_size", -1))
    return kind


def has_empty_lists(members: Iterable[pa.Field]) -> bool:
    """Whether some column of lists has seen no item, and so may yet turn out to hold numbers."""
    return any(
        pa.types.is_null(member.type.value_type)
        if is_list(member.type)
        else pa.types.is_struct(member.type) and has_empty_lists(member.type)
        for member in members
    )


def conform_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    if batch.schema.equals(schema, check_metadata=True):
        return batch
    columns = [conform(batch.column(column.name), column) for column in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)
