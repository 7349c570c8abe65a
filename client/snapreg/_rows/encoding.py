"""Turns Python values into Arrow arrays.

Each value is copied as it comes, since a generator may fill the same dict or array again.
"""

import io
import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from snapreg._rows import fields
from snapreg._rows.fields import Mismatch

_PYTHON_NUMBERS = {bool: "?", int: "i8", float: "f8"}


class Column:
    """Its first value that is not None decides its type."""

    def __init__(self) -> None:
        self._type: type | None = None
        self._values: _Values = _Nothing()
        self._nulls: list[int] = []

    def add(self, value: Any) -> int:
        """Returns about how many bytes it takes."""
        if type(value) is not self._type:
            if value is None:
                self._nulls.append(len(self._values))
                return self._values.add_blank()
            self._admit(value)
        return self._values.add(value)

    def extend(self, values: Sequence[Any]) -> int:
        if {*map(type, values)} == {self._type}:
            return self._values.extend(values)
        return sum(map(self.add, values))

    def __len__(self) -> int:
        return len(self._values)

    def finish(self, name: str) -> tuple[pa.Field, pa.Array]:
        """Starts afresh, with the same type. Drop the array before adding more."""
        count, valid = len(self._values), None
        if self._nulls and self._type:
            mask = np.ones(count, bool)
            mask[self._nulls] = False
            valid = _bits(mask)
        self._nulls = []
        tag, made = self._values.finish(count, valid)
        return fields.field(name, made.type, tag), made

    def _admit(self, value: Any) -> None:
        values = _values_for(value)
        if self._type is None:
            for _ in self._nulls:
                values.add_blank()
            self._values = values
        elif values.name != self._values.name:
            raise Mismatch(f"holds {values.name}, where other rows hold {self._values.name}")
        self._type = type(value)


def _values_for(value: Any) -> _Values:
    kind = type(value)
    if kind in _PYTHON_NUMBERS:
        name = f"{'an' if kind is int else 'a'} {kind.__name__}"
        return _Numbers(np.dtype(_PYTHON_NUMBERS[kind]), name, "")
    if kind in (str, np.str_):
        return _Text()
    if kind in (bytes, np.bytes_):
        return _Bytes()
    if kind in (np.ndarray, np.memmap):
        return _Arrays(value.dtype)
    if isinstance(value, np.generic) and _is_plain(value.dtype, "biuf"):
        return _Numbers(value.dtype, f"a NumPy {value.dtype}", "scalar")
    if kind in (list, tuple):
        return _Lists(kind.__name__)
    if isinstance(value, Mapping):
        return _Dicts(value)
    raise Mismatch(
        f"holds a {kind.__name__}. Give numbers, text, bytes, lists, dicts, NumPy arrays or None"
    )


def _is_plain(dtype: np.dtype, kinds: str) -> bool:
    return dtype.kind in kinds and dtype.isnative and dtype.itemsize <= 8


def _stored_as(dtype: np.dtype) -> pa.DataType:
    return pa.from_numpy_dtype(dtype) if _is_plain(dtype, "iuf") else pa.uint8()


def kept_tag(column: pa.Field) -> str:
    """Of a column from `to_arrow`, unless it has been given another type since."""
    if (tag := fields.tag_of(column)).startswith("array"):
        flat = pa.large_list(_stored_as(np.dtype(tag.split()[1])))
        if column.type not in (flat, pa.struct({"data": flat, "shape": fields.SHAPE})):
            return ""
    return tag


def _bits(mask: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(mask, bitorder="little"))


class _Values(ABC):
    name: str  # for errors; the same for values that may share a column

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def add(self, value: Any) -> int: ...

    def extend(self, values: Sequence[Any]) -> int:
        return sum(map(self.add, values))

    @abstractmethod
    def add_blank(self) -> int:
        """Takes the place of a None."""

    @abstractmethod
    def finish(self, count: int, valid: pa.Buffer | None) -> tuple[str, pa.Array]:
        """With the field's tag."""


class _Nothing(_Values):
    def __init__(self) -> None:
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, value: Any) -> int:
        return self.add_blank()

    def add_blank(self) -> int:
        self._count += 1
        return 8

    def finish(self, count: int, valid: pa.Buffer | None) -> tuple[str, pa.Array]:
        self._count = 0
        return "", pa.nulls(count)


class _Numbers(_Values):
    def __init__(self, dtype: np.dtype, name: str, tag: str) -> None:
        self._dtype, self.name, self._tag = dtype, name, tag
        self._numbers: array[Any] = array({"i": "q", "u": "Q"}.get(dtype.kind, "d"))

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, value: Any) -> int:
        try:
            self._numbers.append(value)
        except OverflowError:
            raise Mismatch("holds an int that does not fit in 64 bits") from None
        return 8

    def extend(self, values: Sequence[Any]) -> int:
        try:
            # Quicker than the array's own conversion.
            self._numbers.frombytes(struct.pack(f"{len(values)}{self._numbers.typecode}", *values))
        except struct.error:
            raise Mismatch("holds an int that does not fit in 64 bits") from None
        return 8 * len(values)

    def add_blank(self) -> int:
        return self.add(0)

    def finish(self, count: int, valid: pa.Buffer | None) -> tuple[str, pa.Array]:
        numbers = np.asarray(self._numbers).astype(self._dtype, copy=False)
        self._numbers = array(self._numbers.typecode)
        data = _bits(numbers) if self._dtype.kind == "b" else pa.py_buffer(numbers)
        kind = pa.from_numpy_dtype(self._dtype)
        return self._tag, pa.Array.from_buffers(kind, count, [valid, data])


