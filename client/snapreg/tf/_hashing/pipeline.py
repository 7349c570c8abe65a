"""Puts a pipeline's key together, or refuses to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from snapreg._keys.digests import digest_json
from snapreg._keys.files import InputFiles
from snapreg._keys.keys import Key, within_limits
from snapreg._keys.making import Ignore, digest_value
from snapreg._keys.sources import Sources, named_sources
from snapreg.errors import InputsChanged, Unhashable
from snapreg.tf import _private as private
from snapreg.tf._hashing import ops
from snapreg.tf._hashing.blind_spots import blind_spots, changes_resources
from snapreg.tf._hashing.callbacks import Callbacks, callback_digests, callback_ingredients
from snapreg.tf._hashing.computed_paths import can_report
from snapreg.tf._hashing.digest import graph_digest
from snapreg.tf._hashing.features import read_features
from snapreg.tf._hashing.first_pass import needs_copy, rebuild
from snapreg.tf._hashing.graph import Graph
from snapreg.tf._hashing.inputs import GraphFiles
from snapreg.tf._hashing.paths import ReadPaths
from snapreg.tf._hashing.randomness import refuse_shared_draws, shuffle_seeds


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
        graph = Graph.of(dataset)
        refuse_shared_draws(graph)
        paths = ReadPaths(graph)
        named = [] if sources is None else named_sources(sources)
        hidden = sorted(set(blind_spots(graph)))
        # A resource that is written to cannot be expected to stay the same. `version` vouches.
        self._read_only = not changes_resources(graph)
        untraced = set() if named else paths.untraced
        _refuse(
            hidden=hidden if version is None else [],
            untraced=sorted({n.op for n in untraced if not (self._read_only and can_report(n))}),
        )
        self._dataset, self.graph, self._memo = dataset, graph, memo
        # Sources may have been named for another reason. Reporting takes a copy of the pipeline,
        # which would lack hidden state.
        self._has_sources = bool(named)
        self._computes_paths = bool(untraced) or (
            self._read_only and not hidden and any(map(can_report, paths.untraced))
        )
        try:
            self._python = (callbacks or Callbacks(version, ignore)).keys(graph)
        except Unhashable as error:
            if private.is_debug_mode():
                error.add_note("tf.data's debug mode makes each function a callback. Turn it off.")
            raise
        self._has_hidden_state, self._started = bool(hidden or self._python), False
        # Only once: running them may change their state.
        self._callbacks = callback_digests(self._python)
        self._digest = self.digest(graph)
        self._needs_copy = needs_copy(graph, read_only=self._read_only) or self._computes_paths
        self._ingredients = callback_ingredients(self._python) | {
            "element_spec": digest_value(_describe(dataset.element_spec), "element_spec"),
            "version": digest_value(version, "version"),
        }
        marks = [node.mark for node in graph.main.nodes if node.mark]
        self._snapshots = dict(item for mark in marks for item in mark.snapshots.items())
        self._named = InputFiles(named, memo)
        watch = self._read_only and any(n.op in ops.MUTABLE_RESOURCES for n in graph.main.nodes)
        check = self._unchanged_graph if watch else None
        self.key = self.key_of({"graph": self._digest}, [self.scan(GraphFiles.of(paths))], check)
        self.key.ingredients = within_limits(self.key.ingredients | self._graph_apart())
        self.element_spec = dataset.element_spec
        self.var_len_features = read_features(graph)

    def digest(self, graph: Graph) -> str:
        """Of this pipeline's graph, or of one made from it."""
        return graph_digest(graph, self._callbacks)

    def scan(self, files: GraphFiles) -> InputFiles:
        return InputFiles([files], self._memo)

    def key_of(
        self,
        ingredients: Mapping[str, str],
        files: Sequence[InputFiles],
        check_memory: Callable[[], object] | None = None,
    ) -> Key:
        """The key of the pipeline or of a part: these, with its code, version and sources."""
        return Key.of(
            {**self._ingredients, **ingredients},
            [*files, self._named],
            check_memory,
            within=list(self._python.values()),
            has_code=self._computes_paths,
            snapshots=self._snapshots,
        )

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
        return self.copy(self._unchanged_graph() if self._read_only else Graph.of(self._dataset))

    def copy(self, graph: Graph) -> tf.data.Dataset:
        """A new dataset from this pipeline's graph, or from one made from it."""
        return rebuild(
            graph, self._dataset, report=self._computes_paths, has_sources=self._has_sources
        )

    def _graph_apart(self) -> dict[str, str]:
        """Keeps a seed or a callback from being blamed on the graph. It changes no key."""
        seeds = list(filter(None, map(shuffle_seeds, self.graph.nodes())))
        if not seeds and not self._python:
            return {}
        names = {token: key.ingredients["called"] for token, key in self._python.items()}
        graph = {"graph": graph_digest(self.graph, names | {b"": ""}, seeds=False)}
        return graph | {"shuffle_seed": digest_json(sorted(seeds))} if seeds else graph

    def _unchanged_graph(self) -> Graph:
        graph = Graph.of(self._dataset)
        if self.digest(graph) != self._digest:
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
