"""snapreg for TensorFlow."""

from snapreg.tf.datasets import load, snapshot
from snapreg.tf.hashing import graph_hash
from snapreg.tf.resources import Reporter, put_handles, resource_handles

__all__ = ["Reporter", "graph_hash", "load", "put_handles", "resource_handles", "snapshot"]
