"""Keeps a build from the cache of Hugging Face's `datasets`, which misses edits that a key sees.

Downloads stay cached. Only what `map`, `from_generator` and `load_dataset` make of them is redone.
"""

import importlib.util
import os
import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Guard:
    """The settings of `datasets` are global, so builds that overlap share one guard."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._builds = 0
        self._undo = ExitStack()
        self._is_finding = False

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._builds:
                if module := sys.modules.get("datasets"):
                    self._apply(module)
                else:  # the build may import it
                    sys.meta_path.insert(0, self)
                    self._undo.callback(sys.meta_path.remove, self)
            self._builds += 1
        try:
            yield
        finally:
            with self._lock:
                self._builds -= 1
                if not self._builds:
                    self._undo.close()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "datasets" or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.origin and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_apply(module: ModuleType) -> None:
                execute(module)
                self._apply(module)

            spec.loader.exec_module = execute_and_apply  # type: ignore[method-assign]
        return spec

    def _apply(self, datasets: Any) -> None:
        import shutil

        if not hasattr(datasets, "disable_caching"):  # a module of the user's own
            return
        if datasets.is_caching_enabled():
            datasets.disable_caching()
            self._undo.callback(datasets.enable_caching)
        usual = datasets.config.HF_DATASETS_CACHE
        empty = os.path.join(usual, f"snapreg-{secrets.token_hex(8)}")
        datasets.config.HF_DATASETS_CACHE = type(usual)(empty)
        self._undo.callback(setattr, datasets.config, "HF_DATASETS_CACHE", usual)
        self._undo.callback(shutil.rmtree, empty, ignore_errors=True)


without_datasets_cache = _Guard().held
