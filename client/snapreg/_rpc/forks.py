"""What a forked child must leave alone.

gRPC's threads do not survive a fork, and its sockets are shared with the parent. So a child never
enters gRPC: `relay.py` makes its calls, and the gRPC objects that it inherits are never freed.
"""

import os
import weakref

# By default gRPC restarts its threads in a forked child, which kills several children in a hundred
# if a stream is open. It reads this when the process first uses it.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

_owners: weakref.WeakSet[object] = weakref.WeakSet()
_imported_in = os.getpid()


def is_child() -> bool:
    """Any library in the parent may have started gRPC, so every fork counts."""
    return os.getpid() != _imported_in


def never_freed_in_a_child[T](owner: T) -> T:
    """Freeing a call cancels it, by writing to a socket on which the parent is still talking."""
    _owners.add(owner)
    return owner


def _leak() -> None:
    if owners := list(_owners):
        import ctypes

        for owner in owners:  # a list would not do: the interpreter empties it as it exits
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


os.register_at_fork(after_in_child=_leak)
