"""Thirty input pipelines, in the styles of TensorFlow's and Keras's tutorials, on made-up data.

    python -m tests.tf.tutorials

prints, for each, whether it needs an argument, whether a new process gets the same hash, and into
how many parts it is divided. Each ends where a snapshot belongs: before shuffling for training.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import snapreg
import snapreg.tf
from snapreg.tf._cutting import NotDivided
from snapreg.tf._hashing import HashedPipeline
from snapreg.tf._recipes import divide

Dataset, layers, utils = tf.data.Dataset, tf.keras.layers, tf.keras.utils
AUTOTUNE = tf.data.AUTOTUNE
SENTENCES = [
    f"the {a} {b} ran" for a in ("red", "old", "big") for b in ("cat", "dog", "fox", "hen")
]
PIXELS = np.arange(12 * 8 * 8, dtype=np.uint8).reshape(12, 8, 8, 1)
LABELS = np.arange(12) % 2
IMAGES = [f"images/{'ab'[n % 2]}/{n}.png" for n in range(12)]
TEXTS = [f"book{n}.txt" for n in range(3)]
RECORDS = [f"train{n}.tfrecord" for n in range(3)]
TABLES = [f"table{n}.csv" for n in range(3)]
FEATURES = {"image": tf.io.FixedLenFeature([], tf.string), "y": tf.io.FixedLenFeature([], tf.int64)}


def write_inputs():
    for n, path in enumerate(IMAGES):
        for place in (path, path.replace("images", "masks")):
            tf.io.write_file(place, tf.io.encode_png(PIXELS[n]))
        tf.io.write_file(f"reviews/{'ab'[n % 2]}/{n}.txt", SENTENCES[n])
        wave = tf.audio.encode_wav(tf.sin(tf.range(400.0) * n)[:, None], 400)
        tf.io.write_file(f"sounds/{'ab'[n % 2]}/{n}.wav", wave)
        np.save(f"scan{n}.npy", PIXELS[n])
    for n in range(3):
        Path(TEXTS[n]).write_text("\n".join(SENTENCES[4 * n : 4 * n + 4]))
        Path(TABLES[n]).write_text("age,city,y\n" + f"{n},oslo,1\n3{n},rome,0\n")
        Path(f"batch{n}.bin").write_bytes(PIXELS[4 * n : 4 * n + 4].tobytes())
        with tf.io.TFRecordWriter(RECORDS[n]) as writer:
            for path in IMAGES[4 * n : 4 * n + 4]:
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(Path(path).read_bytes())
                example.features.feature["y"].int64_list.value.append(n)
                writer.write(example.SerializeToString())


def load_image(path):
    return tf.image.resize(tf.io.decode_png(tf.io.read_file(path), channels=1), [4, 4])


def labelled_image(path):
    return load_image(path), tf.argmax(tf.strings.split(path, os.sep)[-2] == ["a", "b"])


def parse(record):
    example = tf.io.parse_single_example(record, FEATURES)
    return tf.io.decode_png(example["image"]), example["y"]


def vectorizer():
    layer = layers.TextVectorization(output_sequence_length=6)
    layer.adapt(SENTENCES)
    return layer


def image_directory(**options):
    return utils.image_dataset_from_directory("images", image_size=(4, 4), batch_size=4, **options)


def rescaled(images):
    rescale = layers.Rescaling(1 / 255)
    return images.map(lambda x, y: (rescale(x), y))


def image_split():
    files = Dataset.list_files("images/*/*", shuffle=False)
    files = files.shuffle(12, reshuffle_each_iteration=False)
    return files.skip(2).map(labelled_image, AUTOTUNE)


def masks_by_name():
    def load(path):
        return load_image(path), load_image(tf.strings.regex_replace(path, "images", "masks"))

    return Dataset.list_files("images/*/*", shuffle=False).map(load)


def image_pairs():
    def jitter(path):
        return tf.image.random_flip_left_right(load_image(path))

    return Dataset.list_files("images/*/*.png").map(jitter, AUTOTUNE)


def augmentation_layers():
    augment = tf.keras.Sequential([layers.RandomFlip("horizontal"), layers.RandomRotation(0.1)])
    images = Dataset.from_tensor_slices(PIXELS.astype("float32")).batch(4)
    return images.map(lambda x: augment(x, training=True))


def stateless_augmentation():
    def augment(seed, image):
        return tf.image.stateless_random_brightness(image, 0.5, tf.stack([seed, seed]))

    return Dataset.from_tensor_slices(PIXELS).enumerate().map(augment)


def bottleneck_features():
    initializer = tf.keras.initializers.GlorotUniform(0)  # stands for pretrained weights
    convolve = layers.Conv2D(2, 3, kernel_initializer=initializer)
    model = tf.keras.Sequential([tf.keras.Input([4, 4, 1]), convolve])
    return Dataset.from_tensor_slices(IMAGES).map(load_image).batch(4).map(model)


def text_directory():
    texts = utils.text_dataset_from_directory(
        "reviews", batch_size=4, validation_split=0.25, subset="training", seed=42
    )
    vectorize = vectorizer()
    return texts.map(lambda text, label: (vectorize(text), label))


def labelled_books():
    books = [
        tf.data.TextLineDataset(path).map(lambda line, n=n: (line, n))
        for n, path in enumerate(TEXTS)
    ]
    return books[0].concatenate(books[1]).concatenate(books[2])


def word_vectors():
    lines = tf.data.TextLineDataset(TEXTS).filter(lambda line: tf.strings.length(line) > 0)
    return lines.batch(1024).map(vectorizer()).unbatch()


def characters():
    letters = tf.strings.unicode_split(" ".join(SENTENCES), "UTF-8")
    ids = layers.StringLookup(vocabulary=sorted(set(" ".join(SENTENCES))))(letters)
    sequences = Dataset.from_tensor_slices(ids).batch(11, drop_remainder=True)
    return sequences.map(lambda sequence: (sequence[:-1], sequence[1:]))


def translation():
    vectorize = vectorizer()
    pairs = Dataset.from_tensor_slices((SENTENCES, SENTENCES[::-1])).batch(4)
    return pairs.map(lambda a, b: ((vectorize(a), vectorize(b)[:, :-1]), vectorize(b)[:, 1:]))


def vocabulary_table():
    words = sorted({word for sentence in SENTENCES for word in sentence.split()})
    pairs = tf.lookup.KeyValueTensorInitializer(words, tf.range(len(words), dtype=tf.int64))
    table = tf.lookup.StaticVocabularyTable(pairs, 1)
    return tf.data.TextLineDataset(TEXTS).map(lambda line: table.lookup(tf.strings.split(line)))


def structured_data():
    columns = {"age": np.arange(12.0)[:, None], "city": np.array(SENTENCES)[:, None]}
    normalize = layers.Normalization()
    normalize.adapt(columns["age"])
    rows = Dataset.from_tensor_slices((columns, LABELS))
    return rows.map(lambda row, y: (normalize(row["age"]), y))


def windows():
    cut = Dataset.range(30).window(5, shift=1, drop_remainder=True)
    return cut.flat_map(lambda window: window.batch(5)).map(lambda w: (w[:-1], w[-1]))


def spectrograms():
    sounds = utils.audio_dataset_from_directory(
        "sounds", batch_size=4, seed=0, output_sequence_length=400
    )
    return sounds.map(lambda x, y: (tf.abs(tf.signal.stft(x[..., 0], 64, 32)), y), AUTOTUNE)


def frames():
    def generate():
        for n in range(12):
            yield np.load(f"scan{n}.npy"), n % 2

    signature = tf.TensorSpec([8, 8, 1], tf.uint8), tf.TensorSpec([], tf.int32)
    return Dataset.from_generator(generate, output_signature=signature)


def scans():
    paths = Dataset.from_tensor_slices([f"scan{n}.npy" for n in range(12)])
    return paths.map(lambda path: tf.numpy_function(lambda p: np.load(p), [path], tf.uint8))


def balanced():
    rows = Dataset.from_tensor_slices((PIXELS, LABELS))
    classes = [rows.filter(lambda _, y, n=n: y == n) for n in range(2)]
    return Dataset.sample_from_datasets(classes, weights=[0.5, 0.5])


PIPELINES = {
    "arrays, normalized": lambda: Dataset.from_tensor_slices((PIXELS, LABELS)).map(
        lambda x, y: (tf.cast(x, tf.float32) / 255, y)
    ),
    "image directory, seeded split": lambda: rescaled(
        image_directory(validation_split=0.25, subset="training", seed=123)
    ),
    "image directory, no seed": lambda: rescaled(image_directory()),
    "image files, split by an unseeded shuffle": image_split,
    "images and masks, zipped": lambda: Dataset.zip(
        Dataset.from_tensor_slices(IMAGES).map(load_image),
        Dataset.from_tensor_slices([p.replace("images", "masks") for p in IMAGES]).map(load_image),
    ),
    "masks found by regex_replace": masks_by_name,
    "images named in a table": lambda: Dataset.from_tensor_slices(
        [path.removeprefix("images/") for path in IMAGES]
    ).map(lambda name: load_image("images/" + name)),
    "listed images, randomly flipped": image_pairs,
    "augmentation layers": augmentation_layers,
    "stateless augmentation": stateless_augmentation,
    "features of a frozen model": bottleneck_features,
    "TFRecords": lambda: tf.data.TFRecordDataset(RECORDS).map(parse),
    "TFRecords, read in parallel": lambda: tf.data.TFRecordDataset(
        RECORDS, num_parallel_reads=4
    ).map(parse, AUTOTUNE),
    "listed TFRecords, interleaved": lambda: (
        Dataset.list_files("*.tfrecord").interleave(tf.data.TFRecordDataset, 2).map(parse)
    ),
    "fixed-length records": lambda: tf.data.FixedLengthRecordDataset(
        [f"batch{n}.bin" for n in range(3)], 64
    ).map(lambda record: tf.io.decode_raw(record, tf.uint8)),
    "text directory, vectorized": text_directory,
    "labelled books, concatenated": labelled_books,
    "lines, vectorized in batches": word_vectors,
    "character sequences": characters,
    "sentence pairs": translation,
    "vocabulary table": vocabulary_table,
    "make_csv_dataset": lambda: tf.data.experimental.make_csv_dataset(
        "table*.csv", 2, label_name="y", num_epochs=1
    ),
    "CsvDataset": lambda: tf.data.experimental.CsvDataset(TABLES, [0.0, "", 0], header=True),
    "columns, normalized": structured_data,
    "windows of a series": windows,
    "timeseries_dataset_from_array": lambda: utils.timeseries_dataset_from_array(
        np.arange(30.0), np.arange(30.0), sequence_length=5, batch_size=4
    ),
    "audio directory, spectrograms": spectrograms,
    "generator of frames": frames,
    "numpy_function on paths": scans,
    "classes, resampled": balanced,
}


def examine():
    """For each pipeline: what it needs, its hash, and its parts or what prevents them."""
    found = {}
    for name, build in PIPELINES.items():
        dataset = build()
        try:
            pipeline, needs = HashedPipeline(dataset), ""
        except snapreg.Unhashable as refusal:
            if "a seed" in str(refusal):
                found[name] = "a seed", "", ""
                continue
            pipeline, needs = HashedPipeline(dataset, version=1), "version="
        try:
            found[name] = needs, pipeline.key, len(divide(pipeline)[1])
        except NotDivided as reason:
            found[name] = needs, pipeline.key, str(reason)
    return found


def compare(directory):
    """`examine`, with whether a new process gets another hash in place of the hash."""
    os.chdir(directory)
    write_inputs()
    path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    command = [sys.executable, "-m", "tests.tf.tutorials", "again"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True)
    again = json.loads(printed.splitlines()[-1])
    return {name: (n, key != again[name][1], parts) for name, (n, key, parts) in examine().items()}


if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(examine()))
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        for name, (needs, misses, parts) in compare(work).items():
            print(f"| {name} | {needs} | {'misses' * misses} | {parts} |")
