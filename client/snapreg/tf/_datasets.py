"""`snapshot` and `load`: tf.data pipelines through the registry."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from snapreg._client import Client
from snapreg._datasets import parts
from snapreg._datasets.building import Recipe
from snapreg._datasets.directory import Directory, OnUnavailable
from snapreg._datasets.existing import get_existing
from snapreg._datasets.getting import get_all
from snapreg._datasets.materialize import with_part_label
from snapreg._datasets.recorded import further_key, shared_memo
from snapreg._default import client_or_default
from snapreg._keys.keys import as_key
from snapreg._keys.making import Ignore
from snapreg._keys.sources import Sources
from snapreg._storage.base import Root
from snapreg._storage.paths import StrPath
from snapreg._storage.roots import StorageOptions, open_root
from snapreg.errors import Damaged, Error, InvalidArgument, Misuse, NotFound
from snapreg.tf import _blocks as blocks
from snapreg.tf import _saved as saved
from snapreg.tf import _sharding as sharding
from snapreg.tf._hashing import Callbacks, HashedPipeline
from snapreg.tf._recipes import Recipes


def snapshot(
    dataset: tf.data.Dataset | Sequence[tf.data.Dataset],
    root: StrPath,
    *,
    registry: Client | None = None,
    name: str = "",
    labels: Mapping[str, str] | None = None,
    sources: Sources | None = None,
    version: object = None,
    ignore: Ignore = (),
    compression: str | None = None,
    stream: bool = False,
    timeout: float | None = None,
    on_unavailable: OnUnavailable = "raise",
    rebuild: bool = False,
    storage_options: StorageOptions = None,
) -> tf.data.Dataset:
    """The dataset's elements, read from files under `root` that only one job has to write.

    Jobs build a dataset's parts side by side. It is cut into parts at its source, where that
    changes nothing; a list of datasets gives the parts by hand. With `stream`, the call does not
    wait for the build, and reading follows the parts as they are finished.

    `sources`, `version` and `ignore` are as in `graph_hash`, `timeout`, `on_unavailable`, `rebuild`
    and `storage_options` as in `Client.materialize`. `compression` is None or "gzip".
    """
    if not tf.executing_eagerly():
        raise Misuse("snapshot() writes files at once, so call it outside tf.function")
    by_hand = isinstance(dataset, list | tuple)
    datasets: list[Any] = list(dataset) if by_hand else [dataset]
    _check_parts(datasets)
    blocks.check_compression(compression)
    where = open_root(root, storage_options)
    if sources is not None and not isinstance(sources, str | os.PathLike | set | frozenset):
        sources = list(sources)  # every part reads it

    memo = shared_memo(where, create=True)
    callbacks = Callbacks(version, ignore, memo)
    pipelines = [
        HashedPipeline(each, sources=sources, version=version, callbacks=callbacks, memo=memo)
        for each in datasets
    ]
    if version is not None and len({each.key for each in pipelines}) < len(pipelines):
        raise InvalidArgument(
            "two parts have the same hash, so they differ only in what version= hides, or not at "
            "all. Put what tells them apart in the graph, as with from_generator(args=...)."
        )
    request = _Request(client_or_default(registry), where, timeout, on_unavailable, stream)
    by_file = all(sharding.splits_by_file(each.graph) for each in pipelines)
    original = sharding.Original(datasets[0].options(), by_file, request.snapshots)

    recipes = Recipes(name, labels or {}, compression, rebuild)
    found = request.listed(recipes, pipelines) if by_hand else request.whole(recipes, pipelines[0])
    spec = datasets[0].element_spec
    if stream:
        read = blocks.stream(found, spec, original, remote=where.local_path("") is None)
    else:
        read = blocks.read(list(found), spec, original)
    if not by_hand:  # Keras leaves `class_names` and `file_paths` on the datasets that it makes
        vars(read).update({k: v for k, v in vars(dataset).items() if not k.startswith("_")})
    return read


def load(
    graph_hash: str | Sequence[str],
    root: StrPath,
    *,
    registry: Client | None = None,
    storage_options: StorageOptions = None,
) -> tf.data.Dataset:
    """Opens a snapshot, or a list of parts, by graph hash, without the pipeline's code."""
    registry, where = client_or_default(registry), open_root(root, storage_options)
    if isinstance(graph_hash, str):
        imported = saved.load(registry, where, graph_hash)
        if imported is not None:
            return imported
    hashes = [graph_hash] if isinstance(graph_hash, str) else graph_hash
    request = _Request(registry, where)
    found = list(request.open(request.existing(str(each)) for each in hashes))
    return blocks.read(found, original=sharding.Original(snapshots=request.snapshots))


