"""What tells one Python callback from another, and is the same in every run of a program.

This only keeps datasets apart that were given one `version` by mistake. It cannot stand in for
`version`: the functions that a callback calls, and whatever can change in place, stay unseen.
"""

import datetime
import dis
import enum
import functools
import inspect
import json
import numbers
import pathlib
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from snapreg._keys.params import digest_json
from snapreg.tf import _private as private
from snapreg.tf._hashing import ops
from snapreg.tf._hashing.graph import Graph

_TEXT = (str, bytes, pathlib.PurePath, enum.Enum)
_PLAIN = (*_TEXT, numbers.Number, range, datetime.date)
_ASSIGNMENTS = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")


def callback_digests(graph: Graph) -> dict[bytes, str]:
    """A digest of each callback, by the token that stands for it in the graph."""
    tokens = {node.attr("token").s for node in graph.nodes() if node.op in ops.PYTHON_CALLBACKS}
    return {token: digest_json(_describe(private.callback(token), ())) for token in tokens}


def _describe(value: Any, callers: tuple[FunctionType, ...]) -> object:
    if isinstance(value, functools.partial):
        keywords = sorted(value.keywords.items())
        parts = [value.func, *value.args, *(part for pair in keywords for part in pair)]
        return [_describe(part, callers) for part in parts]
    if inspect.ismethod(value):
        function, owner = value.__func__, value.__self__
    elif callable(value) and not inspect.isfunction(value):
        wrapped = getattr(value, "__wrapped__", None)  # as by tf.function or functools.cache
        function, owner = (wrapped, None) if wrapped else (type(value).__call__, value)
    else:
        function, owner = value, None
    if not inspect.isfunction(function) or function in callers:
        return _plain(value)
    return _function(function, owner, (*callers, function))


def _function(function: FunctionType, owner: object, callers: tuple[FunctionType, ...]) -> object:
    """Its name and code, and the values that it reads but never assigns, as it would a counter."""
    codes = list(_codes(function.__code__))
    steps = [step for code in codes for step in dis.get_instructions(code)]
    assigned = {step.argval for step in steps if step.opname in _ASSIGNMENTS}

    def names(*opnames: str) -> list[str]:
        used = {step.argval for step in steps if step.opname in opnames} - assigned
        return sorted(name for name in used if not name.startswith("__"))

    captured = dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        captured[name] = None
        with suppress(ValueError):  # the variable has no value yet
            captured[name] = None if name in assigned else cell.cell_contents
    used_globals = [function.__globals__.get(name) for name in names("LOAD_GLOBAL")]
    attributes = names("LOAD_ATTR", "LOAD_METHOD")
    return [
        function.__qualname__,
        type(owner).__qualname__,
        [(code.co_code.hex(), code.co_names, _plain(code.co_consts)) for code in codes],
        [_describe(value, callers) for value in captured.values()],
        [_plain(value) for value in used_globals],
        [_texts(value, attributes) for value in (owner, *captured.values(), *used_globals)],
    ]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _texts(value: object, attributes: list[str]) -> object:
    """Attributes such as `self.split`. The numbers of an object are too often its running state."""
    held = getattr(value, "__dict__", {})
    return [(name, _plain(held[name])) for name in attributes if isinstance(held.get(name), _TEXT)]


def _plain(value: object) -> object:
    """An immutable value, or the name of a function or class. None for anything else."""
    if isinstance(value, enum.Enum):  # its repr may show an address
        return type(value).__name__, value.name
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(map(_plain, value), key=json.dumps)
    return str(getattr(value, "__name__", "")) if callable(value) else None
