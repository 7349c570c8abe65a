"""The files that a graph reads, named as TensorFlow names them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import tensorflow as tf

from snapreg._common.parallel import each
from snapreg._keys.contents import outwait
from snapreg._keys.sources import Found, scan_path
from snapreg._storage.paths import absolute, is_remote
from snapreg.errors import Unhashable
from snapreg.tf._hashing import ops
from snapreg.tf._hashing.paths import ReadPaths

KINDS_OF_READERS = ops.FILE_READERS, ops.DIRECTORY_READERS, ops.PATTERN_READERS
FILE_URL = re.compile("^file://[^/]*")  # TensorFlow ignores the host
_REQUESTS_AT_ONCE = 32


@dataclass(frozen=True)
class GraphFiles:
    """Unlike a named source, a path here may be absent: a pipeline can skip it, or its error."""

    files: list[str]
    directories: list[str]
    patterns: list[str]

    @classmethod
    def of(cls, paths: ReadPaths) -> GraphFiles:
        return cls(*map(paths.given_to, KINDS_OF_READERS))

    def scan(self) -> Iterator[Found]:
        try:
            paths = self.files + tf.io.gfile.glob(self.patterns)
            paths += [path for directory in self.directories for path in _walk(directory)]
            for path in paths:
                if not is_remote(path):
                    yield from scan_path(path, absolute(FILE_URL.sub("", path)))
            urls = [path for path in paths if is_remote(path)]
            yield from filter(None, each(_find_url, urls, _REQUESTS_AT_ONCE))
        except tf.errors.OpError as error:
            raise Unhashable(f"Cannot examine an input: {error.message}") from error


def _walk(directory: str) -> list[str]:
    if not is_remote(directory):
        return [directory]
    listing = tf.io.gfile.walk(directory, onerror=_raise)
    return [tf.io.gfile.join(parent, name) for parent, _, names in listing for name in names]


def _raise(error: Exception) -> None:
    raise error


def _find_url(url: str) -> Found | None:
    try:
        info = tf.io.gfile.stat(url)
    except tf.errors.NotFoundError:
        return None
    if not info.mtime_nsec and not info.is_directory:
        raise Unhashable(
            f"The input {url!r} has no modification time, so a change would go unseen. "
            "Copy it to storage that has one."
        )
    outwait([info.mtime_nsec])
    return Found(url, url, f"{info.length} {info.mtime_nsec}")
