"""Makes keys: of parameters, and of the calls of a function."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

from snapreg._keys.bytecode import Summary, summarize
from snapreg._keys.digests import digest_text
from snapreg._keys.files import InputFiles
from snapreg._keys.keys import Key
from snapreg._keys.sources import Mentioned, Source, Sources, locate, named_sources
from snapreg._keys.walk import Walk
from snapreg._storage.paths import StrPath, is_remote
from snapreg.errors import InvalidArgument

Ignore = StrPath | Iterable[StrPath]


def make_key(
    params: object, *, sources: Sources = (), version: object = None, ignore: Ignore = ()
) -> Key:
    """The key of a dataset that is decided by `params` and by the files in `sources`.

    Args:
        params: Any values. A function counts with all the code and values that it reaches, and a
            path with its contents. The order of a plain dict does not count.
        sources: More files, directories, glob patterns or fsspec URLs.
        version: Counts too, and stands for whatever cannot be seen.
        ignore: Names of variables, and paths, that do not decide the data. A path is a `Path`, or
            has a slash.

    Raises:
        Unhashable: A source is missing, or a value cannot be seen.
    """
    walk = start_walk(version, ignore)
    parameters = digest_text(walk.spell(params, "params", ordered=False))
    return key_of(walk, {"parameters": parameters}, [input_files(walk, named_sources(sources))])


class CallKeys:
    """Keys for calls of one function, which is walked once, now.

    `skip` is how many of its first arguments snapreg supplies, such as a directory.
    `memo` is where jobs share the digests of input files.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        sources: Sources = (),
        version: object = None,
        ignore: Ignore = (),
        skip: int = 0,
        memo: str | None = None,
    ) -> None:
        self._function, self._skip, self._memo = function, skip, memo
        self._walk = start_walk(version, ignore)
        self._summary = Summary()
        plain = function.__func__ if isinstance(function, MethodType) else function
        # A decorator may use more of an argument than the function that it wraps.
        if isinstance(plain, FunctionType) and not hasattr(plain, "__wrapped__"):
            self._summary = summarize(plain.__code__)
            if isinstance(function, MethodType) and plain.__code__.co_argcount:
                name = plain.__code__.co_varnames[0]
                self._walk.add("argument", name, function.__self__, self._summary.uses(name))
                function = plain
        self._called = {"called": digest_text(self._walk.spell(function, "function"))}
        self._files = input_files(self._walk, named_sources(sources), memo)

    def of_function(self) -> Key:
        """Without arguments, for a function that is called with data."""
        return key_of(self._walk, self._called, [self._files])

    def key(self, /, *args: Any, **kwargs: Any) -> Key:
        """Reads only the files that these arguments name. Threads may call it at once."""
        walk = self._walk.branch()
        for name, value in self._arguments(args, kwargs).items():
            walk.add("argument", name, value, self._summary.uses(name))
        files = [self._files, input_files(walk, [], self._memo)]
        return key_of(walk, self._called, files)

    def of_each(self, values: Sequence[Any], stored_as: str) -> Key:
        """Of calling the function on each value in turn. Threads may call it at once."""
        walk = self._walk.branch()
        inputs = digest_text(stored_as + walk.spell(values, "the inputs"))
        files = [self._files, input_files(walk, [], self._memo)]
        return key_of(walk, {**self._called, "inputs": inputs}, files)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[str, Any]:
        supplied = [_SUPPLIED] * self._skip
        try:
            bound = inspect.signature(self._function).bind(*supplied, *args, **kwargs)
        except TypeError, ValueError:
            if isinstance(self._function, FunctionType) and not vars(self._function):
                raise
            return {"args": args, "kwargs": kwargs}  # a decorator supplies some, or it is native
        bound.apply_defaults()
        return {name: value for name, value in bound.arguments.items() if value is not _SUPPLIED}


_SUPPLIED = object()


def reusable(names: Any) -> Any:
    """For `sources` or `ignore` that are read more than once, which would use an iterator up."""
    return list(names) if hasattr(names, "__next__") else names


def start_walk(version: object, ignore: Ignore) -> Walk:
    try:
        names = [ignore] if isinstance(ignore, str | os.PathLike) else ignore
        ignored = frozenset(map(_ignored, names))
    except TypeError as error:
        raise InvalidArgument(f"ignore: takes names of variables, and paths: {error}") from None
    walk = Walk(ignored, vouched=version is not None)
    if version is not None:
        walk.ingredients["version"] = digest_value(version, "version")
    return walk


def _ignored(name: StrPath) -> str:
    """A variable's name as it is, and a path in full, so that neither is taken for the other."""
    text = os.fsdecode(name)
    if is_remote(text) or (isinstance(name, str) and "/" not in name):
        return text.rstrip("/")
    return locate(text, os.getcwd())


def digest_value(value: object, name: str) -> str:
    """Of a label, such as a version, in which a string names no file. Errors call it `name`."""
    walk = Walk()
    text = walk.spell(value, name, ordered=False)
    return digest_text(text + "".join(f"{n}{d}" for n, d in sorted(walk.finish().items())))


def input_files(walk: Walk, named: list[Source], memo: str | None = None) -> InputFiles:
    """Finishes a walk, and reads the files that it came across."""
    walk.finish()
    mentioned = Mentioned(walk.mentioned, os.getcwd(), walk.ignore, walk.vouched)
    return InputFiles([*named, mentioned], memo)


def key_of(walk: Walk, ingredients: Mapping[str, str], files: list[InputFiles]) -> Key:
    return Key.of(
        {**walk.ingredients, **ingredients},
        files,
        within=walk.keys,
        has_code=walk.has_code,
        ignore=walk.ignore,
        snapshots=walk.snapshots,
    )