class _Ragged(_Values):
    """Values of any length, one after another."""

    def __init__(self) -> None:
        self._ends = array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add_blank(self) -> int:
        self._ends.append(self._ends[-1])
        return 8

    def _take_ends(self) -> np.ndarray:
        ends, self._ends = self._ends, array("q", [0])
        return np.asarray(ends)


class _Bytes(_Ragged):
    name, kind = "bytes", pa.large_binary()

    def __init__(self) -> None:
        super().__init__()
        self._data = io.BytesIO()  # used again, since fresh memory costs more than the copy

    def add(self, value: Any) -> int:
        size = self._data.write(value)
        self._ends.append(self._ends[-1] + size)
        return size + 8

    def finish(self, count: int, valid: pa.Buffer | None) -> tuple[str, pa.Array]:
        buffers = [valid, pa.py_buffer(self._take_ends()), self._take_data()]
        return "", pa.Array.from_buffers(self.kind, count, buffers)

    def _take_data(self) -> pa.Buffer:
        size = self._data.tell()
        self._data.seek(0)
        return pa.py_buffer(self._data.getbuffer()[:size])


class _Text(_Bytes):
    name, kind = "text", pa.large_string()

    def add(self, value: Any) -> int:
        try:
            size = self._data.write(value.encode())
        except UnicodeEncodeError:
            raise Mismatch("holds text that is not valid Unicode. Give it as bytes") from None
        self._ends.append(self._ends[-1] + size)
        return size + 8

    def extend(self, values: Sequence[Any]) -> int:
        if not (text := "".join(values)).isascii():
            return super().extend(values)
        self._ends.extend(accumulate(map(len, values), initial=self._ends.pop()))
        return self._data.write(text.encode()) + 8 * len(values)


class _Arrays(_Bytes):
    """Lists while all have one dimension, and from then on their data and their shapes."""

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__()
        if dtype.kind not in "biufcmM":
            raise Mismatch(f"holds an array of {dtype}, which are no numbers. Give a list")
        self._dtype, self.name = dtype, f"an array of {dtype}"
        self._is_plain = _is_plain(dtype, "iuf")  # or else it is stored as its bytes
        self._shapes: Column | None = None

    def add(self, value: Any) -> int:
        if value.dtype != self._dtype:
            raise Mismatch(f"holds an array of {value.dtype}, where other rows hold {self.name}")
        if value.ndim != 1 or self._shapes is not None:
            self._add_shape(value.shape)
        if not (self._is_plain and value.flags.c_contiguous):
            value = value.tobytes()
        size = self._data.write(value)
        self._ends.append(self._ends[-1] + size)
        return size + 8

    def add_blank(self) -> int:
        if self._shapes is not None:
            self._add_shape((0,))
        return super().add_blank()

    def _add_shape(self, shape: tuple[int, ...]) -> None:
        if self._shapes is None:
            self._shapes = Column()
            for length in np.diff(self._ends) // self._dtype.itemsize:
                self._shapes.add((int(length),))
        self._shapes.add(shape)

    def finish(self, count: int, valid: pa.Buffer | None) -> tuple[str, pa.Array]:
        stored = _stored_as(self._dtype)
        ends = self._take_ends() // stored.byte_width
        items = pa.Array.from_buffers(stored, ends[-1], [None, self._take_data()])
        made = pa.Array.from_buffers(
            pa.large_list(stored), count, [valid, pa.py_buffer(ends)], children=[items]
        )
        if self._shapes is not None:
            shapes = fields.conform(self._shapes.finish("")[1], pa.field("", fields.SHAPE))
            kind = pa.struct({"data": made.type, "shape": fields.SHAPE})
            made = pa.Array.from_buffers(kind, count, [valid], children=[made, shapes])
        return f"array {self._dtype.str}", made


class _Lists(_Ragged):
    def __init__(self, tag: str) -> None:
        super().__init__()
        self._tag, self.name = tag, f"a {tag}"
        self._items = Column()

    def add(self, value: Any) -> int:
        self._ends.append(self._ends[-1] + len(value))
        return self._items.extend(value) + 8

    def finish(self, count: int, valid: pa.Buffer | None) -> tuple[str, pa.Array]:
        item, items = self._items.finish("item")
        buffers = [valid, pa.py_buffer(self._take_ends())]
        return self._tag, pa.Array.from_buffers(
            pa.large_list(item), count, buffers, children=[items]
        )


class _Dicts(_Values):
    name = "a dict"

    def __init__(self, first: Mapping[Any, Any]) -> None:
        if wrong := [key for key in first if not isinstance(key, str)]:
            raise Mismatch(f"has the key {wrong[0]!r}, which is not text")
        self._members = {key: Column() for key in first}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, value: Any) -> int:
        members, size = self._members, 0
        if len(value) != len(members):
            raise fields.differing_keys([*value], [*members])
        try:
            for key, member in value.items():
                column = members[key]  # its usual case is spelt out, which saves a call
                into = column._values if type(member) is column._type else column
                size += into.add(member)
        except KeyError:
            raise fields.differing_keys([*value], [*members]) from None
        except Mismatch as mismatch:
            mismatch.path.append(key)
            raise
        self._count += 1
        return size

    def add_blank(self) -> int:
        return self.add(dict.fromkeys(self._members))

    def finish(self, count: int, valid: pa.Buffer | None) -> tuple[str, pa.Array]:
        made = [column.finish(name) for name, column in self._members.items()]
        self._count = 0
        kind, children = pa.struct([member for member, _ in made]), [each for _, each in made]
        return "", pa.Array.from_buffers(kind, count, [valid], children=children)
