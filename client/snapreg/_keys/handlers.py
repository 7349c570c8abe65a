"""What each of Python's audit events says that a build has read or made.

A handler takes the log, the module that made the call, the standard functions that it went
through, and the event's arguments.
"""

import functools
import glob
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from snapreg._keys import commands, objects
from snapreg._keys.files import READ_EVENT
from snapreg._keys.libraries import library_of
from snapreg._keys.log import Log
from snapreg._keys.looking import matches_of
from snapreg._keys.sources import DATABASES, URL_EVENT
from snapreg._storage.paths import absolute
from snapreg._storage.sealed import holding
from snapreg._storage.versions import object_url
from snapreg.errors import Misuse

_PRESENCE = ("exists", "isfile", "isdir", "is_file", "is_dir")
_READ_ONE_VARIABLE = ("", "get", "getenv", "__contains__", "expandvars")
_FILL_IN_VARIABLES = ("string", "omegaconf", "jinja2")  # those that the user's text names
_WRITES = re.compile(r"[Ww]rite|to_(parquet|feather|orc|hdf|csv|json|pickle|excel|xml|stata)")
_LETTER_OR_SET = re.compile(r"[^\W\d_]|\[!?.[^]]*]")
# They make calls that the user's code handed them, as in `pool.map(os.system, commands)`.
_RUNNERS = {
    *("concurrent.futures.thread", "concurrent.futures.process", "threading", "joblib.parallel"),
    *("multiprocessing.pool", "multiprocess.pool", "asyncio.unix_events"),
}


@functools.cache
def _is_users(module: str) -> bool:
    return bool(module) and library_of(module) is None


def _acts_for_user(caller: str) -> bool:
    return caller in _RUNNERS or _is_users(caller)


def _text(value: Any) -> str:
    """Raises ValueError for a descriptor, or for what the call itself is about to refuse."""
    try:
        return os.fsdecode(value)
    except TypeError as error:
        raise ValueError(error) from None


def _called(helpers: list[str]) -> str:
    """The standard function that the caller itself called, if it went through any."""
    return helpers[-1].rpartition(".")[2] if helpers else ""


def _is_import(caller: str) -> bool:
    return caller.startswith(
        ("importlib._", "_frozen_", "importlib.metadata", "importlib_metadata")
    )


def _is_source(path: str) -> bool:
    """Warnings and tracebacks read these through linecache, but a build may read data with it."""
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    return path == main or path.endswith((".py", ".pyx", ".pxi"))


def _on_open(log: Log, caller: str, helpers: list[str], path: Any, _: Any, flags: int) -> None:
    if isinstance(path, int) or any("rmtree" in h for h in helpers):
        return
    path, access = _text(path), flags & os.O_ACCMODE
    if os.path.isdir(path) or (caller == "linecache" and _is_source(path)):
        return
    if _is_import(caller):  # of a module that the key did not reach
        if access != os.O_RDONLY or "-info/" in path:
            return
        path = importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
        if path in log.build.modules:
            return
    if flags & os.O_TRUNC or (flags & os.O_CREAT and not os.path.exists(path)):
        log.note("made file", path)
    elif access == os.O_WRONLY:
        log.note("appended", path)
    elif access == os.O_RDONLY or os.path.getsize(path):  # an empty one is a lock
        log.note("file", path)


def _on_listing(log: Log, caller: str, helpers: list[str], path: Any) -> None:
    if isinstance(path, int) or _is_import(caller) or any("glob" in h for h in helpers):
        return
    log.note("listing", _text("." if path is None else path))


def _on_glob(
    log: Log, caller: str, _: list[str], pattern: Any, __: Any, root: Any, ___: Any
) -> None:
    _note_pattern(log, _text(root or ""), _text(pattern), _acts_for_user(caller))


def _on_path_glob(log: Log, caller: str, _: list[str], path: Any, pattern: Any) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    call = next((frame for frame in frames if frame.f_code is Path.glob.__code__), None)
    if call and call.f_locals["case_sensitive"] is False:  # the event does not say
        pattern = _LETTER_OR_SET.sub(_in_either_case, str(pattern))
    _note_pattern(log, str(path), str(pattern), _acts_for_user(caller))


def _in_either_case(found: re.Match[str]) -> str:
    return f"[{found[0]}{found[0].swapcase()}]" if len(found[0]) == 1 else "?"


def _note_pattern(log: Log, directory: str, pattern: str, with_files: bool) -> None:
    """`with_files` notes each match too, since native code or a copy may read it unseen."""
    pattern = os.path.join(glob.escape(directory), pattern)
    log.note("pattern", pattern)
    for match in matches_of(pattern) if with_files else ():
        log.note("possible file", match)


def _on_stat(log: Log, caller: str, helpers: list[str], path: Any) -> None:
    if _acts_for_user(caller):  # a library also looks at its locks, logs and caches
        if _called(helpers) in _PRESENCE:
            log.note("path", _text(path))
        elif _called(helpers) in ("", "stat", "getsize"):
            log.note("size", _text(path))


def _on_expansion(log: Log, caller: str, helpers: list[str], path: Any) -> None:
    reads_tables = caller.startswith(("pyarrow.", "pandas.io.")) and not _is_writing_a_table()
    if helpers or not (reads_tables or _acts_for_user(caller)):
        return
    path = os.path.expanduser(_text(path))
    if object_url(path):
        if reads_tables:
            objects.on_url(log, caller, helpers, path)
    elif not os.path.isdir(path):
        log.note("possible file", path)
    elif reads_tables:
        _note_pattern(log, path, "**", with_files=True)


