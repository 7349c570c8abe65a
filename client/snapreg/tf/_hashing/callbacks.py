"""The Python callbacks of a graph, each keyed by the code and values that it reaches."""

from snapreg._keys.digests import digest_json
from snapreg._keys.keys import Key
from snapreg._keys.making import CallKeys, Ignore
from snapreg.errors import Unhashable
from snapreg.tf import _private as private
from snapreg.tf._hashing import ops
from snapreg.tf._hashing.graph import Graph


class Callbacks:
    """Walks each function once, however many graphs call it. Use it before any of them runs."""

    def __init__(self, version: object, ignore: Ignore, memo: str | None = None) -> None:
        self._version, self._ignore, self._memo = version, ignore, memo
        self._walked: dict[int, tuple[object, Key]] = {}

    def keys(self, graph: Graph) -> dict[bytes, Key]:
        """By the token that stands for each callback in the graph."""
        tokens = {node.attr("token").s for node in graph.nodes() if node.op in ops.PYTHON_CALLBACKS}
        return {token: self._key(private.callback(token)) for token in tokens if token}

    def _key(self, function: object) -> Key:
        if not callable(function):
            raise Unhashable("Cannot hash the pipeline: it calls Python in another process.")
        if id(function) not in self._walked:
            keys = CallKeys(function, version=self._version, ignore=self._ignore, memo=self._memo)
            self._walked[id(function)] = function, keys.of_function()
        return self._walked[id(function)][1]


def callback_digests(keys: dict[bytes, Key]) -> dict[bytes, str]:
    """What stands for each token in the graph's digest. The version is an ingredient apart."""
    digests = {
        token: digest_json(sorted(item for item in key.ingredients.items() if item[0] != "version"))
        for token, key in keys.items()
    }
    return digests | {b"": ""}  # a GeneratorDataset has no token of its own


def callback_ingredients(keys: dict[bytes, Key]) -> dict[str, str]:
    """Those of all callbacks, so that a miss can name the function or variable."""
    digests: dict[str, set[str]] = {}
    for key in keys.values():
        for name, digest in key.ingredients.items():
            digests.setdefault(name, set()).add(digest)
    return {name: digest_json(sorted(found)) for name, found in digests.items()}
