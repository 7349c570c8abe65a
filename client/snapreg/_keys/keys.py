"""A key: the digest of everything that decides a dataset's content."""

import re
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from snapreg._common import limits
from snapreg._keys.digests import digest_json
from snapreg._keys.files import InputFiles

_DIGEST = re.compile("[0-9a-f]{64}")
NAMED_FILES = 100

# So that a text made from a key, such as f"{key}/{n}", leads back to it.
_made: weakref.WeakValueDictionary[str, Key] = weakref.WeakValueDictionary()
# A key that was only formatted may have no other reference, and would drop out of `_made`.
_last_formatted: deque[Key] = deque(maxlen=16)


class Key(str):
    """A SHA-256 digest, in hex, that remembers what it was made from.

    `ingredients` holds a digest of each part, so two keys can show where they differ.
    """

    ingredients: dict[str, str]
    has_code: bool  # and so a build's reads are recorded
    reaches_cached: bool  # its code may call a cached function
    reaches_rebuild: bool  # and that one has `rebuild=True`
    ignore: frozenset[str]
    snapshots: dict[str, str]  # the ids of those among its inputs, by where their files are
    _files: list[InputFiles]
    _memory_checks: list[Callable[[], object]]

    @classmethod
    def of(
        cls,
        ingredients: Mapping[str, str],
        files: Sequence[InputFiles],
        check_memory: Callable[[], object] | None = None,
        *,
        within: Sequence[Key] = (),
        has_code: bool = False,
        ignore: Collection[str] = (),
        snapshots: Mapping[str, str] | None = None,
    ) -> Key:
        """`check_memory` checks inputs that live in this process. A pickled key goes without it.

        `within` holds the keys that the ingredients were made from, whose checks it keeps.
        """
        digests = [digest for each in files for digest in each.digests()]
        ingredients = {**ingredients, "input_files": digest_json(digests)}
        key = cls._join(digest_json(sorted(ingredients.items())), within)
        if sum(map(len, files)) <= NAMED_FILES:
            for name, stamp in (item for each in files for item in each.items()):
                ingredients[f"file {name.partition('?')[0] or stamp.location}"] = stamp.digest
        key.ingredients = within_limits(ingredients)
        key._files += files
        key._memory_checks += filter(None, [check_memory])
        key.has_code |= has_code
        key.ignore |= frozenset(ignore)
        for found in (snapshots or {}, *(each.snapshots for each in files)):
            key.snapshots |= found
        _made[str.__str__(key)] = key
        return key

    @classmethod
    def _join(cls, text: str, within: Sequence[Key]) -> Key:
        key = cls(text)
        key.ingredients = {}
        key.has_code = any(other.has_code for other in within)
        key.reaches_cached = any(other.reaches_cached for other in within)
        key.reaches_rebuild = any(other.reaches_rebuild for other in within)
        key.ignore = frozenset(name for other in within for name in other.ignore)
        key.snapshots = dict(item for other in within for item in other.snapshots.items())
        key._files = list({id(f): f for other in within for f in other._files}.values())
        key._memory_checks = [check for other in within for check in other._memory_checks]
        return key

    def further(self, ingredients: Mapping[str, str]) -> Key:
        """The key of the same call where these ingredients count too."""
        key = self._join(digest_json([self, sorted(ingredients.items())]), [self])
        key.ingredients = within_limits({**self.ingredients, **ingredients})
        return key

    def locations(self) -> Iterator[str]:
        """Of its input files."""
        return (stamp.location for files in self._files for _, stamp in files.items())

    def coverage(self) -> Callable[[str, str], bool]:
        """A test of whether the key already holds a file, a listing or a pattern's matches."""
        held = set(self.locations())
        listed = {place for files in self._files for place in files.directories}

        tops = tuple(f"{top}/" for top in self.snapshots)

        def covers(kind: str, location: str) -> bool:
            if f"{location}/".startswith(tops):
                return True
            if kind in ("file", "path", "size"):
                return location in held
            return re.split(r"/[^/]*[*?\[]", location, maxsplit=1)[0] in listed

        return covers

    def check_inputs(self, is_output: Callable[[str], bool] = lambda path: False) -> None:
        """Raise `InputsChanged` if the inputs are no longer what this key was made from.

        `is_output` tells the files that the build itself wrote, which may change.
        """
        for files in self._files:
            files.check(is_output)
        for check in self._memory_checks:
            check()

    def __format__(self, specification: str) -> str:
        if not any(key is self for key in tuple(_last_formatted)):  # threads may add to it
            _last_formatted.append(self)
        return format(str.__str__(self), specification)

    def __str__(self) -> str:
        return format(self)

    def __add__(self, other: str) -> str:
        return format(self) + other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memory_checks": []}


def keys_within(text: str) -> list[Key]:
    """The keys of this process that a text holds."""
    if isinstance(text, Key):
        return [text]
    return list(filter(None, map(_made.get, _DIGEST.findall(text)))) if len(text) >= 64 else []


def as_key(text: str) -> Key:
    """The same text, with the checks of any key that it was made from."""
    if not isinstance(text, str):
        raise TypeError(f"a key is a string, not {type(text).__name__}; see snapreg.make_key")
    if isinstance(text, Key):
        return text
    within = keys_within(text)
    key = Key._join(text, within)
    key.ingredients = within_limits({n: d for k in within for n, d in k.ingredients.items()})
    return key


def within_limits(ingredients: Mapping[str, str]) -> dict[str, str]:
    """As the registry can store them. Of too many, the most numerous kind becomes one."""
    fitted: dict[str, str] = {}
    for name, digest in ingredients.items():
        text = name.encode(errors="backslashreplace").replace(b"\0", b"\\0")
        if len(text) > limits.KEY_BYTES:
            text = text[:40] + b"..." + text[-(limits.KEY_BYTES - 43) :]
        name = text.decode(errors="ignore")
        fitted[name] = digest_json([fitted[name], digest]) if name in fitted else digest
    while len(fitted) > limits.INGREDIENTS:
        ((kind, _),) = Counter(name.partition(" ")[0] for name in fitted).most_common(1)
        names = sorted(name for name in fitted if name.partition(" ")[0] == kind)
        fitted[f"{kind} (one of many)"] = digest_json([(n, fitted.pop(n)) for n in names])
    return fitted
