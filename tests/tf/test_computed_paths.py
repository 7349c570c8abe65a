"""Files at paths that the graph computes are recorded as they are read, with no `sources=`."""

from pathlib import Path

import pytest

from tests.support import needs

tf = needs.package("tensorflow")

import snapreg.tf

Dataset = tf.data.Dataset


def names():
    return Dataset.from_tensor_slices(["a", "b"])


def read(path_of):
    return names().map(lambda name: tf.io.read_file(path_of(name)))


PIPELINES = {
    "joined": lambda: read(lambda name: name + ".txt"),
    "replaced": lambda: read(lambda name: tf.strings.regex_replace(name, "$", ".txt")),
    "in a branch": lambda: names().map(
        lambda name: tf.cond(name == "", lambda: name, lambda: tf.io.read_file(name + ".txt"))
    ),
    "from a manifest": lambda: tf.data.TextLineDataset(tf.data.TextLineDataset("manifest")),
    "from numbers": lambda: (
        Dataset.range(2).map(lambda n: tf.io.read_file(tf.gather(["a", "b"], n) + ".txt")).repeat(1)
    ),
    "in a scan": lambda: names().scan(".txt", lambda end, x: (end, tf.io.read_file(x + end))),
    "behind a cache": lambda: read(lambda name: name + ".txt").cache(),
}


@pytest.mark.parametrize("case", PIPELINES)
def test_an_edit_is_seen_and_an_unread_file_is_not(case, snapshot, registry, tmp_path, monkeypatch):
    def stored(**texts):
        for name, text in texts.items():
            Path(f"{name}.txt").write_text(text)
        values = list(snapshot(dataset).as_numpy_iterator())
        return values, len(list(registry.list_snapshots()))

    monkeypatch.chdir(tmp_path)
    Path("manifest").write_text("a.txt\nb.txt\n")
    dataset = PIPELINES[case]()
    for name in "ab":
        Path(f"{name}.txt").write_text("a peek")
    list(dataset)
    first, built = stored(a="1", b="2")
    assert first == [b"1", b"2"]
    assert stored(c="unread") == (first, built)
    edited, rebuilt = stored(b="3")
    assert edited == [b"1", b"3"]
    assert stored(b="2") == (first, rebuilt)
    assert stored(b="4")[0] == [b"1", b"4"]


def test_a_computed_url_is_refused_unless_sources_names_it(snapshot, tmp_path):
    for name in "ab":
        tf.io.write_file(f"ram://computed/{name}", name)
    dataset = read(lambda name: "ram://computed/" + name)
    with pytest.raises(tf.errors.OpError, match="Pass sources="):
        snapshot(dataset)
    (tmp_path / "version.txt").write_text("1")
    stored = snapshot(dataset, sources=tmp_path / "version.txt")
    assert list(stored.as_numpy_iterator()) == [b"a", b"b"]


def test_an_edit_is_seen_beside_other_sources(snapshot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "b.txt", "other"):
        Path(name).write_text("1")
    dataset = PIPELINES["joined"]()
    snapshot(dataset, sources="other")
    Path("b.txt").write_text("2")
    assert list(snapshot(dataset, sources="other").as_numpy_iterator()) == [b"1", b"2"]


def test_load_does_not_serve_what_was_read_before_an_edit(
    snapshot, registry, tmp_path, monkeypatch
):
    def load():
        loaded = snapreg.tf.load(snapreg.tf.graph_hash(dataset), "root", registry=registry)
        return list(loaded.as_numpy_iterator())

    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "b.txt"):
        Path(name).write_text("1")
    snapshot(dataset := PIPELINES["joined"]())
    assert load() == [b"1", b"1"]
    Path("b.txt").write_text("2")
    with pytest.raises(snapreg.NotFound):
        load()
    snapshot(dataset)
    assert load() == [b"1", b"2"]
