"""`snapreg.rows` beside `datasets`, ArrayRecord and litdata, and beside the limit: bare Arrow.

Reads are page-cached and include opening. Each batch of 64 is then joined into one buffer, so that
every system has to touch every byte. No write is flushed, except in the column that says so.
"""

import logging
import os
import shutil
import statistics
from collections import defaultdict
from itertools import pairwise
from unittest import mock

import datasets
import numpy as np
import pyarrow as pa
import torch.utils.data
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from litdata import StreamingDataset
from litdata.streaming import Cache

import snapreg
from benchmarks.measuring import duration, row, table, timed
from tests.support.processes import ServerProcess

ROUNDS, BATCH, PARTS = 3, 64, 4


def tokens(random):
    lengths = random.integers(20, 501, 100_000)
    flat = random.integers(0, 50_000, lengths.sum(), np.int32)
    return [{"x": each} for each in np.split(flat, lengths.cumsum()[:-1])]


def images(random):
    sizes = random.integers(20_000, 200_001, 5_000).tolist()
    return [{"x": random.bytes(size), "label": size % 1000} for size in sizes]


def join(values):
    """Returns how many numbers or bytes they hold."""
    return len(np.concatenate(values) if isinstance(values[0], np.ndarray) else b"".join(values))


def index_batches(count, shuffled):
    order = np.random.default_rng(0).permutation(count) if shuffled else np.arange(count)
    return (order[start : start + BATCH].tolist() for start in range(0, count, BATCH))


class Ours:
    name, registry = "snapreg", None

    def __init__(self, data, path, parts=PARTS):
        cuts = np.linspace(0, len(data), parts + 1).astype(int).tolist()
        self.open = lambda: snapreg.rows(
            lambda span: data[span[0] : span[1]],
            pairwise(cuts),
            path,
            registry=self.registry,
            ignore="data",  # a real job's rows come from files, whose digests are remembered
        )

    def write(self):
        self.open()

    def read(self, shuffled):
        return (batch["x"] for batch in self.open().batches(BATCH, 0 if shuffled else None))


class Peer:
    def __init__(self, data, path):
        self.data, self.path = data, str(path)
        self.is_bytes = isinstance(data[0].get("x"), bytes)


class Limit(Peer):
    name = "The limit: Arrow IPC, mapped, sliced as views"

    def write(self):
        os.mkdir(self.path)
        rows = pa.table({name: [each[name] for each in self.data] for name in self.data[0]})
        with pa.ipc.new_file(f"{self.path}/rows", rows.schema) as writer:
            writer.write_table(rows)

    def read(self, shuffled):
        column = pa.ipc.open_file(pa.memory_map(f"{self.path}/rows")).get_batch(0)["x"]
        ends = np.frombuffer(column.buffers()[1], np.int32).tolist()
        flat = memoryview(column.buffers()[2]) if self.is_bytes else column.values.to_numpy()
        for batch in index_batches(len(column), shuffled):
            yield [flat[ends[i] : ends[i + 1]] for i in batch]


class Datasets(Peer):
    name = f"datasets {datasets.__version__}"

    def write(self):
        def generate():
            yield from self.data

        made = datasets.Dataset.from_generator(generate, cache_dir=self.path, fingerprint="fixed")
        (self.file,) = [each["filename"] for each in made.cache_files]

    def open(self, format="numpy"):
        # For bytes its NumPy format makes fixed-width strings, which is slower and drops zeros.
        opened = datasets.Dataset.from_file(self.file)
        return opened.with_format(None if self.is_bytes and format == "numpy" else format)

    def read(self, shuffled):
        opened = self.open().shuffle(0, keep_in_memory=True) if shuffled else self.open()
        for batch in opened.iter(BATCH):
            yield batch["x"]


class DatasetsByHand(Datasets):
    name = "datasets, as Arrow converted by hand"

    def read(self, shuffled):
        opened = self.open("arrow")
        for batch in (opened.shuffle(0, keep_in_memory=True) if shuffled else opened).iter(BATCH):
            if self.is_bytes:
                yield batch["x"].to_pylist()
            else:
                yield [chunk.flatten().to_numpy() for chunk in batch["x"].chunks]


class ArrayRecord(Peer):
    name = "ArrayRecord"

    def write(self):
        os.mkdir(self.path)
        writer = ArrayRecordWriter(f"{self.path}/rows", "group_size:1,uncompressed")
        for each in self.data:
            writer.write(each["x"] if self.is_bytes else each["x"].tobytes())
        writer.close()

    def read(self, shuffled):
        options = "readahead_buffer_size:0" if shuffled else ""
        reader = ArrayRecordReader(f"{self.path}/rows", options)
        for batch in index_batches(reader.num_records(), shuffled):
            found = reader.read(batch) if shuffled else reader.read(batch[0], batch[-1] + 1)
            yield found if self.is_bytes else [np.frombuffer(each, np.int32) for each in found]


class Litdata(Peer):
    name = "litdata (shuffles within chunks only)"

    def write(self):
        cache = Cache(self.path, chunk_bytes="64MB")
        for index, each in enumerate(self.data):
            cache[index] = each
        cache.done()
        cache.merge()

    def read(self, shuffled):
        batch = []
        for each in StreamingDataset(self.path, shuffle=shuffled):
            batch.append(each["x"])
            if len(batch) == BATCH:
                yield batch
                batch = []
        yield from filter(None, [batch])


