"""Writes out the files that a build has left open, which would otherwise be stored short."""

import gc
import io
import os
from contextlib import suppress


def flush_within(directory: str) -> None:
    if not _descriptors_within(directory):
        return
    gc.collect()  # which closes those that only a cycle holds
    descriptors = _descriptors_within(directory)
    for file in gc.get_objects():
        if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(ValueError, AttributeError):  # it is closed, or has no descriptor
                if file.fileno() in descriptors:
                    file.flush()


def _descriptors_within(directory: str) -> set[int]:
    top, found = f"{os.path.realpath(directory)}/", set()
    with suppress(FileNotFoundError):  # only Linux lists them
        for name in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                if os.readlink(f"/proc/self/fd/{name}").startswith(top):
                    found.add(int(name))
    return found