@dataclass(frozen=True)
class _Request:
    """Its methods give directories of blocks, in order, and wait for each only when asked."""

    registry: Client
    root: Root
    timeout: float | None = None
    on_unavailable: OnUnavailable = "raise"
    stream: bool = False
    snapshots: dict[str, str] = field(default_factory=dict)  # the ids of those given, by URI

    def whole(self, recipes: Recipes, pipeline: HashedPipeline) -> Iterator[Root]:
        undivided = recipes.undivided(pipeline)
        with suppress(NotFound):  # a job that only reads has no need to cut it
            return self._reuse(undivided)
        if not (plan := recipes.divided(pipeline)):
            return self._get([undivided])
        if self.stream:
            return self._stream(plan)
        try:
            whole = parts.get(self.registry, self.root, plan, self.timeout, self.on_unavailable)
        except Damaged:  # another job may just have stored it undivided, as a part of its list
            with suppress(NotFound):
                return self._reuse(undivided)
            raise
        self._accept(whole.directory)
        return map(self._blocks_of, whole.parts)

    def listed(self, recipes: Recipes, pipelines: list[HashedPipeline]) -> Iterator[Root]:
        if self.stream:
            return self._stream(recipes.listed(pipelines))
        each = map(recipes.undivided, pipelines)
        return self._get(
            [replace(r, labels=with_part_label(r.labels, i)) for i, r in enumerate(each)]
        )

    def existing(self, graph_hash: str) -> Directory:
        """A key made in this process leads on to the build that read the files as they are now."""
        key = as_key(graph_hash)
        directory = get_existing(self.registry, self.root, key)
        while further := further_key(self.root, key, directory.snapshot):
            directory.release()
            key, directory = further, get_existing(self.registry, self.root, further)
        return directory

    def open(self, found: Iterable[Directory]) -> Iterator[Root]:
        for directory in found:
            self._accept(directory)
            is_whole = parts.is_whole(directory.snapshot)
            yield from map(self._blocks_of, parts.parts_of(directory) if is_whole else [directory])

    def _reuse(self, recipe: Recipe) -> Iterator[Root]:
        return iter(list(self._get([replace(recipe, reuse_only=True)])))

    def _get(self, recipes: list[Recipe]) -> Iterator[Root]:
        yield from self.open(
            get_all(self.registry, self.root, recipes, self.timeout, self.on_unavailable)
        )

    def _stream(self, plan: parts.Plan) -> Iterator[Root]:
        arriving = parts.Stream(self.registry, self.root, plan, self.timeout, self.on_unavailable)
        yield from map(self._blocks_of, arriving)
        self._accept(arriving.whole().directory)

    def _accept(self, directory: Directory) -> None:
        parts.check_agreement(self.registry, directory.snapshot)
        self.snapshots[directory.snapshot.uri] = directory.snapshot.id

    def _blocks_of(self, part: Directory) -> Root:
        if not part.snapshot.format.startswith(blocks.FORMAT.rstrip("0123456789")):
            raise Error(f"snapshot {part.snapshot.id} was not written by snapreg.tf.snapshot")
        return self.root.child(part.snapshot.path)


def _check_parts(datasets: list[Any]) -> None:
    if not datasets:
        raise InvalidArgument("the list of parts is empty")
    for index, part in enumerate(datasets):
        if not isinstance(part, tf.data.Dataset):
            raise TypeError(f"expected a tf.data.Dataset, not {type(part).__name__}")
        blocks.check_storable(part)
        if part.element_spec != datasets[0].element_spec:
            raise InvalidArgument(
                f"part {index} has elements of {part.element_spec}, "
                f"but part 0 has {datasets[0].element_spec}"
            )
