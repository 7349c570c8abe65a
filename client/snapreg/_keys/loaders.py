"""Caches that hold files in memory. They are emptied before a build, so that it is seen to read."""

import linecache
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Any

from snapreg._keys.bytecode import summarize

_loaders: weakref.WeakSet[Any] = weakref.WeakSet()


def note(function: Any) -> None:
    """Of a function under `lru_cache` that a key has reached."""
    if code := getattr(function.__wrapped__, "__code__", None):
        summary = summarize(code)
        used = {*summary.globals, *summary.attributes}
        if any(name.startswith(("open", "read", "load")) for name in used):
            _loaders.add(function)


def names() -> list[str]:
    return [f"{function.__module__}:{function.__qualname__}" for function in list(_loaders)]


def forget_files(named: Iterable[str] = ()) -> None:
    """A worker passes the `names()` of its job, since it has made no key itself."""
    for name in named:
        module, _, path = name.partition(":")
        with suppress(AttributeError):  # it is not loaded here
            attrgetter(path)(sys.modules.get(module)).cache_clear()
    for function in list(_loaders):
        function.cache_clear()
    for name, entry in linecache.cache.copy().items():
        if len(entry) > 1 and entry[1] is not None:  # one with no time, such as a cell, has no file
            linecache.cache.pop(name, None)
