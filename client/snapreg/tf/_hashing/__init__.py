"""The canonical hash of a tf.data pipeline."""

from snapreg.tf._hashing.pipeline import HashedPipeline, graph_hash, var_len_features

__all__ = ["HashedPipeline", "graph_hash", "var_len_features"]
