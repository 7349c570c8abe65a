"""Tells the registry how to build a pipeline: in one piece, or in parts."""

import atexit
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise

import tensorflow as tf

from snapreg._datasets import parts
from snapreg._datasets.building import Recipe
from snapreg._datasets.directory import Directory
from snapreg._datasets.parts.cutting import MOST_PARTS
from snapreg._datasets.progress import report_progress
from snapreg._keys.digests import digest_json
from snapreg._rpc.messages import ours
from snapreg.tf import _blocks as blocks
from snapreg.tf import _private as private
from snapreg.tf._cutting import Cut, NotDivided
from snapreg.tf._hashing import HashedPipeline
from snapreg.tf._hashing.inputs import GraphFiles
from snapreg.tf._hashing.paths import ReadPaths
from snapreg.tf._hashing.randomness import is_unseeded
from snapreg.v1.resources_pb2 import Snapshot
from snapreg.v1.tensorflow_pb2 import DataServiceMetadata, VarLenFeatureProto

log = logging.getLogger("snapreg")

# A part costs about 20 ms, so it should hold enough work that this does not show. Where the graph
# does not tell how much work there is, there are enough parts to share among a few jobs.
_LEAST_PARTS = 16
_BYTES_IN_A_PART = 4 << 20
_FILES_IN_A_PART = 1_000
_ROWS_IN_A_PART = 50_000
_MOST_PARTS = 1_024
# With less input, tf.data's optimizations take longer than they can save.
_BYTES_WORTH_OPTIMIZING = 64 << 10

_exiting = threading.Event()
_writers: list[threading.Lock] = []


def divide(pipeline: HashedPipeline) -> tuple[Cut, list[range]]:
    """The inputs of each part. Raises NotDivided."""
    cut = Cut(pipeline.graph, least_cheap_rows=2 * _ROWS_IN_A_PART)
    names = cut.names()
    count = min(_count_parts(cut, names), cut.size)
    if names:
        return cut, parts.cut(names, count)
    return cut, [range(*ends) for ends in pairwise(cut.size * i // count for i in range(count + 1))]


def _count_parts(cut: Cut, names: list[str] | None) -> int:
    if names and cut.has_files:
        wanted = len(names) if cut.is_heavy else sum(map(_size, names)) // _BYTES_IN_A_PART
        return min(max(wanted, _LEAST_PARTS), MOST_PARTS)
    wanted = cut.rows // (_FILES_IN_A_PART if names else _ROWS_IN_A_PART)
    return min(wanted if cut.has_cheap_rows else max(wanted, _LEAST_PARTS), _MOST_PARTS)


def _size(path: str) -> int:
    """A URL, a pattern or a directory counts as a part's worth."""
    return os.path.getsize(path) if os.path.isfile(path) else _BYTES_IN_A_PART


def _are_small(paths: list[str]) -> bool:
    sizes = accumulate(map(_size, paths))
    return bool(paths) and all(size < _BYTES_WORTH_OPTIMIZING for size in sizes)


@dataclass(frozen=True)
class Recipes:
    """What the recipes of one call to `snapshot` share."""

    name: str
    labels: Mapping[str, str]
    compression: str | None
    rebuild: bool

    def undivided(self, pipeline: HashedPipeline) -> Recipe:
        return self._recipe(pipeline, pipeline.key, pipeline.first_pass)

    def listed(self, pipelines: Sequence[HashedPipeline]) -> parts.Plan:
        def part(index: int) -> Recipe:
            # A pipeline's own key may name a whole, which cannot be a part of another.
            pipeline = pipelines[index]
            return self._recipe(pipeline, pipeline.key.further({"part": ""}), pipeline.first_pass)

        return parts.Plan(len(pipelines), part, self.name, self.labels)

    def divided(self, pipeline: HashedPipeline) -> parts.Plan | None:
        try:
            cut, spans = divide(pipeline)
        except NotDivided as reason:
            log.info("%s is one part, because %s", repr(self.name or pipeline.key[:16]), reason)
            return None
        common = pipeline.scan(GraphFiles.of(ReadPaths(cut.template)))
        graph = pipeline.digest(cut.template)
        draws = any(map(is_unseeded, cut.template.nodes()))

        def part(index: int) -> Recipe:
            span = spans[index].start, spans[index].stop
            ingredients = {"graph": graph, "source": cut.digest(*span)}
            if draws:  # equal inputs get draws of their own, in this dataset and in any other
                ingredients["draw"] = digest_json([pipeline.key, index])
            key = pipeline.key_of(ingredients, [common, pipeline.scan(files := cut.files(*span))])
            return self._recipe(
                pipeline,
                key,
                lambda: pipeline.copy(cut.graph(*span)),
                lambda: cut.is_heavy or not _are_small(files.files),
            )

        def describe(built: Sequence[Directory]) -> Snapshot:
            pipeline.key.check_inputs()  # the parts were keyed later than the whole
            return self._describe(pipeline, sum(p.snapshot.record.num_elements for p in built))

        return parts.Plan(
            len(spans), part, self.name, self.labels, describe=describe, key=lambda: pipeline.key
        )

    def _recipe(
        self,
        pipeline: HashedPipeline,
        key: str,
        open_dataset: Callable[[], tf.data.Dataset],
        is_worth_optimizing: Callable[[], bool] = lambda: True,
    ) -> Recipe:
        def build(directory: str) -> blocks.Written:
            def progress(elements: int, size: int) -> None:
                if _exiting.is_set():
                    raise SystemExit
                report_progress(elements, total=total, bytes=size)

            with _writing():
                dataset = open_dataset()
                total = max(0, int(dataset.cardinality()))
                return blocks.write(
                    dataset,
                    directory,
                    compression=self.compression,
                    progress=progress,
                    optimize=is_worth_optimizing(),
                )

        def describe(written: blocks.Written) -> Snapshot:
            found = self._describe(pipeline, written.num_elements)
            found.format, found.content_digest = blocks.FORMAT, written.digest
            return found

        return Recipe(
            key, build, self.name, self.labels, describe, lists_files=False, rebuild=self.rebuild
        )

    def _describe(self, pipeline: HashedPipeline, count: int) -> Snapshot:
        found = Snapshot()
        found.record.version = int(blocks.FORMAT.rpartition("/")[2])
        found.record.dtype.extend(private.runtime_dtypes(pipeline.element_spec))  # type: ignore[arg-type]
        found.record.num_elements = found.metadata.cardinality = count
        found.metadata.element_spec = private.encode_spec(pipeline.element_spec)
        if not self.compression:  # the enum has no value for gzip
            found.metadata.compression = DataServiceMetadata.COMPRESSION_OFF
        for feature, proto in pipeline.var_len_features.items():
            found.features[feature].CopyFrom(ours(VarLenFeatureProto, proto))
        return found


@contextmanager
def _writing() -> Iterator[None]:
    with (lock := threading.Lock()):
        _writers.append(lock)
        try:
            if _exiting.is_set():
                raise SystemExit
            yield
        finally:
            _writers.remove(lock)


@atexit.register
def _stop_writers() -> None:
    """The process aborts if it exits while a stream's thread is inside TensorFlow."""
    _exiting.set()
    for lock in list(_writers):
        with lock:
            pass
