"""Keys, streams, executors and roots."""

import multiprocessing
import os
import pickle
import random
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import snapreg
from snapreg._keys import at_import
from tests.support import needs
from tests.support.processes import free_port


@pytest.fixture
def files(tmp_path):
    (tmp_path / "corpus").mkdir()
    for name in "abcd":
        (tmp_path / "corpus" / name).write_text(f"{name}1 {name}2")
    return sorted((tmp_path / "corpus").iterdir())


ALL = ["a1", "a2", "b1", "b2", "c1", "c2", "d1", "d2"]


def split(path):
    for word in path.read_text().split():
        yield {"word": word, "pid": os.getpid()}


def words(rows):
    return [row["word"] for row in rows]


def parts_built(registry):
    return sum("part_of" in s.labels and s.finalized_at > 0 for s in registry.list_snapshots())


def test_only_a_changed_or_new_input_is_built_again(make, registry, files):
    first = make(split, files[1:])
    assert make(split, files[1:]).snapshot.id == first.snapshot.id
    assert (first.snapshot.name, first.snapshot.record.num_elements) == ("split", 6)
    files[2].write_text("new")
    assert words(make(split, files)) == ["a1", "a2", "b1", "b2", "new", "d1", "d2"]
    assert parts_built(registry) == 5
    assert words(first) == ALL[2:]


def test_a_file_that_the_build_turns_out_to_read_counts_for_the_whole(make, registry, tmp_path):
    folder = str(tmp_path).encode()  # as bytes, it names no file that the key could see

    def look_up(name):
        yield {"word": Path(folder.decode(), name + ".txt").read_text()}

    for name in "xy":
        (tmp_path / f"{name}.txt").write_text("old")
    for text in ("old", "new", "new", "old"):
        (tmp_path / "y.txt").write_text(text)
        assert words(make(look_up, ["x", "y"])) == ["old", text]
    assert parts_built(registry) == 3


def test_rows_made_from_rows_follow_them(make, registry, files):
    def loud(first):
        return make(lambda index: {"word": first[index]["word"].upper()}, [0])

    first = make(split, files)
    second = loud(first)
    assert words(second) == ["A1"] and loud(first).snapshot.id == second.snapshot.id
    registry.invalidate(first.snapshot.id)
    assert registry.get_snapshot(second.snapshot.id).snapshot.state == snapreg.INVALID


class Gate:
    """Holds the build of the input "b" until it is opened."""

    def __init__(self):
        self.opened, self.reached = threading.Event(), threading.Event()

    def __snapreg_key__(self):
        return None

    def split(self, path):
        if path.name == "b":
            self.reached.set()
            assert self.opened.wait(60)
        return split(path)


def test_a_stream_gives_rows_and_batches_before_the_rest_is_built(make, files, tmp_path):
    gate = Gate()
    rows = make(gate.split, files, stream=True)
    one_by_one, batches = iter(rows), rows.batches(2)
    assert next(one_by_one)["word"] == rows[0]["word"] == "a1"
    assert next(batches)["word"] == ["a1", "a2"]
    gate.reached.wait(60)
    (tmp_path / "checkpoint").write_text("1")
    assert words(make(split, files[:1])) == ALL[:2]
    os.listdir(tmp_path)  # nothing that the trainer reads meanwhile is an input of the build
    gate.opened.set()
    assert words(one_by_one) == ALL[1:] and len(list(batches)) == 3 and len(rows) == 8
    (tmp_path / "checkpoint").unlink()
    assert make(gate.split, files, stream=True).snapshot.id == rows.snapshot.id


@pytest.mark.parametrize("stream", [False, True])
def test_inputs_that_change_in_mid_build_are_never_mixed(make, files, stream):
    gate, seen = Gate(), []
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(
            lambda: seen.extend(row["word"] for row in make(gate.split, files, stream=stream))
        )
        gate.reached.wait(60)
        files[0].write_text("new")
        files[2].write_text("new")
        gate.opened.set()
        with pytest.raises(snapreg.InputsChanged):
            reading.result()
    assert seen in ([ALL[:2], ALL[:4]] if stream else [[]])
    assert words(make(gate.split, files)) == ["new", "b1", "b2", "new", "d1", "d2"]


def test_a_value_that_changes_under_a_stream_stores_nothing_wrong(make, files):
    gate, suffix = Gate(), "!"

    def shout(path):
        return [{"word": row["word"] + suffix} for row in gate.split(path)]

    rows = make(shout, files, stream=True)
    gate.reached.wait(60)
    suffix = "?"
    gate.opened.set()
    with pytest.raises(snapreg.InputsChanged, match="suffix"):
        len(rows)
    suffix = "!"
    assert words(make(shout, files)) == [word + "!" for word in ALL]


def test_an_input_that_changes_under_a_stream_stores_nothing_wrong(make, files):
    gate, given = Gate(), {"word": "old", "more": ["old"]}

    def late(example):
        list(gate.split(files[1]))
        return example

    rows = make(late, [given], stream=True)
    gate.reached.wait(60)
    given["more"][0] = "new"
    gate.opened.set()
    with pytest.raises(snapreg.InputsChanged, match="The input"):
        len(rows)
    assert make(late, [{"word": "old", "more": ["old"]}])[0]["more"] == ["old"]


def test_changing_directory_under_a_stream_stores_nothing_wrong(make, files, monkeypatch, tmp_path):
    gate = Gate()
    (tmp_path / "b").write_text("other")
    monkeypatch.chdir(files[1].parent)
    rows = make(gate.split, [Path("b")], stream=True)
    gate.reached.wait(60)
    monkeypatch.chdir(tmp_path)
    gate.opened.set()
    with pytest.raises(snapreg.InputsChanged, match="working directory"):
        len(rows)
    monkeypatch.chdir(files[1].parent)
    assert words(make(gate.split, [Path("b")])) == ["b1", "b2"]


