"""Tells installed libraries, which count by version, from the user's code, which is read."""

import functools
import importlib.util
import os
import sys
import sysconfig
from typing import TYPE_CHECKING, NamedTuple

from snapreg._keys.digests import digest_json

if TYPE_CHECKING:
    from importlib.metadata import Distribution

SITE_DIRECTORIES = ("site-packages", "dist-packages")


class Library(NamedTuple):
    name: str
    version: str


# Python's own modules, and snapreg's: neither adds an ingredient.
STANDARD = Library("", "")


def library_of(module: str | None) -> Library | None:
    """The library that a module belongs to, or None for the user's code. Imports nothing."""
    top = (module or "").partition(".")[0]
    if top == "snapreg" or top in sys.builtin_module_names or top.startswith("_cython_"):
        return STANDARD
    if top in ("", "__main__", "__mp_main__"):
        return None
    # A native type may name a module that does not exist, inside a package that does.
    parts = str(module).split(".")
    for name in (".".join(parts[:length]) for length in range(len(parts), 0, -1)):
        if file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"):
            return _library_at(top, file)
    try:
        spec = importlib.util.find_spec(top)
    except ImportError, ValueError:  # a module that was made by hand
        return None
    if spec is None:
        return None
    if spec.origin == "frozen":
        return STANDARD
    if spec.origin:
        return _library_at(top, spec.origin)
    # A namespace package, such as `google`, is shared by several libraries.
    places = [os.path.join(place, *parts[1:2]) for place in spec.submodule_search_locations or ()]
    return next(filter(None, (_library_at(top, place) for place in places)), None)


@functools.cache
def standard_directory() -> str:
    return os.path.realpath(sysconfig.get_path("stdlib")) + os.sep


@functools.cache
def _library_at(top: str, file: str) -> Library | None:
    parts = file.split(os.sep)
    in_site = any(name in parts for name in SITE_DIRECTORIES)
    if not in_site and os.path.realpath(file).startswith(standard_directory()):
        return STANDARD
    for index in reversed(range(len(parts))):
        if parts[index].partition(".")[0] == top:
            directory, entry = os.sep.join(parts[:index]), "/".join(parts[index : index + 2])
            if library := _installed(directory, top, entry):
                return library
    return None


@functools.cache
def _installed(directory: str, top: str, entry: str) -> Library | None:
    """The distribution in `directory` that installed `entry`. An editable one installed none."""
    from importlib.metadata import distributions

    for named in (top, None):  # most are named after their package, which saves a search
        for distribution in distributions(name=named, path=[directory]):
            if record := distribution.read_text("RECORD"):
                if f"\n{entry}" in f"\n{record}":
                    return _identify(distribution, record)
            elif os.path.basename(directory) in SITE_DIRECTORIES:  # as Debian installs them
                packages = (distribution.read_text("top_level.txt") or "").split()
                if named or top in packages:
                    return _identify(distribution, "")
    return None


def _identify(distribution: Distribution, record: str) -> Library:
    metadata = distribution.metadata
    version = metadata["Version"]
    # What is installed from a directory or a repository changes without a new version.
    if distribution.read_text("direct_url.json"):
        files = [line for line in record.splitlines() if ",sha" in line and line[0] != "."]
        version += digest_json(sorted(line for line in files if ".dist-info/" not in line))
    return Library(metadata["Name"], version)
