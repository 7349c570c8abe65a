import base64
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from google.protobuf.json_format import ParseDict
from hypothesis import given, settings
from hypothesis import strategies as st

import snapreg
from snapreg._datasets import layout
from snapreg._storage.roots import MARKER, open_root
from snapreg.files import collection
from snapreg.files.importing import import_paths
from snapreg_server.testing import Server
from tests.support import needs
from tests.support.storage import TREES, begin, contents, copy_tree, make, never, state, write

MANIFEST = json.loads((TREES / "manifest.json").read_text())


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
def fresh():
    """A client of a second registry, which has lost everything."""
    with Server() as server:
        yield server.client()


@pytest.fixture(scope="module")
def samples():
    with Server() as server:
        registry = server.client()
        yield registry, import_paths(registry, TREES)


@pytest.fixture(scope="module")
def tf():
    tf = needs.package("tensorflow")
    needs.package("snapreg.tf")
    return tf


def kinds(findings):
    return [finding.outcome for finding in findings]


def numbers(dataset):
    return [int(number) for number in dataset.as_numpy_iterator()]


@pytest.mark.parametrize("name", MANIFEST)
def test_samples_have_the_values_of_their_manifest(samples, name):
    registry, tree = samples[0], MANIFEST[name]
    (listed,) = registry.list_snapshots(name=name)
    stored = registry.get_snapshot(listed.id, files=True).snapshot
    directory = (TREES / name / tree["metadata_file"]).parent.resolve()
    assert stored.uri == str(directory)
    if name.startswith("distributed"):
        assert stored.metadata.element_spec == base64.b64decode(tree["expected"]["element_spec"])
        assert stored.metadata.compression == stored.metadata.COMPRESSION_SNAPPY
        assert stored.record.num_elements == tree.get("load", {}).get("count", 0)
    else:
        expected = ParseDict(tree["expected"], snapreg.SnapshotMetadataRecord())
        expected.graph_hash = expected.graph_hash or stored.record.graph_hash
        assert stored.record == expected
    files = {f"{directory}/{file.path}": file.size for file in stored.files}
    assert files == {
        f"{TREES.resolve()}/{name}/{path}": size
        for path, size in tree["files"].items()
        if not path.startswith("7987267729663081083/")  # the orphan
    }
    answer = registry.lookup(stored.record.graph_hash, volume=stored.volume)
    assert (answer is None) == ("unfin" in name)


def test_orphans_are_reported_and_a_second_import_adds_nothing(samples):
    registry, findings = samples
    orphans = [(Path(f.uri).name, f.bytes) for f in findings if f.outcome == "orphan"]
    assert orphans == [("7987267729663081083", 300)]
    before = list(registry.list_snapshots())
    inside = TREES / "save_plain/12572391701662965286/00000000.shard"
    assert kinds(import_paths(registry, inside)) == ["known"]
    again = import_paths(registry, [f"{TREES}/legacy/../", f"file://{TREES}/save_plain/"])
    assert kinds(again) == [kind.replace("imported", "known") for kind in kinds(findings)]
    assert list(registry.list_snapshots()) == before


def test_a_lost_registry_is_rebuilt_and_no_file_changes(server, fresh, root):
    made = make(server, root, "a", name="images", labels={"team": "vision"})
    begin(server.client(), root, "b")
    for name, data in contents(TREES / "save_plain").items():
        write(f"{root}/saved/{name}", data)
    for name, data in contents(TREES / "distributed_done").items():
        write(f"{root}/spread/{name}", data)
    before = contents(root)
    assert kinds(import_paths(fresh, root)) == ["imported", "unfinished", "imported", "imported"]
    assert kinds(import_paths(fresh, root)) == ["known", "unfinished", "known", "known"]
    assert contents(root) == before
    assert fresh.materialize("a", root, never) == made.uri
    found = fresh.lookup("a")
    assert (found.id, found.run_id, found.labels) == (made.id, "maker", {"team": "vision"})