def medians(works, before=lambda name: None):
    """They take turns, so drift touches all alike."""
    samples = defaultdict(list)
    for _ in range(ROUNDS):
        for name, work in works.items():
            before(name)
            samples[name].append(timed(work))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def beside_peers(title, data, directory):
    kinds = (Limit, Ours, Datasets, DatasetsByHand, ArrayRecord, Litdata)
    systems = {kind: kind(data, directory / kind.__name__) for kind in kinds}
    size = join([each["x"] for each in data])

    def empty(kind):
        shutil.rmtree(directory / kind.__name__, ignore_errors=True)

    def read(system, shuffled):
        assert sum(map(join, system.read(shuffled))) == size

    flushed = medians({Ours: systems[Ours].write}, empty)[Ours]
    with mock.patch("os.fsync", lambda descriptor: None):
        columns = [medians({kind: system.write for kind, system in systems.items()}, empty)]
    os.sync()
    for shuffled in (False, True):
        works = {k: lambda s=system, m=shuffled: read(s, m) for k, system in systems.items()}
        columns.append(medians(works))
    table(title, "System", "Write", "In order", "Shuffled")
    for kind in kinds:
        cells = [f"{duration(c[kind])} ({c[kind] / c[Limit]:.1f}x)" for c in columns]
        cells[0] += f"; {duration(flushed)} flushed" * (kind is Ours)
        row(kind.name, *cells)
        empty(kind)


def other_shapes(random):
    def numbers(*shape):
        return random.integers(0, 200, shape, np.int32)

    def words(count, most):
        return ["word " * n for n in random.integers(1, most, count)]

    return {
        "Tokens as above": lambda: tokens(random)[:50_000],
        "Images as above": lambda: images(random)[:2_000],
        "Blocks of 128 tokens": lambda: [{"x": each} for each in numbers(50_000, 128)],
        "Blocks of 1,024 tokens": lambda: [{"x": each} for each in numbers(20_000, 1024)],
        "Python lists of tokens": lambda: [{"x": each.tolist()} for each in numbers(20_000, 128)],
        "30 columns of floats": lambda: [
            {f"c{n}": value for n, value in enumerate(each)}
            for each in random.random((20_000, 30)).tolist()
        ],
        "Text and a label": lambda: [{"x": each, "y": len(each)} for each in words(50_000, 200)],
        "Arrays of 32 x 32 x 3": lambda: [
            {"x": each} for each in numbers(1_000, 32, 32, 3).astype(np.uint8)
        ],
        "Nested, with None": lambda: [
            {"x": {"id": n, "score": n / 2 if n % 3 else None, "tags": each.split()}}
            for n, each in enumerate(words(20_000, 6))
        ],
        "Tokens in 500 parts": lambda: tokens(random)[:50_000],
    }


def beside_datasets(directory, random):
    """`datasets` gives NumPy arrays where the rows were arrays, and else its quicker lists."""
    headings = ("Write", "`rows[i]`", "Shuffled batches", "Shuffled DataLoader")
    table("datasets / snapreg", "Rows", *headings)
    for title, make in other_shapes(random).items():
        data = make()
        ours = Ours(data, directory / "ours", 500 if "parts" in title else PARTS)
        theirs = Datasets(data, directory / "theirs")
        with mock.patch("os.fsync", lambda descriptor: None):
            writes = medians(
                {"theirs": theirs.write, "ours": ours.write},
                lambda name: shutil.rmtree(directory / name, ignore_errors=True),
            )
        form = "numpy" if isinstance(data[0].get("x"), np.ndarray) else None
        opened = {"theirs": theirs.open(form), "ours": ours.open()}
        results = [writes, *(medians(works) for works in ways_to_read(opened, len(data)))]
        cells = [(each["theirs"], each["ours"]) for each in results]
        row(title, *(f"{duration(a)} / {duration(b)}: **{a / b:.1f}x**" for a, b in cells))


def ways_to_read(opened, count):
    """A tenth of the rows, in each of three ways."""
    some = np.random.default_rng(0).permutation(count)[: count // 10].tolist()
    mixed = opened["theirs"].shuffle(0, keep_in_memory=True)

    def drain(items, count=count // 10 // BATCH):
        assert sum(1 for _ in zip(range(count), items, strict=False)) == count

    def loader(rows):
        return torch.utils.data.DataLoader(rows, BATCH, sampler=some, collate_fn=list)

    yield {k: lambda r=r: drain(map(r.__getitem__, some), len(some)) for k, r in opened.items()}
    yield {
        "theirs": lambda: drain(mixed.iter(BATCH)),
        "ours": lambda: drain(opened["ours"].batches(BATCH, 0)),
    }
    yield {k: lambda r=r: drain(loader(r)) for k, r in opened.items()}


def main(directory, wanted):
    """`wanted` holds "tokens", "images" or "shapes", or is empty for all."""
    datasets.disable_progress_bars()
    logging.getLogger("snapreg.progress").setLevel(logging.WARNING)
    random = np.random.default_rng(0)
    with (
        ServerProcess(directory / "snapreg.db") as server,
        snapreg.Client(server.address) as Ours.registry,
    ):
        if not wanted or "tokens" in wanted:
            beside_peers("100,000 rows of 20 to 500 int32", tokens(random), directory)
        if not wanted or "images" in wanted:
            beside_peers("5,000 images of 20 to 200 kB", images(random), directory)
        if not wanted or "shapes" in wanted:
            beside_datasets(directory, random)
