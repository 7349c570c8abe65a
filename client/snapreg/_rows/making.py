"""`rows`: a function's rows for many inputs, which jobs build between them."""

import importlib.util
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any

from snapreg._client import Client
from snapreg._datasets import parts
from snapreg._datasets.directory import OnUnavailable
from snapreg._datasets.recorded import shared_memo
from snapreg._default import client_or_default
from snapreg._keys.making import Ignore, reusable
from snapreg._keys.sources import Sources
from snapreg._rows.inputs import listed
from snapreg._rows.reading import Rows
from snapreg._storage.roots import StorageOptions, open_root
from snapreg.errors import Error

log = logging.getLogger("snapreg")


def rows[T](
    function: Callable[[T], Any],
    inputs: Iterable[T],
    root: str | os.PathLike[str],
    *,
    stream: bool = False,
    executor: Executor | None = None,
    registry: Client | None = None,
    name: str | None = None,
    labels: Mapping[str, str] | None = None,
    sources: Sources = (),
    version: object = None,
    ignore: Ignore = (),
    timeout: float | None = None,
    on_unavailable: OnUnavailable = "raise",
    rebuild: bool = False,
    storage_options: StorageOptions = None,
) -> Rows:
    """Gets the rows that `function` yields for each input, in order.

    They are stored in parts, each keyed by the function and by its own inputs. So jobs divide the
    work, finished parts survive a kill, and a changed input rebuilds only its part.

    Args:
        function: Takes one input. It yields dicts of numbers, text, bytes, lists, dicts, NumPy
            arrays and None, or Arrow batches. It must treat each input by itself.
        inputs: Any values, in an order that every job agrees on. A path counts with its contents.
        root: The directory or fsspec URL under which snapshots are kept.
        stream: Return at once, and build on a thread while the first rows are read.
        executor: Builds this job's parts. Its workers must reach the registry, root and inputs.
        registry: By default, the process-wide client.
        name, labels, sources, version, ignore: As in `cached`.
        timeout, on_unavailable, rebuild, storage_options: As in `Client.materialize`.

    Returns:
        The rows, pinned.

    Raises:
        Unstorable: A value cannot be stored, or rows disagree in their columns or types.
        InputsChanged: `function` changed a value that it uses, or an input changed meanwhile.
        Diverged: Another process of this run holds other rows for the same key.
        Exception: Whatever `cached` or `function` raises. Finished parts are kept.
    """
    if not importlib.util.find_spec("pyarrow"):
        raise ImportError("snapreg.rows needs pyarrow. Install snapreg with the extra `rows`.")
    from snapreg._rows import recipes

    client, place = client_or_default(registry), open_root(root, storage_options)
    ignore = reusable(ignore)
    values = listed(inputs, version, ignore)
    if not values:
        log.warning("snapreg.rows was given no inputs, so it has no rows. Is a path misspelt?")
    spans = parts.cut(values)

    def inputs_of(index: int) -> list[T]:
        return values[spans[index].start : spans[index].stop]

    memo = shared_memo(place, create=True)
    call = recipes.Call(function, reusable(sources), version, ignore, memo, rebuild)
    made = recipes.Recipes(call, stream=stream)
    send = recipes.portable(call) if executor else None
    plan = parts.Plan(
        len(spans),
        lambda index: made.of(inputs_of(index), is_last=index == len(spans) - 1),
        getattr(function, "__name__", "") if name is None else name,
        labels or {},
        check=recipes.SchemaCheck(place, inputs_of),
        portable=(lambda index: send(inputs_of(index))) if send else None,
    )
    arguments = client, place, plan, timeout, on_unavailable, executor
    if stream:
        return Rows(client, place, parts.Stream(*arguments))
    try:
        found = Rows(client, place, parts.get(*arguments))
    except Exception:
        with suppress(Error):  # the first error is the one to show
            made.state.settle(client, place)
        raise
    try:
        made.state.settle(client, place)
        len(found)  # which checks that the run's other processes agree
    except BaseException:
        found.release()
        raise
    return found
