"""What each of several workers gets from a dataset, without starting them."""

from tensorflow.python.data.experimental.ops import distribute
from tensorflow.python.distribute.input_ops import auto_shard_dataset


def share(dataset, workers, index):
    """The steps that tf.distribute takes in a worker with one replica, for a batched dataset."""
    size = int(distribute.compute_batch_size(dataset))
    if size == -1:
        dataset = distribute._LegacyRebatchDataset(dataset, workers)
    else:
        dataset = dataset.rebatch(distribute.batch_sizes_for_worker(size, workers, 1, index))
    return auto_shard_dataset(dataset.prefetch(1), workers, index, workers)


def shares(build, workers):
    """The rows that each worker gets. Each calls `build` itself, and so has its own draws."""
    return [
        [row for batch in share(build(), workers, i).as_numpy_iterator() for row in batch.tolist()]
        for i in range(workers)
    ]


def together(build, workers):
    return sorted(row for rows in shares(build, workers) for row in rows)