def counting():
    seen = []
    return lambda n: seen.append(n) or {"x": len(seen)}, range(3), "seen"


def drawing():
    generator = random.Random(0)
    return lambda n: {"x": generator.random()}, range(3), "generator"


def sharing():
    generator = random.Random(0)
    return lambda pair: {"x": pair[1].random()}, [(n, generator) for n in range(3)], r"input \(2"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", [counting, drawing, sharing])
def test_state_that_carries_over_between_inputs_stores_nothing(make, registry, case, stream):
    function, inputs, name = case()
    with pytest.raises(snapreg.InputsChanged, match=name):
        len(make(function, inputs, stream=stream))
    assert parts_built(registry) == 0


def test_state_that_carries_over_in_a_worker_stores_nothing(make, registry):
    with ThreadPoolExecutor(1) as pool, pytest.raises(snapreg.InputsChanged, match="generator"):
        make(*drawing()[:2], executor=pool)
    assert parts_built(registry) == 0


@pytest.mark.parametrize("last", [3, "no number"])
def test_parts_are_retired_if_a_check_that_was_put_off_fails(make, registry, monkeypatch, last):
    monkeypatch.setattr("snapreg._rows.state._CHEAP_SECONDS", -1)
    monkeypatch.setattr("snapreg._rows.state._WORK_PER_CHECK", 1e9)
    seen = []

    def late(n):
        seen.extend(range(n))
        return {"x": len(seen)}

    with pytest.raises(snapreg.InputsChanged if last == 3 else TypeError):
        make(late, [0, 1, 2, last])
    assert [s.labels["part"] for s in registry.list_snapshots(state=snapreg.FINALIZED)] == ["0"]


def test_caches_unseeded_draws_and_an_inputs_own_generator_are_no_state(make):
    cache = {}

    def draw(generator):
        cache[len(cache)] = random.getrandbits(10**7)
        return {"x": generator.random()}

    random.seed()
    at_import.note_unseeded()
    rows = make(draw, [random.Random(n) for n in range(3)], ignore="cache")
    assert [row["x"] for row in rows] == [random.Random(n).random() for n in range(3)]


def test_a_function_may_add_to_the_dict_that_it_is_given(make):
    def shout(example):
        example["word"] += "!"
        return example

    assert words(make(shout, [{"word": "a"}] * 2, stream=True)) == ["a!", "a!"]


@pytest.mark.parametrize("first", [lambda text: text[0], lambda text: next(iter(text))])
def test_no_error_of_a_stream_looks_like_its_end(make, first):
    class Wrapper:  # as PyTorch's `Subset`, which Python iterates by index
        def __getitem__(self, index):
            return rows[index]

    rows = make(lambda text: {"word": first(text)}, ["a", "", "c"], stream=True)
    with pytest.raises(RuntimeError, match=r"IndexError|StopIteration"):
        list(Wrapper())


def test_releasing_a_stream_stops_it(make, registry, files):
    gate = Gate()
    rows = make(gate.split, files, stream=True)
    gate.reached.wait(60)
    rows.release()
    gate.opened.set()
    with pytest.raises(snapreg.Misuse, match="released"):
        len(rows)
    assert parts_built(registry) == 2


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_process_pool_builds_the_parts(make, files, method):
    suffix = "!"

    def shout(path):
        for word in path.read_text().split():
            yield {"word": word + suffix, "pid": os.getpid()}

    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        rows = make(shout, files, executor=pool, stream=method != "fork")
        assert words(rows) == [word + "!" for word in ALL]
        with pytest.raises(ZeroDivisionError):
            make(lambda n: {"x": 1 / n}, [1, 0], executor=pool)
    assert os.getpid() not in {row["pid"] for row in rows}
    assert make(shout, files).snapshot.id == rows.snapshot.id


def test_a_worker_that_sees_other_inputs_stores_nothing(make, registry, files, monkeypatch):
    monkeypatch.chdir(files[0].parent)
    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(1, spawn, os.chdir, (files[0].parents[1],))
    with pool, pytest.raises(snapreg.InputsChanged, match=r'worker differs .* the file "a"'):
        make(lambda path: {"found": path.exists()}, [Path("a")], executor=pool)
    assert parts_built(registry) == 0


def test_a_dask_cluster_builds_the_parts(make, files):
    distributed = needs.package("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", worker_dashboard_address=None, **options) as c,
        distributed.Client(c) as dask,
    ):
        rows = make(
            lambda path: ({"word": w, "pid": os.getpid()} for w in path.read_text().split()),
            files,
            executor=dask.get_executor(),
        )
        workers = set(dask.run(os.getpid).values())
    assert words(rows) == ALL and {row["pid"] for row in rows} <= workers


def test_rows_under_a_url_are_built_streamed_reused_and_pickled(make, files, s3_bucket):
    root = f"{s3_bucket}/rows"
    with ThreadPoolExecutor(2) as pool:
        assert words(make(split, files, root=root, stream=True, executor=pool)) == ALL
    rows = make(split, [*files], root=root)
    assert rows.snapshot.reuse_count == 1 and rows.snapshot.uri.startswith(root)
    assert sorted(next(pickle.loads(pickle.dumps(rows)).batches(8, seed=0))["word"]) == ALL


def test_a_job_may_go_on_without_the_registry(make, files):
    with snapreg.Client(f"127.0.0.1:{free_port()}", timeout=0.2) as nobody:
        assert words(make(split, files, registry=nobody, on_unavailable="compute")) == ALL
