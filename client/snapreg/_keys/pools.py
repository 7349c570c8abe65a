"""Pools that outlive a build, or that builds share.

A worker process reports its reads only to the builds that were running when it started, and it
keeps the code and values of that time. So a build may use only the process pools that it made.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from snapreg._keys import probes, watching
from snapreg._keys.import_hook import on_import
from snapreg._keys.log import Log
from snapreg.errors import Unhashable

_JOBLIBS = "joblib.externals.loky.reusable_executor"

_made_for: weakref.WeakKeyDictionary[object, list[Log]] = weakref.WeakKeyDictionary()


@contextmanager
def guarding_pools() -> Iterator[None]:
    with ExitStack() as stack:
        for name, guard in _GUARDS.items():
            stack.enter_context(on_import(name, guard))
        _forget_joblibs_pool()
        stack.callback(_forget_joblibs_pool)
        yield


def _forget_joblibs_pool() -> None:
    """Makes joblib start a new pool. The old one ends once its present users are done."""
    if module := sys.modules.get(_JOBLIBS):
        vars(module)["_executor"] = None


def _wrap(kind: type, name: str, around: Callable[..., AbstractContextManager[None]]) -> None:
    """Runs the method within `around` from now on, which gets its positional arguments."""
    original = vars(kind)[name]
    method = getattr(original, "__func__", original)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with around(*args):
            return method(*args, **kwargs)

    probes.ORIGINALS[id(wrapper)] = method
    setattr(kind, name, wrapper if method is original else classmethod(wrapper))


@contextmanager
def _making(pool: object, *_: Any) -> Iterator[None]:
    _made_for[pool] = watching.possible_employers()
    yield


@contextmanager
def _using(pool: object, task: object = None, *_: Any) -> Iterator[None]:
    # snapreg's own tasks are builds, and record for themselves.
    is_exempt = str(getattr(task, "__module__", "")).startswith("snapreg.") or any(
        kind.__name__ == "ThreadPool" for kind in type(pool).__mro__
    )
    for log in () if is_exempt else watching.employers():
        if log not in _made_for.get(pool, ()) and "version" not in log.build.ingredients:
            raise Unhashable(
                f"The build gave work to a {type(pool).__name__} that it did not make, so what "
                "the workers read cannot be seen. Make the pool inside the function. Or name "
                "their files in sources=, and pass version= for the rest."
            )
    yield


@functools.cache
def _guard_executor(module: Any) -> None:
    _wrap(module.ProcessPoolExecutor, "__init__", _making)
    _wrap(module.ProcessPoolExecutor, "submit", _using)


@functools.cache
def _guard_pool(module: Any) -> None:
    _wrap(module.Pool, "__init__", _making)
    _wrap(module.Pool, "_check_running", _using)  # every way to give it work starts there


@functools.cache
def _guard_joblib(module: Any) -> None:
    """It keeps one pool for the process. Builds that overlap each get their own instead."""

    @contextmanager
    def choosing(*_: Any) -> Iterator[None]:
        with module._executor_lock:
            pool = module._executor
            if pool and _made_for.get(pool, []) != watching.possible_employers():
                _forget_joblibs_pool()
            yield

    _wrap(module._ReusablePoolExecutor, "get_reusable_executor", choosing)


@functools.cache
def _guard_threads(module: Any) -> None:
    """A task works for the builds that submitted it, whoever started its thread."""

    @contextmanager
    def submitting(task: Any, *_: Any) -> Iterator[None]:
        task.snapreg_logs = watching.employers()
        yield

    def running(task: Any, *_: Any) -> AbstractContextManager[None]:
        return watching.lent_to(getattr(task, "snapreg_logs", []))

    _wrap(module._WorkItem, "__init__", submitting)
    _wrap(module._WorkItem, "run", running)


_GUARDS: dict[str, Callable[[Any], None]] = {
    "concurrent.futures.thread": _guard_threads,
    "concurrent.futures.process": _guard_executor,
    "multiprocessing.pool": _guard_pool,
    "multiprocess.pool": _guard_pool,
    "joblib.externals.loky.process_executor": _guard_executor,
    _JOBLIBS: _guard_joblib,
}
