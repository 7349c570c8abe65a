"""Reads a dataset's parts in order, while they are still being built."""

import logging
import re
import threading
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from snapreg._storage.base import Root
from snapreg.tf import _private as private
from snapreg.tf import _sharding as sharding
from snapreg.tf._blocks import reader
from snapreg.tf._blocks.index import DTYPES, Index

log = logging.getLogger("snapreg")

_POLL_SECONDS = 0.1
_END, _FAILED = -1, -2
# What TensorFlow puts before an error's own text.
_WRAPPER = re.compile(r"\{\{function_node .*?\}\} |Error in user-defined .*? iterator: \S+ ")

_feeds: list[_Feed] = []  # a graph names one by its place, and may outlive any dataset


def stream(
    directories: Iterable[Root], spec: Any, original: sharding.Original, *, remote: bool
) -> Any:
    """Like `read`, but at once. A thread takes the directories, and may wait for each.

    The dataset ends only once `directories` has ended. An exception from it reaches the log, and
    the reader as a `tf.errors.OpError`, after the elements that came before.
    """
    _feeds.append(feed := _Feed(directories, spec))
    number = _feeds.index(feed)
    captured = (tf.constant(number, tf.int64),)
    flat_spec = private.components(spec)
    blocks = private.flat_map(
        sharding.worker_position(), _parts, flat_spec, remote, captured=captured
    )
    return sharding.mark(reader.elements(blocks, spec), original, feed.identity)


class _Feed:
    def __init__(self, directories: Iterable[Root], spec: Any) -> None:
        self._spec = spec
        self._arrived: list[Index] = []
        self._ended = self._is_logged = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        threading.Thread(
            target=self._take, args=(directories,), name="snapreg-parts", daemon=True
        ).start()

    def poll(self, step: int, workers: int) -> list[Any]:
        """The arrays of the index to read at this step. They are empty while it is on its way.

        Workers must agree on their shares however far the build is, so they wait for the whole.
        """

        def has_part() -> bool:
            return workers == 1 and step < len(self._arrived)

        with self._changed:
            if not self._changed.wait_for(lambda: has_part() or self._ended, _POLL_SECONDS):
                return _only()
        if has_part():
            return self._arrived[step].arrays()
        if self._error:  # raised here, it would come wrapped in a traceback of this callback
            summary = _summary(self._error)
            if self._is_logged:
                time.sleep(_POLL_SECONDS)  # `ignore_errors` asks again and again
            else:
                self._is_logged = True
                log.error("%s", summary, exc_info=self._error)
            return _only(_FAILED, text=summary)
        whole = self._whole()
        return whole.arrays() if workers > 1 and step == 0 else _only(_END)

    def identity(self) -> tuple[str, int | None]:
        return self._whole().identity()

    def _whole(self) -> Index:
        with self._changed:
            self._changed.wait_for(lambda: self._ended)
        if self._error:
            raise self._error
        directories = [part.directories[0] for part in self._arrived]
        return Index(directories, [part.manifests[0] for part in self._arrived], self._spec)

    def _take(self, directories: Iterable[Root]) -> None:
        try:
            for directory in directories:
                part = Index.of([directory], self._spec)
                with self._changed:
                    self._arrived.append(part)
                    self._changed.notify_all()
        except BaseException as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify_all()


def _parts(spec: Any, remote: bool, position: Any, number: Any) -> Any:
    workers = sharding.worker_and_count(position)[1]
    steps = private.with_spec(tf.data.Dataset.range(2**31), (tf.TensorSpec([], tf.int64),))
    indexes = private.map_inline(steps, _wait_for, captured=(number, workers))
    unfinished = indexes.take_while(lambda starts, *_: starts[0] != _END)
    return private.flat_map(unfinished, _share, spec, remote, captured=(position,))


def _wait_for(*request: Any) -> tuple[Any, ...]:
    index = starts, text, *_ = private.poll_python(_poll, list(request), DTYPES)
    sound = tf.raw_ops.Assert(condition=tf.not_equal(starts[0], _FAILED), data=[text])
    with tf.control_dependencies([sound]):
        return tuple(map(tf.identity, index))


def _share(spec: Any, remote: bool, *tensors: Any) -> Any:
    *index, position = tensors
    return reader.share(spec, remote, reader.FETCHES_AT_ONCE, position, *index)


def _poll(step: Any, number: Any, workers: Any) -> list[Any]:
    return _feeds[int(number)].poll(int(step), int(workers))


def _only(*starts: int, text: str = "") -> list[Any]:
    """The arrays of an index with no extents. `text` takes the place of their texts."""
    encoded = text.encode(errors="backslashreplace")
    return [np.array(starts, np.int64), np.array([encoded], object), np.array([], np.int64)]


def _summary(error: BaseException) -> str:
    is_wrapped = isinstance(error, tf.errors.OpError)
    text = _WRAPPER.sub("", str(error)) if is_wrapped else f"{type(error).__name__}: {error}"
    return f"Building the snapshot failed: {text.partition('\n')[0]}"
