"""The inputs of `rows`: listing them, and naming one in an error."""

import os
import reprlib
from collections.abc import Iterable
from typing import Any

from snapreg._keys.digests import digest_text
from snapreg._keys.making import Ignore, start_walk
from snapreg.errors import InvalidArgument

# An iterator that refills a buffer does so throughout, so the first inputs and a few more show it.
_FIRST, _THEN_EVERY = 64, 1009


def listed[T](inputs: Iterable[T], version: object, ignore: Ignore) -> list[T]:
    """Copies none of them, since they may be large or share what is."""
    if isinstance(inputs, str | bytes | os.PathLike):
        raise InvalidArgument("inputs: takes a list. For one input, write [input].")
    if isinstance(inputs, set | frozenset):
        raise InvalidArgument("inputs: a set has another order in each job. Use sorted(inputs).")
    if type(inputs) in (list, tuple, range):
        return list(inputs)
    walk = start_walk(version, ignore)

    def digest(value: T) -> str:
        walk.start_over()
        return digest_text(walk.spell(value, "the inputs"))

    values, as_yielded = [], {}
    for index, value in enumerate(inputs):
        values.append(value)
        if index < _FIRST or index % _THEN_EVERY == 0:
            as_yielded[index] = digest(value)
    for index, then in as_yielded.items():
        if digest(values[index]) != then:
            raise InvalidArgument(
                f"inputs: number {index:,} changed after it was yielded, as when one list, dict or "
                "array is filled again. Yield a new one each time, or a copy."
            )
    return values


def name_of(value: Any, more: int = 0) -> str:
    """`more` is how many inputs after it are meant too."""
    short = reprlib.Repr(maxstring=300, maxother=300)
    return short.repr(value) + (f" and the {more:,} after it" if more else "")
