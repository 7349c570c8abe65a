"""Notes what a build does with objects on S3, GCS and Azure. `on_url` and `on_call` are handlers.

Objects are looked at with the default settings for their store, since a later job has only those.
"""

import functools
import glob
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from snapreg._keys import probes
from snapreg._keys.log import Log
from snapreg._storage.versions import PREFIX, object_url
from snapreg.errors import Unhashable

EVENT = "fsspec"

_STORES = ("s3fs", "gcsfs", "adlfs")
_READS = ("_cat", "_cat_file", "_cat_ranges", "_get", "_get_file", "_copy", "_cp_file")
_ASKS = ("_info", "_exists", "_isfile", "_isdir", "_size")
_LISTS = {"_ls": "/*", "_find": "/**", "_walk": "/**", "_du": "/**", "_glob": ""}
_EXPAND = ("_cat", "_get", "_copy")
# The argument that names what is written: its position and its name.
_WRITES = {
    **dict.fromkeys(["_pipe", "_pipe_file"], (0, "path")),
    **dict.fromkeys(["_put", "_put_file"], (1, "rpath")),
    **dict.fromkeys(["_copy", "_cp_file"], (1, "path2")),
}


def install(report: probes.Report, asyn: Any) -> None:
    """Every blocking call of these file systems passes through `sync` of the module `asyn`."""
    sync, kind = asyn.sync, asyn.AbstractFileSystem
    opening = kind.open

    def tell(filesystem: Any, uses: Callable[[], Iterator[tuple[str, Any]]]) -> None:
        if any(base.__module__.startswith(_STORES) for base in type(filesystem).__mro__):
            frame = sys._getframe(1)
            while frame.f_back and str(frame.f_globals.get("__name__")).startswith(
                (__name__, "fsspec.", *_STORES)
            ):
                frame = frame.f_back
            report(EVENT, (filesystem, uses), frame)

    @functools.wraps(sync)
    def reporting_sync(loop: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        given, named = args, kwargs
        if inspect.isasyncgen(owner):  # a step of `walk`
            name, given, named = owner.__name__, (), inspect.getasyncgenlocals(owner)
            owner = named.get("self")
        elif owner is None and args:
            owner, given = args[0], args[1:]
        tell(owner, lambda: _uses(name, given, named))
        return sync(loop, function, *args, **kwargs)

    @functools.wraps(opening)
    def reporting_open(self: Any, path: Any, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        tell(self, lambda: iter([("object" if "r" in mode else "made object", path)]))
        return opening(self, path, mode, *args, **kwargs)

    probes.ORIGINALS.update({id(reporting_sync): sync, id(reporting_open): opening})
    asyn.sync, kind.open = reporting_sync, reporting_open


def _uses(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The kind and path of each event that a call amounts to."""

    def paths(index: int, *names: str) -> list[str]:
        given = next(filter(None, [*args[index : index + 1], *map(kwargs.get, names)]), ())
        return [*map(str, given if isinstance(given, list | tuple | dict) else [given])]

    if method in (*_READS, *_ASKS, *_LISTS):
        for path in paths(0, "path", "paths", "rpath", "path1"):
            if method == "_glob" or (method in _EXPAND and glob.has_magic(path)):
                yield "objects", path
                continue
            if method in _LISTS or kwargs.get("recursive"):
                yield "objects", glob.escape(path.rstrip("/")) + _LISTS.get(method, "/**")
            yield "object", path
    if method in _WRITES:
        yield from (("made object", path) for path in paths(*_WRITES[method]))


def on_url(log: Log, _: str, __: list[str], url: str) -> None:
    """It may name an object, a prefix or a pattern."""
    if _note_object(log, "object", url) == PREFIX:
        _note_object(log, "objects", f"{glob.escape(url.rstrip('/'))}/**")
    elif glob.has_magic(url):
        _note_object(log, "objects", url)


def on_call(log: Log, _: str, __: list[str], filesystem: Any, uses: Any) -> None:
    if id(filesystem) not in log.refreshed:  # or it would list what was there before the build
        log.refreshed.add(id(filesystem))
        filesystem.invalidate_cache()
    for kind, path in uses():
        url = filesystem.unstrip_protocol(str(path))
        _note_object(log, kind, url, filesystem.exists if kind == "object" else filesystem.glob)


def _note_object(log: Log, kind: str, given: str, finds: Callable[[str], Any] | None = None) -> Any:
    """Returns what was seen, if it is news. `finds` looks with the build's own settings."""
    if not (url := object_url(given)) or (bucket := url.split("/")[2]) in log.unseen_buckets:
        return None
    try:
        event = log.note(kind, url)
        if event and not event.seen and finds and finds(url):
            raise Unhashable(f"{url!r} is not there with the default settings for its store")
    except Unhashable as error:
        if "version" not in log.build.ingredients:
            raise Unhashable(
                f"{error}. So a later job could not tell whether what the build read has changed. "
                "Put the store's endpoint and credentials in the environment. Or pass version= "
                "with a value that you change along with those objects."
            ) from error
        log.unseen_buckets.add(bucket)
        return None
    return event and event.seen
