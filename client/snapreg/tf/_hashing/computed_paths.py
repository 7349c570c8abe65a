"""Has a pipeline report the paths that it computes, so that its build records those files."""

import contextvars
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from snapreg._keys.files import READ_EVENT
from snapreg._storage.paths import is_remote
from snapreg.errors import Unhashable
from snapreg.tf import _private as private
from snapreg.tf._hashing import ops
from snapreg.tf._hashing.graph import Graph, Node
from snapreg.tf._hashing.inputs import FILE_URL
from snapreg.tf._hashing.paths import ReadPaths


def can_report(reader: Node) -> bool:
    """Whether the op opens just the files that it is given."""
    return reader.op in ops.FILE_READERS


def report_paths(graph: Graph, *, has_sources: bool) -> Callable[..., Any]:
    """Changes `graph` so that its readers report computed paths to the build that this thread runs.

    With `has_sources`, those stand for what cannot be recorded.

    Returns the callback, which must be kept for as long as the graph runs.
    """
    build = contextvars.copy_context()  # TensorFlow calls back on threads of its own

    def report(paths: Any) -> Any:
        build.copy().run(_report, np.asarray(paths, object).flat, has_sources)
        return paths

    token = private.token_of(report)
    untraced = ReadPaths(graph).untraced
    for function in graph.proto.library.function:
        if body := graph.functions.get(function.signature.name):
            for reader in filter(can_report, untraced.intersection(body.nodes)):
                _insert_callback(function, reader, token)
    return report


def _report(paths: Iterable[bytes], has_sources: bool) -> None:
    texts = [FILE_URL.sub("", os.fsdecode(path)) for path in paths]
    if not has_sources and (url := next(filter(is_remote, texts), None)):
        raise Unhashable(
            f"The pipeline computes the URL {url!r}, and a change there would go unseen. "
            "Pass sources= with such files, their directories or glob patterns."
        )
    sys.audit(READ_EVENT, "file", [text for text in texts if not is_remote(text)])


def _insert_callback(function: Any, reader: Node, token: str) -> None:
    """Every reader takes its paths as its first input."""
    call = function.node_def.add(
        name=f"{reader.proto.name}/snapreg_report",
        op="PyFuncStateless",
        input=reader.proto.input[:1],
    )
    for types in ("Tin", "Tout"):
        call.attr[types].list.type.append(tf.string.as_datatype_enum)
    call.attr["token"].s = token.encode()
    reader.proto.input[0] = f"{call.name}:output:0"
