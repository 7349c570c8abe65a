"""Opens a root: the directory or URL under which snapshots are kept."""

import os
import re
from collections.abc import Mapping
from typing import Any

from snapreg._storage.base import Root
from snapreg._storage.local import LocalRoot
from snapreg._storage.paths import StrPath, is_remote, local_path
from snapreg.errors import InvalidArgument

MARKER = ".snapreg-volume"

StorageOptions = Mapping[str, Any] | None

_CHAINED = re.compile(r"(^|://.*)\w*::\w+://|^\w+::")
_MISSPELT = re.compile(r"(s3a?|gc?s|az|abfss?|sftp|hdfs|file):/(?!/)", re.IGNORECASE)


def open_root(root: StrPath, storage_options: StorageOptions = None) -> Root:
    """Does no I/O. `storage_options` go to fsspec, and so do those of a `UPath`."""
    text = str(root) if hasattr(root, "storage_options") else os.fspath(root)
    if not text:
        raise InvalidArgument("root: must not be empty")
    if _CHAINED.search(text):
        raise InvalidArgument(
            "root: a chained URL is not supported, since a cache in it would hide other jobs' "
            "changes. Give the store's own URL; `Directory.local()` keeps a copy on this machine."
        )
    if found := _MISSPELT.match(text):
        raise InvalidArgument(
            f"root: a URL starts with {found[0]}/. Give it as a string, since `Path` drops a slash."
        )
    if not is_remote(text):
        return LocalRoot(local_path(text))
    from snapreg._storage.remote import RemoteRoot  # fsspec is slow to import

    return RemoteRoot(text, {**getattr(root, "storage_options", {}), **(storage_options or {})})
