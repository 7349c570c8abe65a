"""Reports the calls for which Python has no audit event, by wrapping them."""

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

Report = Callable[[str, tuple[Any, ...], FrameType], None]

# By the id of each wrapper, so that code which imported the original keeps its key.
ORIGINALS: dict[int, object] = {}


def install(report: Report) -> None:
    """Permanent, like an audit hook. Each wrapper reports its call, and changes nothing."""

    def wrapped(event: str, function: Any, name: str, index: int = 0) -> Any:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            report(event, args[index : index + 1] or (kwargs.get(name),), sys._getframe(1))
            return function(*args, **kwargs)

        ORIGINALS[id(wrapper)] = function
        return wrapper

    for name in ("stat", "readlink"):
        original = getattr(os, name)
        wrapper = wrapped(f"os.{name}", original, "path")
        wrapper.__module__ = "os"  # where pickle finds it
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in supported:
                supported.add(wrapper)
        setattr(os, name, wrapper)
    # pyarrow and pandas pass each path through this before native code opens it.
    os.path.expanduser = wrapped("os.path.expanduser", os.path.expanduser, "path")
    environ: Any = type(os.environ)
    environ.__getitem__ = wrapped("os.environ", environ.__getitem__, "key", 1)