def _is_writing_a_table() -> bool:
    return any(
        str(frame.f_globals.get("__name__")).startswith(("pyarrow.", "pandas."))
        and _WRITES.search(frame.f_code.co_qualname)
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _on_variable(log: Log, caller: str, helpers: list[str], name: Any) -> None:
    if _called(helpers) in _READ_ONE_VARIABLE and (
        _is_users(caller) or caller.partition(".")[0] in _FILL_IN_VARIABLES
    ):
        log.note("environment", _text(name))


def _on_command(log: Log, caller: str, _: list[str], command: Any, directory: Any = None) -> None:
    if not _acts_for_user(caller):
        return
    given = [command] if isinstance(command, str | bytes | os.PathLike) else command
    directory = _text(directory or "")
    arguments = [*map(_text, given)]
    for name in commands.variables_of(arguments):
        log.note("environment", name)
    for word in commands.words_of(arguments):
        if os.path.isfile(path := os.path.join(directory, word)):
            if not (os.path.isabs(word) and os.access(path, os.X_OK)):
                log.note("possible file", path)
            if path.endswith(DATABASES):
                log.note("commits", path)
        elif not log.has_made(path) and (pattern := commands.pattern_for(word, directory)):
            _note_tree(log, pattern)


def _note_tree(log: Log, pattern: str) -> None:
    """All that lies under a pattern's matches."""
    if held := holding(absolute(pattern)):  # it counts by its id, and so need not be searched
        log.note("listing", held.top)
    else:
        _note_pattern(log, "", os.path.join(pattern, "**"), with_files=True)


def _on_popen(log: Log, caller: str, helpers: list[str], _: Any, *arguments: Any) -> None:
    command, directory, _environment = arguments
    _on_command(log, caller, helpers, command, directory)


def _on_unpickling(log: Log, caller: str, _: list[str], module: str, name: str) -> None:
    """A pickle holds only the name of a class, whose methods may have been edited."""
    if name == "__dict__" and caller.startswith("multiprocess."):
        return  # the globals of a function that the build sent to a worker, as `datasets` does
    known, module = log.build.ingredients, module.replace("__mp_main__", "__main__")
    if _is_users(module) and not (f"class {module}.{name}" in known or f"function {name}" in known):
        log.note("code", f"{module}:{name}")


def _on_mkdir(log: Log, _: str, __: list[str], path: Any, *___: Any) -> None:
    if not os.path.lexists(_text(path)):
        log.note("made directory", _text(path))


def _on_rename(log: Log, _: str, __: list[str], source: Any, target: Any, *___: Any) -> None:
    source, target = _text(source), _text(target)
    if log.has_made(target) and log.predates(source):
        raise Misuse(
            f"The build tried to move {source!r}, which it did not make, into a directory of its "
            "own. A failed build or `snapreg gc` would then delete the only copy. Copy it instead."
        )
    log.note("made directory" if os.path.isdir(source) else "made file", target)


def _on_link(log: Log, _: str, __: list[str], source: Any, *___: Any) -> None:
    if os.path.isfile(source):
        log.note("file", _text(source))


def _on_symlink(log: Log, caller: str, helpers: list[str], source: Any, link: Any, _: Any) -> None:
    """The snapshot gets a copy of whatever a link in its directory leads to."""
    if not os.path.lexists(link := _text(link)):
        log.note("new link", link)
    if log.is_output(link):
        source = absolute(os.path.join(os.path.dirname(link), _text(source)))
        if os.path.isdir(source):
            _note_tree(log, glob.escape(source))
    _on_link(log, caller, helpers, source)


def _on_readlink(log: Log, caller: str, _: list[str], path: Any) -> None:
    """After `Path.resolve()`, the files are opened by a name that no longer follows the link."""
    if _acts_for_user(caller):
        log.note("link", _text(path))


def _on_database(log: Log, _: str, __: list[str], name: Any) -> None:
    path = _text(name)
    path = unquote(urlsplit(path).path) if path.startswith("file:") else path
    if os.path.isfile(path):
        log.note("file", path)
        log.note("commits", path)
    elif path not in ("", ":memory:"):
        log.note("made file", path)


def _on_inputs(log: Log, _: str, __: list[str], kind: str, locations: Any) -> None:
    for location in locations:
        log.note(kind, location)


HANDLERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.listdir": _on_listing,
    "os.scandir": _on_listing,
    "glob.glob/2": _on_glob,
    "pathlib.Path.glob": _on_path_glob,  # rglob calls it too
    "os.stat": _on_stat,
    "os.path.expanduser": _on_expansion,
    "os.environ": _on_variable,
    "os.system": _on_command,
    "subprocess.Popen": _on_popen,
    "pickle.find_class": _on_unpickling,
    "os.mkdir": _on_mkdir,
    "os.rename": _on_rename,
    "os.link": _on_link,
    "os.readlink": _on_readlink,
    "os.symlink": _on_symlink,
    "sqlite3.connect": _on_database,
    objects.EVENT: objects.on_call,
    READ_EVENT: _on_inputs,
    URL_EVENT: objects.on_url,
}