def test_a_path_may_be_above_roots_or_inside_one(server, fresh, tmp_path):
    first = make(server, tmp_path / "teams/one", "a")
    make(server, tmp_path / "teams/two", "a")
    copy_tree("save_plain", tmp_path / "teams/one/unregistered-0123")
    (tmp_path / "teams/loop").symlink_to(tmp_path)
    assert kinds(import_paths(fresh, first.uri)) == ["imported"]
    assert kinds(import_paths(fresh, tmp_path)) == ["known", "left", "imported"]


def test_the_newest_whole_directory_of_a_key_wins(server, registry, fresh, tmp_path):
    made = []
    for _ in range(3):
        made.append(make(server, tmp_path, "a"))
        registry.delete(made[-1].id)
    for snapshot in made:  # as if each had been made through a registry of its own
        Path(snapshot.uri).with_name(layout.RETIRED).unlink(missing_ok=True)
        Path(snapshot.uri).with_name(layout.COMPLETE).touch()
    write(f"{made[2].uri}/part", b"short")
    assert sorted(kinds(import_paths(fresh, tmp_path))) == ["damaged", "imported", "imported"]
    assert (fresh.lookup("a").id, state(fresh, made[0])) == (made[1].id, snapreg.DUPLICATE)


def test_what_was_retired_stays_retired(server, registry, fresh, tmp_path):
    registry.invalidate(make(server, tmp_path, "a").id)
    copy_tree("save_plain", tmp_path / "saved")
    registry.invalidate(import_paths(registry, tmp_path / "saved")[0].snapshot_id)
    assert kinds(import_paths(registry, tmp_path)) == ["left", "left"]
    import_paths(fresh, tmp_path)
    assert fresh.lookup("a") is None


@pytest.mark.parametrize("abandoned", [False, True])
def test_a_finalize_that_a_restore_forgot_is_made_good(server, registry, tmp_path, abandoned):
    job, where = server.client(), open_root(tmp_path)
    claim, directory = begin(job, tmp_path, "a")
    built = snapreg.Snapshot(path=layout.data_of(claim.snapshot), format="parts")
    built.MergeFrom(claim.snapshot)
    built.files.extend(where.seal(built.path, where.locate(built.path), lambda target: False))
    layout.describe(where, built)
    layout.add_mark(where, directory, layout.COMPLETE)
    if abandoned:
        job.close()

    assert kinds(import_paths(registry, tmp_path)) == ["imported"]
    assert kinds(import_paths(registry, tmp_path)) == ["known"]
    job.close()
    with snapreg.Client(server.address) as reader:
        assert reader.materialize("a", tmp_path, never) == f"{tmp_path}/{directory}/data"
        assert reader.lookup("a").format == "parts"
        registry.invalidate(reader.lookup("a").id)
        assert kinds(collection.plan(registry, tmp_path).findings) == ["spared"]
    assert kinds(collection.collect(registry, collection.plan(registry, tmp_path))) == ["deleted"]
    assert not (tmp_path / directory).exists()


def test_a_copy_of_a_root_is_imported_once_it_has_a_marker(server, registry, tmp_path):
    original, copy = make(server, tmp_path / "old", "a"), tmp_path / "new"
    shutil.copytree(tmp_path / "old", copy, ignore=shutil.ignore_patterns(MARKER))
    (finding,) = import_paths(registry, copy)
    assert (finding.outcome, MARKER in finding.detail) == ("failed", True)
    write(copy / MARKER / "id", b"copy\r\n")
    assert kinds(import_paths(registry, copy)) == ["imported"]
    assert registry.materialize("a", copy, never) == f"{copy}/{original.path}"


