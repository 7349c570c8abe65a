"""`cached`: a function that writes files, run by one job and reused by the rest."""

import functools
import inspect
import os
import pkgutil
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, overload

from snapreg._client import Client
from snapreg._datasets.building import Recipe
from snapreg._datasets.directory import Directory, OnUnavailable
from snapreg._datasets.getting import get_all
from snapreg._datasets.recorded import shared_memo
from snapreg._default import client_or_default
from snapreg._keys.keys import Key
from snapreg._keys.making import CallKeys, Ignore, reusable
from snapreg._keys.sources import Sources
from snapreg._rpc.client import RegistryClient
from snapreg._storage.paths import StrPath
from snapreg._storage.roots import StorageOptions, open_root
from snapreg.errors import Misuse

if TYPE_CHECKING:
    from snapreg import aio


# The cached functions whose keys are being made, since one may reach itself.
_being_keyed: ContextVar[tuple[object, ...]] = ContextVar("snapreg_being_keyed", default=())


def cached(
    root: str | os.PathLike[str],
    *,
    registry: Any = None,
    name: str | None = None,
    labels: Mapping[str, str] | None = None,
    sources: Sources = (),
    version: object = None,
    ignore: Ignore = (),
    timeout: float | None = None,
    on_unavailable: OnUnavailable = "raise",
    rebuild: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> _Decorator:
    """Decorates a function that writes files into the directory that is its first argument.

    Call the result without that argument. It returns a local `Directory`, which one job builds.
    The key holds the arguments, all code and values that the function reaches, and the contents of
    its input files. An `async def` function stays one.

    Args:
        root: The directory or fsspec URL under which snapshots are kept.
        registry: A `snapreg.Client`, or for `async def` a `snapreg.aio.Client` too. By default,
            the process-wide client.
        name, labels: For finding it later. The name is the function's by default.
        sources: Files, directories, patterns or URLs that it reads in a way that cannot be seen.
        version: Counts in the key, and stands for any state that cannot be seen.
        ignore: Names of arguments and variables, and paths, that do not decide the data.
        timeout, on_unavailable, rebuild, storage_options: As in `Client.materialize`.

    Raises:
        Unhashable: From a call, if something that the function reaches cannot be seen.
        Misuse: From a call, if the function returns a value and writes nothing.
        Exception: From a call, whatever `Client.materialize` raises.
    """
    if not isinstance(root, str | os.PathLike):
        raise TypeError('cached takes a root, as in @snapreg.cached("/data/snapshots")')
    sources, ignore = reusable(sources), reusable(ignore)
    return _Decorator(
        root,
        registry,
        name,
        labels or {},
        sources,
        version,
        ignore,
        timeout,
        on_unavailable,
        rebuild,
        storage_options,
    )


def _made_local(directory: Directory) -> Directory:
    """Under a URL, this machine's copy. Its `snapshot` and its pin are still the original's."""
    return directory if directory.local() is directory else directory._cached()


@dataclass(frozen=True)
class _Decorator:
    root: StrPath
    registry: Client | aio.Client | None
    name: str | None
    labels: Mapping[str, str]
    sources: Sources
    version: object
    ignore: Ignore
    timeout: float | None
    on_unavailable: OnUnavailable
    rebuild: bool
    storage_options: StorageOptions

    @overload
    def __call__[**P](
        self, function: Callable[Concatenate[str, P], Awaitable[Any]]
    ) -> Cached[P, Coroutine[Any, Any, Directory]]: ...
    @overload
    def __call__[**P](
        self, function: Callable[Concatenate[str, P], Any]
    ) -> Cached[P, Directory]: ...
    def __call__(self, function: Callable[..., Any]) -> Cached[Any, Any]:
        return Cached(function, self)


class Cached[**P, R]:
    """A function under `cached`."""

    def __init__(self, function: Callable[..., Any], options: _Decorator) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._name = getattr(function, "__name__", "") if options.name is None else options.name

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        def get(registry: RegistryClient) -> Directory:
            options = self._options
            root = open_root(options.root, options.storage_options)
            with self._keys(create=True) as keys:
                key = keys.key(*args, **kwargs)
            build = functools.partial(self._build, registry, args, kwargs)
            recipe = Recipe(key, build, self._name, options.labels, rebuild=options.rebuild)
            (found,) = get_all(registry, root, [recipe], options.timeout, options.on_unavailable)
            return _made_local(found)

        if inspect.iscoroutinefunction(inspect.unwrap(self._function)):
            return self._get_later(get)  # type: ignore[return-value]
        return get(client_or_default(self._options.registry))  # type: ignore[arg-type, return-value]

    def key(self, /, *args: P.args, **kwargs: P.kwargs) -> Key:
        """The key of a call, without building or asking the registry."""
        with self._keys() as keys:
            return keys.key(*args, **kwargs)

    @contextmanager
    def _keys(self, *, create: bool = False) -> Iterator[CallKeys]:
        options = self._options
        memo = shared_memo(open_root(options.root, options.storage_options), create=create)
        token = _being_keyed.set((*_being_keyed.get(), self._function))
        try:
            yield CallKeys(
                self._function,
                sources=options.sources,
                version=options.version,
                ignore=options.ignore,
                skip=1,
                memo=memo,
            )
        finally:
            _being_keyed.reset(token)

    def _build(self, registry: RegistryClient, args: Any, kwargs: Any, directory: str) -> object:
        result = registry._finish(self._function(directory, *args, **kwargs))
        if result is not None and not os.listdir(directory):
            raise Misuse(
                f"{self._name or 'The function'} returned a {type(result).__name__} and wrote no "
                "file. Only files are kept: write the result into the directory that is its "
                "first argument."
            )
        return result

    async def _get_later(self, get: Callable[[RegistryClient], Directory]) -> Directory:
        from snapreg import aio  # with asyncio, slow to import

        registry = self._options.registry
        if isinstance(registry, aio.Client):
            return await registry._bridged(get)
        # A transport belongs to one event loop. The session, which holds the pin, lives on.
        client = aio.Client._on(client_or_default(registry)._session)
        try:
            return await client._bridged(get)
        finally:
            await client._transport.close()

    def __get__(self, instance: object, owner: type | None = None) -> Cached[..., R]:
        """As a method, it takes the directory after `self`."""
        if instance is None:
            return self
        return Cached(MethodType(self._function, instance), self._options)

    def __snapreg_key__(self) -> str:
        """Where another function calls this one, this one's own options apply to it."""
        if self._function in _being_keyed.get():
            return self._name
        with self._keys() as keys:
            key = keys.of_function()
        key.reaches_cached = True
        key.reaches_rebuild |= self._options.rebuild
        return key

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as functions are pickled."""
        function = self._function
        if isinstance(function, MethodType):
            return getattr, (function.__self__, function.__name__)
        name = f"{function.__module__}:{function.__qualname__}"
        if "<locals>" not in name and pkgutil.resolve_name(name) is self:
            return pkgutil.resolve_name, (name,)
        return Cached, (function, self._options)
