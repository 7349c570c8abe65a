"""Cuts a list of inputs into parts, by the inputs' names alone."""

import dataclasses
import heapq
import json
import os
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import xxhash

from snapreg._keys.sources import Content

MOST_PARTS = 2048


def cut(inputs: Iterable[Any], most: int = MOST_PARTS) -> list[range]:
    """The indexes of each part's inputs. Up to `most` inputs get a part each.

    In a longer list, parts start at the inputs whose names have the lowest hashes. So one more
    input changes the part that it falls in, and seldom two or three, wherever it is put.
    """
    hashes = []
    repeats: dict[int, int] = {}
    for value in inputs:
        name = _name(value).encode(errors="surrogatepass")
        first = xxhash.xxh3_64_intdigest(name)
        repeats[first] = seen = repeats.get(first, -1) + 1
        hashes.append(xxhash.xxh3_64_intdigest(name, seen) if seen else first)
    if not hashes:
        return []
    starts = heapq.nsmallest(most - 1, range(1, len(hashes)), key=hashes.__getitem__)
    return [range(*ends) for ends in pairwise([0, *sorted(starts), len(hashes)])]


def _name(value: Any) -> str:
    """The same in every process. It need not be unique, and reads no file."""
    if isinstance(value, str | int | bytes):
        return str(value) if not isinstance(value, bytes) else value[:4096].hex()
    if isinstance(value, os.PathLike):
        return value.name if isinstance(value, Content) else str(value)
    if isinstance(value, dict):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        items = (item for item in value[:16] if isinstance(item, str | int | bytes | os.PathLike))
        return json.dumps([*map(_name, items)])
    return type(value).__name__