def test_damaged_entries_are_named_and_the_rest_go_on(server, fresh, tmp_path):
    shard = "12572391701662965286/00000000.shard"
    write(copy_tree("save_plain", tmp_path / "garbled") / "snapshot.metadata", b"\xff\xff")
    write(copy_tree("save_plain", tmp_path / "emptied") / shard / "00000000.snapshot", b"")
    shutil.rmtree(copy_tree("save_plain", tmp_path / "no_data") / shard)
    write(copy_tree("distributed_done", tmp_path / "error") / "ERROR")
    copy_tree("save_plain", tmp_path / os.fsdecode(b"latin\xe9"))
    copy_tree("save_plain", tmp_path / "whole")
    write(Path(make(server, tmp_path, "a").uri).with_name(layout.DESCRIPTION), b"{")
    refused = make(server, tmp_path, "b")
    refused.labels["a=b"] = "c"
    Path(refused.uri).with_name(layout.DESCRIPTION).unlink()
    layout.describe(open_root(tmp_path), refused)
    make(server, tmp_path, "c")

    findings = import_paths(fresh, [tmp_path, tmp_path / "nowhere"])
    assert sorted(kinds(findings)) == ["damaged"] * 7 + ["failed"] + ["imported"] * 2
    assert len(list(fresh.list_snapshots())) == 2


def test_text_metadata_may_have_been_through_an_editor(registry, tmp_path):
    metadata = copy_tree("distributed_done", tmp_path / "a/data") / "snapshot.metadata"
    metadata.write_bytes(b"\xef\xbb\xbf\r\n" + metadata.read_bytes().replace(b"\n", b"\r\n"))
    copy_tree("distributed_done", tmp_path / "b/data")
    assert kinds(import_paths(registry, tmp_path)) == ["imported"] * 2
    edited, clean = registry.list_snapshots()
    assert (edited.metadata, edited.record.graph_hash) == (clean.metadata, clean.record.graph_hash)


def test_a_new_write_retires_the_old_entry(registry, tmp_path):
    def rewrite(name):
        shutil.copytree(TREES / name, tmp_path / "saved", dirs_exist_ok=True)
        import_paths(registry, tmp_path)
        return [snapshot.state for snapshot in registry.list_snapshots()]

    assert rewrite("save_plain") == [snapreg.FINALIZED]
    assert rewrite("save_unfinalized") == [snapreg.WRITING, snapreg.INVALID]
    assert rewrite("save_snappy") == [snapreg.FINALIZED, snapreg.ABANDONED, snapreg.INVALID]


def test_a_tree_that_lost_a_shard_returns_only_with_it(registry, tmp_path):
    shard = next(copy_tree("save_sharded", tmp_path / "saved").glob("*/00000001.shard"))
    key = import_paths(registry, tmp_path)[0].graph_hash
    shard.rename(tmp_path / "away")
    for _ in range(2):
        assert kinds(import_paths(registry, tmp_path)) == ["damaged"]
        assert registry.lookup(key) is None
    (tmp_path / "away").rename(shard)
    assert kinds(import_paths(registry, tmp_path)) == ["imported"]
    assert registry.lookup(key).file_count == 5


def mangled(data):
    def splice(cut):
        start, length, insert = cut
        return data[:start] + insert + data[start + length :]

    cuts = st.tuples(st.integers(0, len(data)), st.integers(0, 60), st.binary(max_size=6))
    return cuts.map(splice)


def test_no_metadata_crashes_import(registry, tmp_path):
    trees = [copy_tree(name, tmp_path / name) for name in ("save_plain", "distributed_done")]
    originals = [(tree / "snapshot.metadata").read_bytes() for tree in trees]

    @settings(max_examples=120)
    @given(st.sampled_from(trees), st.one_of(*map(mangled, originals), st.binary()))
    def check(tree, data):
        write(tree / "snapshot.metadata", data)
        found = set(kinds(import_paths(registry, tree))) - {"orphan"}
        assert len(found) == 1 and found < {"imported", "known", "unfinished", "damaged"}

    check()


def test_no_description_crashes(server, tmp_path):
    directory = layout.directory_of(make(server, tmp_path, "a"))
    file = tmp_path / directory / layout.DESCRIPTION
    original = file.read_bytes()
    good = json.loads(original)
    names = st.sampled_from([field.name for field in snapreg.Snapshot.DESCRIPTOR.fields] + ["size"])
    values = st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("\ud800"),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
        max_leaves=4,
    )
    documents = st.one_of(
        values,
        values.map(lambda value: {**good, "snapshot": value}),
        st.builds(lambda k, v: {**good, "snapshot": {**good["snapshot"], k: v}}, names, values),
    )

    @settings(max_examples=400)
    @given(mangled(original) | documents.map(lambda value: json.dumps(value).encode()))
    def check(data):
        file.write_bytes(data)
        with suppress(snapreg.Error):
            assert (
                layout.directory_of(layout.description(open_root(tmp_path), directory)) == directory
            )

    check()


