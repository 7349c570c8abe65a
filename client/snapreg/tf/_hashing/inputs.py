"""The files that a graph reads, named as TensorFlow names them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import tensorflow as tf

from snapreg._keys.sources import ABSENT, Stamps, outwait, stamp_files
from snapreg._storage.paths import is_remote, local_path, walk
from snapreg.errors import Unhashable

_REQUESTS_AT_ONCE = 32


@dataclass(frozen=True)
class GraphFiles:
    """Unlike a named source, a path here may be absent: a pipeline can skip it, or its error."""

    files: list[str]
    directories: list[str]
    patterns: list[str]

    def scan(self) -> Stamps:
        try:
            paths = self.files + tf.io.gfile.glob(self.patterns)
            paths += [path for directory in self.directories for path in _walk(directory)]
            stamps = stamp_files(local_path(path) for path in paths if not is_remote(path))
            urls = list(filter(is_remote, paths))
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                return stamps | dict(zip(urls, pool.map(_stamp_url, urls), strict=True))
        except tf.errors.OpError as error:
            raise Unhashable(f"Cannot examine an input: {error.message}") from error


def _walk(directory: str) -> list[str]:
    if not is_remote(directory):
        return list(walk(local_path(directory)))
    listing = tf.io.gfile.walk(directory, onerror=_raise)
    return [tf.io.gfile.join(parent, name) for parent, _, names in listing for name in names]


def _raise(error: Exception) -> None:
    raise error


def _stamp_url(url: str) -> str:
    try:
        info = tf.io.gfile.stat(url)
    except tf.errors.NotFoundError:
        return ABSENT
    if not info.mtime_nsec and not info.is_directory:
        raise Unhashable(
            f"The input {url!r} has no modification time, so a change would go unseen. "
            "Copy it to storage that has one."
        )
    outwait([info.mtime_nsec])
    return f"{info.length} {info.mtime_nsec}"
