"""Decides which strings name files."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

from snapreg._storage.paths import is_remote, local_path, unchained
from snapreg._storage.versions import is_store

# More often a separator, or a place for scratch files, than an input.
_TOO_GENERAL = re.compile(r"[./~]*|/(tmp|var/tmp|dev|dev/shm|proc|sys)/*|/(proc|sys)/.*")
_PATTERN = re.compile(r"[^*?\[]*[^*?\[/]/[^*?\[]*[*?\[].*")  # with a directory spelt out
_MANY = 64


def is_too_general(text: str) -> bool:
    return bool(_TOO_GENERAL.fullmatch(text))


class Mentions:
    """Lists the working directory once, since a vocabulary has too many words to `stat` each."""

    @cached_property
    def _here(self) -> _Names:
        return _Names()

    def among(self, texts: Collection[str], *, are_keys: bool = False) -> list[str]:
        """The texts that name a file or directory, or are a pattern or a store's URL."""
        here = self._here
        found = [text for text in texts if (text in here or "/" in text) and self._is_path(text)]
        # A vocabulary, or the keys of a dict, may well hold "data" or "logs" by chance.
        if are_keys or (len(texts) > _MANY and len(found) < len(texts)):
            return [text for text in found if "/" in text or not os.path.isdir(text)]
        return found

    def _is_path(self, text: str) -> bool:
        if len(text) > 4096 or "\0" in text or "\n" in text or is_too_general(text):
            return False
        if is_remote(text := unchained(text)):
            return is_store(text)
        path = local_path(text)
        first = path.partition("/")[0]
        if first not in ("", ".", "..", "~") and first not in self._here:
            return False
        return os.path.exists(os.path.expanduser(path)) or bool(_PATTERN.fullmatch(path))


class _Names:
    """What the working directory holds, even if it may be entered but not listed."""

    def __init__(self) -> None:
        self._listed: frozenset[str] | None = None
        with suppress(OSError):
            self._listed = frozenset(os.listdir("."))

    def __contains__(self, name: str) -> bool:
        return os.path.exists(name) if self._listed is None else name in self._listed
