"""Keeps a build from the cache of Hugging Face's `datasets`, which misses edits that a key sees.

The Hub's files stay cached. Other downloads and unpacked archives go by name alone, and so do not.
"""

import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from snapreg._keys.import_hook import on_import

_PLACES = {
    "HF_DATASETS_CACHE": "",
    "DOWNLOADED_DATASETS_PATH": "/downloads",
    "EXTRACTED_DATASETS_PATH": "/extracted",
}


class _Guard:
    """The settings of `datasets` are global, so builds that overlap share one guard."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._builds = 0
        self._undo = ExitStack()
        self._empty: str | None = None

    @contextmanager
    def held(self, empty: str | None = None) -> Iterator[None]:
        """A worker passes the `empty_cache()` of its build, which removes it."""
        with self._lock:
            if not self._builds:
                self._empty = empty
                self._undo.enter_context(on_import("datasets", self._apply))
            self._builds += 1
        try:
            yield
        finally:
            with self._lock:
                self._builds -= 1
                if not self._builds:
                    self._undo.close()

    def empty_cache(self) -> str | None:
        """The directory that stands in for the cache, or None if no build is running."""
        with self._lock:
            return self._choose_empty(_usual_cache()) if self._builds else None

    def _choose_empty(self, usual: str) -> str:
        import shutil

        if self._empty is None:
            self._empty = os.path.abspath(f"{usual}/snapreg-{secrets.token_hex(8)}")
            self._undo.callback(shutil.rmtree, self._empty, ignore_errors=True)
        return self._empty

    def _apply(self, datasets: Any) -> None:
        if not hasattr(datasets, "disable_caching"):  # a module of the user's own
            return
        if datasets.is_caching_enabled():
            datasets.disable_caching()
            self._undo.callback(datasets.enable_caching)
        empty = self._choose_empty(datasets.config.HF_DATASETS_CACHE)
        for name, inside in _PLACES.items():
            usual = getattr(datasets.config, name)
            setattr(datasets.config, name, type(usual)(empty + inside))
            self._undo.callback(setattr, datasets.config, name, usual)


def _usual_cache() -> str:
    """As `datasets` finds it. Only the workers of a build may have imported that."""
    home = os.getenv("HF_HOME", os.getenv("XDG_CACHE_HOME", "~/.cache") + "/huggingface")
    return os.path.expanduser(os.getenv("HF_DATASETS_CACHE", f"{home}/datasets"))


_guard = _Guard()
without_datasets_cache, empty_cache = _guard.held, _guard.empty_cache
