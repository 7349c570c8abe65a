"""Puts a pipeline's key together, or refuses to."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.example.example_parser_configuration_pb2 import VarLenFeatureProto

from snapreg._keys.files import InputFiles
from snapreg._keys.keys import Key
from snapreg._keys.making import Ignore, digest_value
from snapreg._keys.sources import Sources, named_sources
from snapreg.errors import InputsChanged, Unhashable
from snapreg.tf._hashing import ops
from snapreg.tf._hashing.blind_spots import blind_spots, changes_resources
from snapreg.tf._hashing.callbacks import Callbacks, callback_digests, callback_ingredients
from snapreg.tf._hashing.digest import graph_digest
from snapreg.tf._hashing.features import read_features
from snapreg.tf._hashing.first_pass import needs_copy, rebuild
from snapreg.tf._hashing.graph import Graph
from snapreg.tf._hashing.inputs import GraphFiles
from snapreg.tf._hashing.paths import ReadPaths
from snapreg.tf._hashing.randomness import refuse_shared_draws


class HashedPipeline:
    """A dataset's `key` and `var_len_features`, from one reading of its graph."""

    def __init__(
        self,
        dataset: tf.data.Dataset,
        *,
        sources: Sources | None = None,
        version: object = None,
        ignore: Ignore = (),
        callbacks: Callbacks | None = None,
        memo: str | None = None,
    ) -> None:
        """The parts of one dataset share `callbacks`, so that each function is walked once."""
        graph = Graph(dataset)
        refuse_shared_draws(graph)
        paths = ReadPaths(graph)
        named = [] if sources is None else named_sources(sources)
        hidden = sorted(set(blind_spots(graph)))
        _refuse(
            hidden=hidden if version is None else [],
            untraced=[] if named else sorted(paths.untraced),
        )
        found = GraphFiles(
            files=paths.given_to(ops.FILE_READERS),
            directories=paths.given_to(ops.DIRECTORY_READERS),
            patterns=paths.given_to(ops.PATTERN_READERS),
        )
        self._dataset, self.graph = dataset, graph
        python = (callbacks or Callbacks(version, ignore)).keys(graph)
        self._has_hidden_state, self._started = bool(hidden or python), False
        self._callbacks = callback_digests(python)  # only once: running them may change their state
        self._digest = graph_digest(graph, self._callbacks)
        # A resource that is written to cannot be expected to stay the same. `version` vouches.
        self._read_only = not changes_resources(graph)
        self._needs_copy = needs_copy(graph, read_only=self._read_only)
        watch = self._read_only and any(n.op in ops.MUTABLE_RESOURCES for n in graph.main.nodes)
        ingredients = callback_ingredients(python) | {
            "graph": self._digest,
            "element_spec": digest_value(_describe(dataset.element_spec), "element_spec"),
            "version": digest_value(version, "version"),
        }
        self.key = Key.of(
            ingredients,
            [InputFiles([found, *named], memo)],
            self._unchanged_graph if watch else None,
            within=list(python.values()),
        )
        self.var_len_features = read_features(graph)

    def first_pass(self) -> tf.data.Dataset:
        """The data that `key` stands for, however often the dataset has been iterated before.

        Call it anew for each pass, and keep the result for as long as the pass lasts.
        """
        if self._started and self._has_hidden_state:
            raise InputsChanged(
                "The pipeline has to be written a second time, but the first may have used up "
                "an iterator or changed other state outside the graph. Run the job again."
            )
        self._started = True
        if not self._needs_copy:
            return self._dataset
        graph = self._unchanged_graph() if self._read_only else Graph(self._dataset)
        return rebuild(graph, self._dataset)

    def _unchanged_graph(self) -> Graph:
        graph = Graph(self._dataset)
        if graph_digest(graph, self._callbacks) != self._digest:
            raise InputsChanged(
                "A variable or lookup table that the pipeline uses changed after it was hashed. "
                "Give it its final contents before taking the snapshot."
            )
        return graph


def graph_hash(
    dataset: tf.data.Dataset,
    *,
    sources: Sources | None = None,
    version: object = None,
    ignore: Ignore = (),
) -> Key:
    """The key of the data in a pipeline's first pass: equal only if that data is.

    Raises `Unhashable` where the graph does not show what decides the data. Then `sources`
    names the files that the pipeline reads, and `version` stands for state that cannot be seen.
    `ignore` names the variables of Python callbacks that do not decide the data.
    """
    return HashedPipeline(dataset, sources=sources, version=version, ignore=ignore).key


def var_len_features(dataset: tf.data.Dataset) -> dict[str, VarLenFeatureProto]:
    """The sparse and ragged features that a pipeline parses from records, by name."""
    return read_features(Graph(dataset))


def _refuse(hidden: list[str], untraced: list[str]) -> None:
    problems = []
    if hidden:
        problems.append(
            f"{'; '.join(hidden)}. Pass version= with a value that stands for what is hidden: "
            "give each dataset its own, and change it whenever the data would change."
        )
    if untraced:
        problems.append(
            f"The files read by {' and '.join(untraced)} cannot be told from the graph. "
            "Pass sources= with those files, their directories or glob patterns."
        )
    if problems:
        raise Unhashable(f"Cannot hash the pipeline. {' '.join(problems)}")


def _describe(spec: Any) -> object:
    """An element spec as plain values, without the names of tensors or the modules of classes."""
    if isinstance(spec, Mapping):
        return {key: _describe(item) for key, item in spec.items()}
    if isinstance(spec, tuple | list):
        return type(spec).__name__, getattr(spec, "_fields", ()), [_describe(x) for x in spec]
    if not isinstance(spec, tf.TypeSpec):
        raise Unhashable(
            f"Cannot hash elements that hold a {type(spec).__name__}. "
            "Map it to a dict, tuple or namedtuple."
        )
    if spec.value_type is type(None):  # TensorFlow warns when it encodes this one
        return None
    if isinstance(spec, tf.TensorSpec):
        spec = tf.TensorSpec(spec.shape, spec.dtype)
    try:
        return spec.experimental_as_proto().SerializeToString(deterministic=True)
    except (TypeError, ValueError) as error:
        raise Unhashable(f"Cannot hash the element spec {spec}: {error}") from error