@pytest.mark.parametrize(
    "name", [n for n in MANIFEST if "load" in MANIFEST[n] and "unfin" not in n]
)
def test_load_opens_each_saved_sample(tf, samples, name):
    registry, tree = samples[0], MANIFEST[name]
    (stored,) = registry.list_snapshots(name=name)
    dataset = snapreg.tf.load(stored.record.graph_hash, TREES, registry=registry)
    assert len(list(dataset)) == dataset.cardinality() == tree["load"]["count"]
    if "sorted_values" in tree["load"]:
        assert sorted(numbers(dataset)) == tree["load"]["sorted_values"]
    else:
        assert str(list(dataset)) == str(list(tf.data.Dataset.load(stored.uri)))
    assert [pin.run_id for pin in registry.get_snapshot(stored.id).pinned_by] == [registry.run_id]


@pytest.mark.parametrize("compression", [None, "GZIP", "SNAPPY"])
def test_load_finds_the_compression_and_keeps_one_order(tf, registry, tmp_path, compression):
    path = str(tmp_path / "saved")
    shards = os.cpu_count() % 30 + 1
    tf.data.Dataset.range(100).save(path, compression, shard_func=lambda x: x % shards)
    key = import_paths(registry, tmp_path)[0].graph_hash
    assert numbers(snapreg.tf.load(key, path, registry=registry)) == list(range(100))


def test_load_raises_rather_than_give_short_or_other_data(tf, registry, tmp_path):
    def imported(name):
        path = copy_tree("save_sharded", tmp_path / name)
        return path, next(path.glob("*/00000001.shard/*"))

    def load(path, root=tmp_path):
        return snapreg.tf.load(
            registry.lookup(keys[path.name]).record.graph_hash, root, registry=registry
        )

    (early, lost_early), (late, cut_late), (again, _) = map(imported, ["early", "late", "again"])
    lost_early.unlink()
    keys = {finding.name: finding.graph_hash for finding in import_paths(registry, tmp_path)}
    os.truncate(cut_late, 30)
    opened = load(again)
    tf.data.Dataset.range(10).save(str(again))

    with pytest.raises(tf.errors.OpError, match="10 elements"):
        list(load(early))
    with pytest.raises(snapreg.NotFound, match="was imported from"):
        load(early, root=late)
    assert sorted(numbers(opened)) == list(range(0, 20, 2))
    for path in (late, again):
        with pytest.raises(snapreg.Damaged):
            load(path)
        assert registry.lookup(keys[path.name]) is None


def test_a_pipeline_is_reused_after_its_registry_was_lost(tf, registry, fresh, tmp_path):
    pipeline = tf.data.Dataset.range(10).map(lambda x: x * 2)
    snapreg.tf.snapshot(pipeline, tmp_path, registry=registry)
    before = contents(tmp_path)
    import_paths(fresh, tmp_path)
    assert numbers(snapreg.tf.snapshot(pipeline, tmp_path, registry=fresh)) == numbers(pipeline)
    assert sum(snapshot.reuse_count for snapshot in fresh.list_snapshots()) == 1
    assert contents(tmp_path) == before


@pytest.mark.filterwarnings("error::FutureWarning")
def test_an_element_spec_of_any_bytes_is_read_back(tmp_path):
    snapshot, root = snapreg.Snapshot(id="0" * 32), open_root(tmp_path)
    snapshot.record.graph_hash, snapshot.metadata.element_spec = "a", bytes(range(256))
    snapshot.path = layout.data_of(snapshot)
    root.make_directory(snapshot.path)
    layout.describe(root, snapshot)
    assert layout.description(root, layout.directory_of(snapshot)) == snapshot
