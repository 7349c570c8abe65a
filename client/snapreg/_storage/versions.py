"""The versions of objects behind a URL, as their store reports them."""

import datetime
import glob
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from snapreg._storage.roots import MARKER
from snapreg.errors import InvalidArgument, Unhashable

# What fsspec's file systems call a tag that follows the contents, and else a time.
_TAGS = ("ETag", "etag", "md5Hash", "blob_id", "sha")
_TIMES = ("mtime", "LastModified", "last_modified", "Last-Modified", "updated", "modify")
_WEB = ("http", "https")
_DEEPEST = 40
_OBJECT_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "abfs": "abfs", "az": "abfs"}
PREFIX = "directory"  # the version of a name that only has objects under it


class Version(NamedTuple):
    tag: str
    mtime: int  # in ns, where the tag is only a time; else 0


def is_store(url: str) -> bool:
    """Whether a URL names files. Those of the web and of databases mostly do not."""
    from fsspec import available_protocols  # slow to import

    scheme, _, rest = url.partition("://")
    return bool(rest) and scheme not in _WEB and scheme in available_protocols()


def versions(url: str) -> dict[str, Version]:
    """Of an object, all under a prefix, or the matches of a pattern. Empty if there is none."""
    from snapreg._storage.stores import dated

    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    shown = url.replace(parts.netloc, host, 1) if parts.password else url
    found = {}
    with _opened(url, shown) as store, suppress(FileNotFoundError):
        if parts.scheme in _WEB:
            found = {shown: store.do(lambda filesystem: _page(filesystem, url, shown))}
        else:
            path = store.path_of(url)
            files = store.do(lambda fs: [(n, dated(fs, info)) for n, info in _matches(fs, path)])
            found = {f"{store.scheme}://{host}:{name}": info for name, info in files}
    return {name: _version(info, shown) for name, info in found.items()}


def object_url(url: str) -> str | None:
    """In one spelling, if it lies in a store of objects."""
    scheme, _, path = url.partition("://")
    scheme = _OBJECT_SCHEMES.get(scheme, "")
    return f"{scheme}://{path.rstrip('/')}" if scheme else None


def object_version(url: str) -> str | None:
    """Of the one object of that name, even if it looks like a pattern."""
    with _opened(url) as store, suppress(FileNotFoundError):
        return _tag(store.do(lambda filesystem: filesystem.info(url)), url)
    return None


def object_versions(pattern: str) -> dict[str, str]:
    with _opened(pattern) as store, suppress(FileNotFoundError):
        found = store.do(lambda filesystem: filesystem.glob(pattern, detail=True))
        return {f"{store.scheme}://{name}": _tag(found[name], pattern) for name in sorted(found)}
    return {}


def _tag(info: dict[str, Any], shown: str) -> str:
    return PREFIX if info["type"] == "directory" else _version(info, shown).tag


@contextmanager
def _opened(url: str, shown: str = "") -> Iterator[Any]:
    from snapreg._storage.stores import Store

    try:
        yield Store(url, {})
    except (OSError, InvalidArgument) as error:
        problem = str(error).removeprefix("root: ")
        raise Unhashable(f"Cannot open the source {shown or url!r}: {problem}") from error


def _page(filesystem: Any, path: str, shown: str) -> dict[str, Any]:
    info: dict[str, Any] = filesystem.info(path)
    if path.endswith("/") or str(info.get("url")).endswith("/"):
        raise Unhashable(
            f"The source {shown!r} is a directory on the web, which cannot be listed reliably. "
            "Name each of its files."
        )
    return info


def _matches(filesystem: Any, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    from fsspec.utils import glob_translate

    found = list(_files(filesystem, path, 0))
    if found or not glob.has_magic(path):
        return iter(found)
    # fsspec's own glob leaves out the directories that it fails to list.
    steps = path.split("/")
    fixed = next(index for index, step in enumerate(steps) if glob.has_magic(step))
    pattern = re.compile(glob_translate(path).removesuffix(r"\Z").removesuffix(r"\z") + r"(/|\Z)")
    files = _files(filesystem, "/".join(steps[:fixed]), 0)
    return ((name, info) for name, info in files if pattern.match(name))


def _files(filesystem: Any, path: str, depth: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """A name may be an object and a prefix at once, and a listing does not follow links."""
    if depth > _DEEPEST:
        raise OSError(f"the links under {path!r} go round in a circle")
    try:
        info = filesystem.info(path)
    except FileNotFoundError:
        return
    if info["type"] != "directory":
        yield path, info
    filesystem.invalidate_cache()
    try:
        listed = filesystem.ls(f"{path}/", detail=True)
    except OSError:
        if info["type"] == "directory":
            raise
        return
    entries = [(entry["name"].rstrip("/"), entry) for entry in listed]
    entries = [(name, entry) for name, entry in entries if name.startswith(f"{path}/")]
    if any(posixpath.basename(name) == MARKER for name, _ in entries):
        return
    for name, entry in entries:
        if entry["type"] == "file" and not entry.get("islink"):
            yield name, entry
        else:
            yield from _files(filesystem, name, depth + 1)


def _version(info: dict[str, Any], shown: str) -> Version:
    for field in (*_TAGS, *_TIMES):
        if value := info.get(field):
            seconds = value.timestamp() if isinstance(value, datetime.datetime) else value
            is_time = field == "mtime" and isinstance(seconds, int | float)
            return Version(f"{info['size']} {value}", int(seconds * 10**6) * 1000 if is_time else 0)
    raise Unhashable(
        f"The source {shown!r} has no modification time, so a change would go unseen. "
        "Copy it to storage that has one."
    )
