"""One digest for equal parameters, in every process, and another for any other parameters."""

import dataclasses
import datetime
import enum
import hashlib
import json
import pathlib
from collections import OrderedDict
from typing import Any

from snapreg._storage.paths import absolute
from snapreg.errors import Unhashable

# Types are matched exactly: a subclass may hold state that its text does not show.
_SPELLED_OUT = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    range,
    datetime.date,
    datetime.time,
    datetime.datetime,
    datetime.timedelta,
    pathlib.PurePosixPath,
    pathlib.PureWindowsPath,
)
# By name, which keeps their modules out of `import snapreg`.
_DECIMAL = "decimal.Decimal"
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")


def digest_params(value: object, name: str) -> str:
    """The SHA-256 of a value's canonical form. Errors call the value `name`."""
    try:
        return digest_json(_canonical(value, name))
    except RecursionError:
        raise Unhashable(f"{name} contains itself or is nested too deeply.") from None


def digest_json(value: object) -> str:
    """The SHA-256 of lists, strings and numbers."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _canonical(value: Any, where: str) -> list[Any]:
    kind = type(value)
    if isinstance(value, pathlib.Path):
        return ["Path", absolute(str(value))]
    # multiprocessing renames the main module in the processes that it spawns.
    tag = f"{kind.__module__.replace('__mp_main__', '__main__')}.{kind.__qualname__}"
    if kind in _SPELLED_OUT or tag == _DECIMAL:
        return [kind.__name__, str(value)]
    if kind in (bytes, bytearray):
        return [tag, value.hex()]
    if isinstance(value, enum.Enum):
        return [tag, value.name, _canonical(value.value, f"{where}.value")]
    if kind in (list, tuple):
        return [tag, [_canonical(item, f"{where}[{i}]") for i, item in enumerate(value)]]
    if kind in (set, frozenset):
        return [tag, sorted((_canonical(x, f"an item of {where}") for x in value), key=json.dumps)]
    if kind in (dict, OrderedDict):
        items = [
            [_canonical(key, f"a key of {where}"), _canonical(item, f"{where}[{key!r}]")]
            for key, item in value.items()
        ]
        return [tag, items if kind is OrderedDict else sorted(items, key=json.dumps)]
    fields = _fields(value, tag)
    if fields is None:
        raise Unhashable(
            f"{where} is a {tag}, which cannot be part of a key. Pass the values that decide it "
            "instead: numbers, strings, paths, enums, or lists, dicts and dataclasses of them."
        )
    return [tag, [[name, _canonical(fields[name], f"{where}.{name}")] for name in sorted(fields)]]


def _fields(value: Any, tag: str) -> dict[str, Any] | None:
    """The attributes of a record, or None if `value` is not one."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        names = list(value._fields)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
    elif tag in _NAMESPACES:
        names = []
    else:
        return None
    return getattr(value, "__dict__", {}) | {name: getattr(value, name) for name in names}
