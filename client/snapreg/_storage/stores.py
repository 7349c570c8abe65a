"""fsspec's file systems, made safe to share among threads and alike in what they raise."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import fsspec
from fsspec.utils import tokenize

from snapreg.errors import Error, InvalidArgument

# Stores of objects: they have no directories, and one request lists all under a prefix. Each has
# several schemes, whose order differs between releases of its library.
OBJECT_STORES = ("s3", "gs", "abfs")

_ANSWERS = (FileNotFoundError, FileExistsError, PermissionError, NotADirectoryError, Error)


class Store:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        parts = urlsplit(url)
        try:
            self._kind = fsspec.get_filesystem_class(parts.scheme)
        except (ImportError, ValueError) as error:
            cure = "install snapreg with the extra `s3`" if parts.scheme in ("s3", "s3a") else error
            raise InvalidArgument(f"root: cannot open {parts.scheme}:// URLs: {cure}") from error
        schemes = self._kind.protocol
        schemes = [schemes] if isinstance(schemes, str) else list(schemes)
        self.scheme: str = next((s for s in OBJECT_STORES if s in schemes), schemes[0])
        self.has_directories = self.scheme not in OBJECT_STORES
        self._options = {**self._kind._get_kwargs_from_urls(url), **options}
        if self.scheme == "s3":  # or one thread's listing would answer another's question
            self._options["use_listings_cache"] = False
        self._token = tokenize(self.scheme, self._options)
        self._password = parts.password

    def path_of(self, url: str) -> str:
        return str(self._kind._strip_protocol(url)).rstrip("/")

    def do[T](self, request: Callable[[Any], T]) -> T:
        """Calls `request` with the file system, perhaps twice."""
        try:
            if self._kind.async_impl:  # these take calls from any thread, and retry by themselves
                return _fresh(self._kind(**self._options), request)
            return self._in_turn(request)
        except OSError, Error:
            raise
        except Exception as error:  # gcsfs, adlfs, botocore and paramiko have classes of their own
            text = f"{type(error).__name__}: {error}"
            raise OSError(
                text.replace(self._password, "...") if self._password else text
            ) from error

    def _in_turn[T](self, request: Callable[[Any], T]) -> T:
        """SFTP and its like have one connection, which two threads would garble."""
        shared = _connections.setdefault((os.getpid(), self._token), _Connection())
        with shared.lock:
            if shared.filesystem is not None:
                try:
                    return _fresh(shared.filesystem, request)
                except _ANSWERS:
                    raise
                except Exception:  # it may only have been closed while a long build ran
                    pass
                except BaseException:  # Ctrl-C leaves an answer unread
                    shared.filesystem = None
                    raise
            shared.filesystem = self._kind(**self._options, skip_instance_cache=True)
            return _fresh(shared.filesystem, request)


def dated(filesystem: Any, info: dict[str, Any]) -> dict[str, Any]:
    """memory:// lists only when a file was created, which a rewrite leaves as it is."""
    if filesystem.protocol == "memory" and info["type"] == "file":
        with suppress(FileNotFoundError):  # or a whole listing would pass for missing
            return {**info, "modify": filesystem.modified(info["name"])}
    return info


class _Connection:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.filesystem: Any = None


_connections: dict[tuple[int, str], _Connection] = {}


def _fresh[T](filesystem: Any, request: Callable[[Any], T]) -> T:
    filesystem.invalidate_cache()  # a cached listing would hide other jobs' changes
    return request(filesystem)
