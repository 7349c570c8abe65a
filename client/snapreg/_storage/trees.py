"""Lists and prunes the directories under a root, never through a link."""

import errno
import glob
import os
from collections.abc import Collection
from contextlib import suppress

from snapreg._storage.paths import StrPath
from snapreg._storage.roots import RemoteRoot, Root, open_root


def resolve(path: StrPath) -> Root:
    """A directory under its real name, so that two ways to spell it compare equal."""
    root = open_root(path)
    return root if isinstance(root, RemoteRoot) else open_root(os.path.realpath(root.location))


def split(directory: Root) -> tuple[Root, str] | None:
    """Its parent, and its name there. None at the top of a file system or bucket."""
    parent, _, name = directory.location.rpartition("/")
    return (open_root(parent or "/"), name) if name and not parent.endswith(":/") else None


def child(root: Root, path: str) -> Root:
    return open_root(f"{root.location.rstrip('/')}/{path}")


def children(root: Root) -> dict[str, bool]:
    """Each name in it, in order, and whether that is a directory. A link is not."""
    try:
        return dict(sorted(_children(root).items()))
    except FileNotFoundError:  # an object store cannot tell this from being empty
        return {}


def _children(root: Root) -> dict[str, bool]:
    if isinstance(root, RemoteRoot):
        root.filesystem.invalidate_cache()
        prefix = f"{root.path}/"
        return {
            info["name"].removeprefix(prefix).rstrip("/"): info["type"] == "directory"
            for info in root.filesystem.ls(root.path, detail=True)
            if info["name"].startswith(prefix) and info["name"] != prefix
        }
    with os.scandir(root.location) as entries:
        return {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}


def inventory(root: Root, path: str) -> dict[str, int]:
    """The size of each file under a directory. A link counts as a file, of its target's size."""
    if isinstance(root, RemoteRoot):
        return {name: info["size"] for name, info in root.listing(path).items()}
    sizes, pending = {}, [""]
    while pending:
        prefix = pending.pop()
        # A writer or another collection may be removing files meanwhile.
        with suppress(FileNotFoundError), os.scandir(root.locate(f"{path}/{prefix}")) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{prefix}{entry.name}/")
                else:
                    with suppress(FileNotFoundError):
                        info = entry.stat(follow_symlinks=os.path.isfile(entry))
                        sizes[prefix + entry.name] = info.st_size
    return sizes


def prune(root: Root, path: str, names: Collection[str]) -> None:
    """Removes these names of a directory's inventory, then each directory left empty."""
    if isinstance(root, RemoteRoot):
        _prune_remote(root, path, names)
        return
    top = root.locate(path)
    # By descriptor, so that a directory swapped for a link meanwhile leads nowhere.
    with suppress(FileNotFoundError):
        for directory, directories, files, descriptor in os.fwalk(top, topdown=False):
            prefix = f"{directory}/"[len(top) + 1 :]
            for name in [*files, *directories]:
                if prefix + name in names:
                    with suppress(FileNotFoundError):
                        os.unlink(name, dir_fd=descriptor)
            for name in directories:
                _remove_if_empty(name, descriptor)
    _remove_if_empty(top)


def _remove_if_empty(name: str, parent: int | None = None) -> None:
    try:
        os.rmdir(name, dir_fd=parent)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.ENOTDIR, errno.ENOENT):
            raise


def _prune_remote(root: RemoteRoot, path: str, names: Collection[str]) -> None:
    top, filesystem = f"{root.path}/{path}", root.filesystem
    targets = {f"{top}/{name}" for name in names}
    patterns = set(filter(glob.has_magic, targets))  # `rm` would expand them
    for target in patterns:
        filesystem.rm_file(target)
    if plain := targets - patterns:
        filesystem.rm(sorted(plain))
    if not glob.has_magic(top) and not root.listing(path):  # some stores have real directories
        for directory in sorted(filesystem.find(top, withdirs=True), reverse=True):
            with suppress(OSError):
                filesystem.rmdir(directory)
