"""The canonical hash of a tf.data pipeline."""

from snapreg.tf._hashing.callbacks import Callbacks
from snapreg.tf._hashing.pipeline import HashedPipeline, graph_hash

__all__ = ["Callbacks", "HashedPipeline", "graph_hash"]
