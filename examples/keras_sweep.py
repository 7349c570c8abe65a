"""Four Keras jobs share one tokenized dataset. Start `snapreg-server serve`, then run this.

    python examples/keras_sweep.py DIRECTORY

On the first run the jobs divide the eight input files among themselves; later runs build nothing.
"""

import random
import subprocess
import sys
from pathlib import Path

import tensorflow as tf

import snapreg
import snapreg.tf

LEARNING_RATES = [0.1, 0.03, 0.01, 0.003]
VOCABULARY = 512
WORDS = [["dull", "slow", "flat", "long"], ["fine", "fast", "warm", "good"]]


def write_reviews(directory):
    """Made-up reviews, each labelled by the list that most of its words come from."""
    directory.mkdir(parents=True)
    rng = random.Random(0)
    for shard in range(8):
        with tf.io.TFRecordWriter(str(directory / f"{shard}.tfrecord")) as writer:
            for _ in range(500):
                label = rng.randrange(2)
                words = rng.choices(WORDS[label] * 3 + WORDS[1 - label], k=rng.randint(4, 16))
                example = tf.train.Example()
                example.features.feature["text"].bytes_list.value.append(" ".join(words).encode())
                example.features.feature["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString())


def tokenize(record):
    features = {
        "text": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    review = tf.io.parse_single_example(record, features)
    tokens = tf.strings.to_hash_bucket_fast(tf.strings.split(review["text"]), VOCABULARY - 1) + 1
    return tokens, review["label"]


def train(directory, learning_rate):
    with snapreg.Client(run_id=f"sweep/lr={learning_rate}") as registry:
        files = sorted(directory.glob("reviews/*.tfrecord"))
        reviews = tf.data.TFRecordDataset(list(map(str, files))).map(tokenize)
        dataset = snapreg.tf.snapshot(
            reviews, directory / "root", registry=registry, name="reviews"
        )

        layers = tf.keras.layers
        model = tf.keras.Sequential(
            [
                layers.Embedding(VOCABULARY, 8, mask_zero=True),
                layers.GlobalAveragePooling1D(),
                layers.Dense(1, activation="sigmoid"),
            ]
        )
        model.compile(tf.keras.optimizers.Adam(learning_rate), "bce", metrics=["accuracy"])
        # Shuffling comes after the snapshot, so that each epoch gets a new order.
        batches = dataset.shuffle(4000).padded_batch(64)
        fit = model.fit(batches, epochs=2, verbose=0, callbacks=[snapreg.tf.Reporter(registry)])
        print(f"{registry.run_id}: accuracy {fit.history['accuracy'][-1]:.2f}")


if __name__ == "__main__":
    directory = Path(sys.argv[1] if sys.argv[1:] else "sweep")
    if sys.argv[2:]:
        train(directory, float(sys.argv[2]))
    else:
        if not (directory / "reviews").exists():
            write_reviews(directory / "reviews")
        command = [sys.executable, __file__, str(directory)]
        jobs = [subprocess.Popen([*command, str(rate)]) for rate in LEARNING_RATES]
        sys.exit(max(abs(job.wait()) for job in jobs))
