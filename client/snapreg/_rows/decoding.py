"""Reads single values out of Arrow arrays, without the cost of Arrow's own scalars."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from snapreg._rows import fields

Get = Callable[[int], Any]


class Reader(NamedTuple):
    """One column of one batch that was read from a file, and so starts at its buffers' start."""

    value: Get  # as it was given, and the caller's to change
    view: Get  # for a batch: NumPy's numbers, and views in place of copies
    # All values as one array, if they have one shape and none is None.
    dense: Callable[[], np.ndarray | None] = lambda: None
    # If each view is just a slice: what it is a slice of, and where each ends.
    slices: tuple[Any, np.ndarray] | None = None


def reader(column: pa.Field, array: pa.Array) -> Reader:
    found = _reader(column, array)
    if not array.null_count or pa.types.is_null(array.type):
        return found
    valid = _buffer(array, 0, np.uint8).data

    def or_none(get: Get) -> Get:
        return lambda i: get(i) if valid[i >> 3] >> (i & 7) & 1 else None

    return Reader(or_none(found.value), or_none(found.view))


def _reader(column: pa.Field, array: pa.Array) -> Reader:
    kind, tag = column.type, fields.tag_of(column)
    if fields.is_number(kind):
        numbers = _numbers(array)
        view: Get = numbers.__getitem__
        return Reader(view if tag else numbers.item, view, lambda: numbers)
    if pa.types.is_boolean(kind):
        return _booleans(array, tag)
    if tag.startswith("array"):
        dtype = np.dtype(tag.split()[1])
        if pa.types.is_struct(kind):
            return _shaped(_arrays(array.field("data"), dtype), array.field("shape"))
        return _arrays(array, dtype)
    if fields.is_list(kind):
        return _lists(array, tag)
    if pa.types.is_struct(kind):
        return _dicts(array)
    if kind in (pa.large_string(), pa.string(), pa.large_binary(), pa.binary()):
        return _strings(array)
    is_tensor = isinstance(kind, pa.FixedShapeTensorType)
    if is_tensor or pa.types.is_fixed_size_list(kind):
        lists = array.storage if is_tensor else array
        # `flatten` leaves out the items that only take the place of a None.
        if fields.is_number(kind.value_type) and not lists.flatten().null_count:
            shape = kind.shape if is_tensor else [kind.list_size]
            items = _numbers(lists.values).reshape(len(array), *shape)
            if is_tensor and kind.permutation:
                items = items.transpose(0, *(axis + 1 for axis in kind.permutation))
            return Reader(lambda i: items[i].copy(), items.__getitem__, lambda: items)
    return Reader(lambda i: array[i].as_py(), lambda i: array[i].as_py())


def _buffer(array: pa.Array, index: int, dtype: Any, count: int = -1) -> np.ndarray:
    return np.frombuffer(array.buffers()[index] or b"", dtype, count)


def _numbers(array: pa.Array) -> np.ndarray:
    return _buffer(array, 1, fields.dtype_of(array.type), len(array))


def _ends(array: pa.Array) -> np.ndarray:
    is_small = pa.types.is_list(array.type) or array.type in (pa.string(), pa.binary())
    return _buffer(array, 1, np.int32 if is_small else np.int64, len(array) + 1 if array else 0)


def _holds_numbers(array: pa.Array) -> bool:
    return fields.is_number(array.type.value_type) and not array.values.null_count


def _booleans(array: pa.Array, tag: str) -> Reader:
    packed, count = _buffer(array, 1, np.uint8), len(array)
    bits = packed.data

    def get(no: object, yes: object) -> Get:
        return lambda i: yes if bits[i >> 3] >> (i & 7) & 1 else no

    view = get(np.False_, np.True_)
    return Reader(
        view if tag else get(False, True),
        view,
        lambda: np.unpackbits(packed, count=count, bitorder="little").view(bool),
    )


def _strings(array: pa.Array) -> Reader:
    offsets = _ends(array)
    ends, data = offsets.data, _buffer(array, 2, np.uint8).data
    if array.type in (pa.large_binary(), pa.binary()):
        return Reader(
            lambda i: data[ends[i] : ends[i + 1]].tobytes(),
            lambda i: data[ends[i] : ends[i + 1]],
            slices=(data, offsets),
        )

    def text(i: int) -> str:
        return str(data[ends[i] : ends[i + 1]], "utf-8")

    return Reader(text, text)


def _arrays(array: pa.Array, dtype: np.dtype) -> Reader:
    stored, offsets = _numbers(array.values), _ends(array)
    ends = offsets.data

    @functools.cache
    def dense() -> np.ndarray | None:
        length = ends[1] - ends[0]
        if ends[-1] - ends[0] != length * (len(ends) - 1) or (np.diff(offsets) != length).any():
            return None
        return stored[ends[0] : ends[-1]].reshape(len(ends) - 1, length).view(dtype)

    if stored.dtype == dtype:
        return Reader(
            lambda i: stored[ends[i] : ends[i + 1]].copy(),
            lambda i: stored[ends[i] : ends[i + 1]],
            dense,
            (stored, offsets),
        )
    return Reader(
        lambda i: stored[ends[i] : ends[i + 1]].view(dtype).copy(),
        lambda i: stored[ends[i] : ends[i + 1]].view(dtype),
        dense,
    )


def _shaped(flat: Reader, shapes: pa.Array) -> Reader:
    data, shape = flat.view, _arrays(shapes, np.dtype(np.int64))
    shape_of = shape.view

    @functools.cache
    def dense() -> np.ndarray | None:
        items, each = flat.dense(), shape.dense()
        if items is None or each is None or (each != each[0]).any():
            return None
        return items.reshape(len(items), *each[0])

    def view(i: int) -> Any:
        return data(i).reshape(shape_of(i).tolist())

    return Reader(lambda i: view(i).copy(), view, dense)


def _lists(array: pa.Array, tag: str) -> Reader:
    make = tuple if tag == "tuple" else list
    item_field = array.type.value_field
    if _holds_numbers(array):
        arrays = _arrays(array, fields.dtype_of(item_field.type))
        view = arrays.view
        if not tag:  # Arrow's own lists of numbers are arrays
            return arrays
        if make is list and not fields.tag_of(item_field):
            return arrays._replace(value=lambda i: view(i).tolist())
    ends, item = _ends(array).data, reader(item_field, array.values).value

    def value(i: int) -> Any:
        return make(map(item, range(ends[i], ends[i + 1])))

    return arrays._replace(value=value) if _holds_numbers(array) else Reader(value, value)


def _dicts(array: pa.Array) -> Reader:
    members = {m.name: reader(m, array.field(index)) for index, m in enumerate(array.type)}
    return Reader(
        as_dict({name: member.value for name, member in members.items()}),
        as_dict({name: member.view for name, member in members.items()}),
    )


def as_dict(gets: dict[str, Get]) -> Get:
    members = list(gets.items())
    return lambda i: {name: get(i) for name, get in members}
