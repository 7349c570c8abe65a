"""Makes a build's directory stand alone, read-only and durable."""

import os
import stat
from collections import defaultdict

from snapreg._common.parallel import each
from snapreg._storage import checksums
from snapreg._storage.base import LinkPolicy
from snapreg._storage.paths import walk
from snapreg._storage.permissions import fsync, set_mode, where_supported
from snapreg.errors import Unstorable
from snapreg.v1.resources_pb2 import File

_STAMP_BITS = 2**63 - 1


def stamp_of(info: os.stat_result) -> int:
    return info.st_mtime_ns & _STAMP_BITS


def seal(top: str, group: int | None, may_stay: LinkPolicy | None) -> list[File]:
    real_top = _require_directory(top)
    if may_stay:
        _detach(real_top, may_stay)
    directories: list[str] = []
    own: list[str] = []
    for directory, _, names in os.walk(real_top, onerror=_raise):
        set_mode(directory, group)
        directories.append(directory)
        own.extend(f"{directory}/{name}" for name in names)

    def freeze(name: str) -> None:
        info = os.lstat(name)
        if stat.S_ISREG(info.st_mode):  # a link's target is not ours to change
            set_mode(name, group, read_only=True)
            # An edit in the clock tick of the last write would leave the time as it is.
            with where_supported():
                os.utime(name, ns=(info.st_atime_ns, info.st_mtime_ns - 1))
            fsync(name)

    each(freeze, own)
    each(fsync, directories)
    return describe(real_top)


def describe(top: str) -> list[File]:
    """The files that a reader would find, through links too, with their checksums."""

    def described(name: str) -> File:
        try:
            info = os.stat(name)
        except FileNotFoundError:
            raise Unstorable(f"the link {name!r} leads nowhere") from None
        if not stat.S_ISREG(info.st_mode):
            raise Unstorable(f"{name!r} is a pipe, socket or device, which a snapshot cannot hold")
        try:
            file = File(path=name[len(top) + 1 :], size=info.st_size, stamp=stamp_of(info))
        except UnicodeError:
            raise Unstorable(f"the name {name!r} is not UTF-8") from None
        file.checksum = checksums.of_file(name)
        return file

    _require_directory(top)
    return each(described, sorted(walk(top)))


def has_links(top: str) -> bool:
    """Whether a name outside the directory may reach what is in it. True if it cannot be told."""
    try:
        for directory, directories, files in os.walk(top, onerror=_raise):
            for name in (*directories, *files):
                info = os.lstat(f"{directory}/{name}")
                if stat.S_ISLNK(info.st_mode) or (stat.S_ISREG(info.st_mode) and info.st_nlink > 1):
                    return True
    except OSError:
        return True
    return False


def _require_directory(top: str) -> str:
    if os.path.islink(top) or not os.path.isdir(top):
        raise Unstorable(f"the build removed or replaced its directory, {top}")
    return os.path.realpath(top)


def _raise(error: OSError) -> None:
    raise error


def _detach(top: str, may_stay: LinkPolicy) -> None:
    """Replaces with a copy whatever could be changed through a name outside the directory."""
    links, hard_links = [], defaultdict(list)
    set_mode(top, None)
    for directory, directories, files in os.walk(top, onerror=_raise):
        for name in (f"{directory}/{entry}" for entry in (*directories, *files)):
            info = os.lstat(name)
            if stat.S_ISLNK(info.st_mode):
                links.append(name)
            elif stat.S_ISDIR(info.st_mode):
                set_mode(name, None)  # it may be a copy of a read-only one
            elif info.st_nlink > 1:
                hard_links[info.st_dev, info.st_ino, info.st_nlink].append(name)
    for (_, _, count), names in hard_links.items():
        if len(names) < count:
            for name in names:
                _copy_over(name, name)
    for name, target in [(name, os.path.realpath(name)) for name in links]:
        if not os.path.exists(target):
            raise Unstorable(f"the link {name!r} leads nowhere")
        if f"{target}/".startswith(f"{top}/") or may_stay(target):
            # Relative, so that it survives a move of the root.
            os.unlink(name)
            os.symlink(os.path.relpath(target, os.path.dirname(name)), name)
        elif top.startswith(f"{target.rstrip('/')}/"):
            raise Unstorable(f"the link {name!r} leads to a directory that holds this snapshot")
        else:
            _copy_over(name, target)


def _copy_over(name: str, source: str) -> None:
    import shutil  # with the compression modules that it loads, slow to import

    draft = f"{os.path.dirname(name)}/.snapreg-{os.urandom(8).hex()}"
    if os.path.isdir(source):
        os.mkdir(draft)
    for file in list(walk(source)):
        if not os.path.isfile(file):
            raise Unstorable(f"{name!r} leads to {file!r}, which is not a regular file")
        copy = draft + file[len(source) :]
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        shutil.copy(file, copy)
    os.unlink(name)
    os.rename(draft, name)
