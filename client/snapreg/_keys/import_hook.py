"""Acts on a library that a job may or may not import, without importing it."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def on_import(name: str, action: Callable[[Any], object]) -> Iterator[None]:
    """Calls `action` with the module: now if it is loaded, or else if the block imports it."""
    if sys.modules.get(name):
        action(importlib.import_module(name))  # which waits if another thread is loading it
        yield
        return
    sys.meta_path.insert(0, finder := _Finder(name, action))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self._name, self._action = name, action
        self._is_finding = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.origin and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
