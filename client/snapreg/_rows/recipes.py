"""What builds each part of some rows, here or in an executor's worker."""

import functools
import pickle
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from snapreg._datasets.building import Recipe
from snapreg._datasets.directory import Directory
from snapreg._keys.keys import Key
from snapreg._keys.making import CallKeys, Ignore
from snapreg._keys.sources import Sources
from snapreg._rows import fields, files
from snapreg._rows.inputs import name_of
from snapreg._rows.state import StateCheck
from snapreg._rows.writing import FORMAT, Writer
from snapreg._storage.base import Root
from snapreg.errors import InvalidArgument, Unstorable
from snapreg.v1.resources_pb2 import Snapshot


@dataclass(frozen=True)
class Call:
    """A function, what else its key is made from, and whether to build it again."""

    function: Callable[[Any], Any]
    sources: Sources
    version: object
    ignore: Ignore
    memo: str | None
    rebuild: bool

    def keys(self) -> CallKeys:
        return CallKeys(
            self.function,
            sources=self.sources,
            version=self.version,
            ignore=self.ignore,
            memo=self.memo,
        )


class Recipes:
    def __init__(self, call: Call, *, stream: bool = False, in_worker: bool = False) -> None:
        """Under a `stream` the caller runs on, and may change the inputs too."""
        self._call, self._keys, self._stream = call, call.keys(), stream
        self.state = StateCheck(self._keys, call.keys, thrifty=not (stream or in_worker))

    def of(self, inputs: Sequence[Any], *, is_last: bool = False) -> Recipe:
        key = self._keys.of_each(inputs, FORMAT)
        if is_last:
            self.state.watch(inputs, key)
        describe = functools.partial(self._describe, inputs, key)
        return Recipe(
            key,
            functools.partial(self._write, inputs),
            describe=describe,
            rebuild=self._call.rebuild,
        )

    def _write(self, inputs: Sequence[Any], directory: str) -> int:
        with closing(Writer(directory)) as writer:
            value = None
            try:
                for value in inputs:
                    # A function may add to a dict and return it, which is no change of input.
                    given = value.copy() if type(value) is dict else value
                    writer.add(_items(self._call.function(given)))
                writer.flush()
            except fields.Mismatch as mismatch:
                raise _unstorable(value, mismatch) from None
            except Exception as error:
                error.add_note(f"This happened on the input {name_of(value)}.")
                raise
        return writer.rows

    def _describe(self, inputs: Sequence[Any], key: Key, rows: int) -> Snapshot:
        self.state.after(key)
        if self._stream:
            self.state.check_inputs(inputs, key)
        part = Snapshot(format=FORMAT)
        part.record.num_elements = rows
        return part


def portable(call: Call) -> Callable[[Sequence[Any]], Callable[[], Recipe]]:
    """By value, so that a worker can run a lambda, or a function of a script or a notebook."""
    import cloudpickle

    try:
        data = cloudpickle.dumps((call, secrets.token_hex(8)))
    except (pickle.PicklingError, TypeError) as error:
        raise InvalidArgument(f"executor: the function cannot be sent to it: {error}") from error
    return lambda inputs: functools.partial(_recipe, data, cloudpickle.dumps(inputs))


def _recipe(call: bytes, inputs: bytes) -> Recipe:
    return _recipes(call).of(pickle.loads(inputs))


@functools.lru_cache(maxsize=1)  # a worker walks the function once for all its parts
def _recipes(call: bytes) -> Recipes:
    return Recipes(pickle.loads(call)[0], in_worker=True)


class SchemaCheck:
    """Takes the parts in order, and raises at the first that does not fit those before it."""

    def __init__(self, root: Root, inputs_of: Callable[[int], Sequence[Any]]) -> None:
        self._root, self._inputs_of = root, inputs_of
        self._schema: pa.Schema | None = None

    def __call__(self, index: int, part: Directory) -> None:
        if (schema := files.schema_of(self._root, part.snapshot)) is None:
            return
        try:
            self._schema = fields.unify_schemas(self._schema, schema)
        except fields.Mismatch as mismatch:
            inputs = self._inputs_of(index)
            raise _unstorable(inputs[0], mismatch, len(inputs) - 1) from None


def _items(result: Any) -> Iterable[Any]:
    if isinstance(result, Mapping | pa.RecordBatch | pa.Table):
        return [result]
    if not isinstance(result, Iterable) or hasattr(result, "columns"):  # a DataFrame yields names
        raise fields.Mismatch(f"is of type {type(result).__name__}. Yield dicts, or Arrow batches")
    return result


def _unstorable(value: Any, mismatch: fields.Mismatch, more: int = 0) -> Unstorable:
    return Unstorable(f"In the rows of the input {name_of(value, more)}, {mismatch}.")
