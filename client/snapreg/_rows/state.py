"""Refuses a function that carries state from one input to the next.

Any job may get any input. So with a counter or a random generator, two jobs' parts would repeat
each other's numbers, and a part would not be what its key says.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

from snapreg._common.misses import differing
from snapreg._datasets import retirement, volumes
from snapreg._keys.keys import Key
from snapreg._keys.making import CallKeys
from snapreg._rows.inputs import name_of
from snapreg._rows.writing import FORMAT
from snapreg._rpc.client import RegistryClient
from snapreg._storage.base import Root
from snapreg.errors import Error, InputsChanged

_CHEAP_SECONDS = 0.002  # of CPU; such a check is made after every part
_WORK_PER_CHECK = 10  # a dearer one waits until the builds have taken this many times as long


class StateCheck:
    """Makes the function's key again after a part is built, and before it is finalized."""

    def __init__(
        self, keys: CallKeys, walk_again: Callable[[], CallKeys], *, thrifty: bool
    ) -> None:
        """If `thrifty`, dear checks are spaced out, and the caller must `settle` at the end."""
        self._keys, self._walk_again, self._thrifty = keys, walk_again, thrifty
        self._first = keys.of_function().ingredients
        self._witness: tuple[Sequence[Any], Key] | None = None
        self._unchecked: list[Key] = []
        self._due = 0.0

    def watch(self, inputs: Sequence[Any], key: Key) -> None:
        """Takes a part whose turn is yet to come. It shows a change in what all inputs share."""
        self._witness = inputs, key

    def after(self, key: Key) -> None:
        """Takes the key of the part that has just been built."""
        if self._witness and self._witness[1] == key:
            self._witness = None  # a function may use up its own input
        if time.monotonic() < self._due:
            self._unchecked.append(key)
            return
        started = time.thread_time()
        self._check()
        self._unchecked.clear()
        if self._thrifty and (cost := time.thread_time() - started) > _CHEAP_SECONDS:
            self._due = time.monotonic() + _WORK_PER_CHECK * cost

    def settle(self, registry: RegistryClient, root: Root) -> None:
        """Makes the check that is owed. If that fails, it retires the parts that went unchecked."""
        try:
            if self._unchecked:
                self._check()
        except Error:
            volume = volumes.current(root) or ""
            for key in self._unchecked:
                if part := registry.lookup(key, volume=volume):
                    retirement.invalidate(registry, part.id, "its function carried state", root)
            raise

    def check_inputs(self, inputs: Sequence[Any], key: Key) -> None:
        if self._keys.of_each(inputs, FORMAT) != key:
            raise InputsChanged(
                f"The input {name_of(inputs[0], len(inputs) - 1)} changed while the rows were "
                "being built. Leave the inputs and the working directory as they are until then, "
                "and let no inputs share a counter or a random generator."
            )

    def _check(self) -> None:
        now = self._walk_again().of_function().ingredients
        # A global generator that nobody seeded can look seeded after a great many draws.
        now = {n: d for n, d in now.items() if n in self._first or not n.startswith("seed ")}
        if now != self._first:
            raise InputsChanged(
                "What the function uses changed while its rows were being built: "
                f"{differing(now, self._first)}. Any job may get any input, so nothing may carry "
                "over from one to the next: seed a random generator from the input. If it does "
                "not decide the data, as a cache does not, put its name in ignore=."
            )
        if self._witness:
            self.check_inputs(*self._witness)
