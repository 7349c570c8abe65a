"""snapreg for TensorFlow."""

from snapreg.tf._datasets import load, snapshot
from snapreg.tf._hashing import graph_hash
from snapreg.tf._resources import Reporter, put_handles, resource_handles

__all__ = ["Reporter", "graph_hash", "load", "put_handles", "resource_handles", "snapshot"]
