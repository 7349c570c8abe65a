"""Keys: digests of everything that decides a dataset's content."""

from collections.abc import Callable, Sequence
from typing import Any

from snapreg._keys.params import digest_json, digest_params
from snapreg._keys.sources import ABSENT, Source, Sources, Stamps, named_sources
from snapreg.errors import InputsChanged, Unhashable


class InputFiles:
    """Sources, and their files as they were at one moment."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._stamps = self._scan()

    def digest(self) -> str:
        return digest_json([sorted(stamps.items()) for stamps in self._stamps])

    def check(self) -> None:
        try:
            current = self._scan()
        except Unhashable as error:
            raise InputsChanged(f"The inputs changed after they were hashed. {error}") from error
        for then, now in zip(self._stamps, current, strict=True):
            if then != now:
                name = min(name for name, _ in then.items() ^ now.items())
                raise InputsChanged(
                    f"The input file {name!r} was {_change(name, then, now)} after the inputs were "
                    "hashed. Run the job again once its inputs have settled."
                )

    def _scan(self) -> list[Stamps]:
        try:
            return [source.scan() for source in self._sources]
        except OSError as error:
            raise Unhashable(f"Cannot examine an input: {error}") from error


def _change(name: str, then: Stamps, now: Stamps) -> str:
    if now.get(name, ABSENT) == ABSENT:
        return "removed"
    return "added" if then.get(name, ABSENT) == ABSENT else "modified"


class Key(str):
    """A SHA-256 digest, in hex, that remembers what it was made from.

    `ingredients` holds a digest of each part, so two keys can show where they differ.
    """

    ingredients: dict[str, str]
    _files: InputFiles
    _check_memory: Callable[[], object] | None

    @classmethod
    def of(
        cls,
        ingredients: dict[str, str],
        files: InputFiles,
        check_memory: Callable[[], object] | None = None,
    ) -> "Key":
        """`check_memory` checks inputs that live in this process. A pickled key goes without it."""
        ingredients = ingredients | {"input_files": files.digest()}
        key = cls(digest_json(sorted(ingredients.items())))
        key.ingredients, key._files, key._check_memory = ingredients, files, check_memory
        return key

    def check_inputs(self) -> None:
        """Raise `InputsChanged` if the inputs are no longer what this key was made from."""
        self._files.check()
        if self._check_memory:
            self._check_memory()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_check_memory": None}


def make_key(params: object, *, sources: Sources = ()) -> Key:
    """The key of a dataset that is decided by `params` and by the files in `sources`.

    A source is a file, a directory, a glob pattern or an fsspec URL of one of these.
    Raises `Unhashable` for a missing source, or a parameter whose value cannot be seen.
    """
    ingredients = {"parameters": digest_params(params, "params")}
    return Key.of(ingredients, InputFiles(named_sources(sources)))
