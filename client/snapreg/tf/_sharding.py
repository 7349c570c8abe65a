"""How tf.distribute divides a snapshot among workers."""

from typing import Any

import tensorflow as tf


def by_element(dataset: Any) -> Any:
    """Sharding by file, which tf.distribute tries first, would leave some workers with nothing."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return dataset.with_options(options)
