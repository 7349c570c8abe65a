"""snapreg for TensorFlow."""

from importlib.util import find_spec as _find_spec

if not _find_spec("tensorflow"):
    raise ModuleNotFoundError(
        "snapreg.tf needs TensorFlow. Install snapreg with the extra `tensorflow`.",
        name="tensorflow",
    )

from snapreg.tf._datasets import load, snapshot
from snapreg.tf._hashing import graph_hash
from snapreg.tf._resources import Reporter, put_handles, resource_handles

__all__ = ["Reporter", "graph_hash", "load", "put_handles", "resource_handles", "snapshot"]
