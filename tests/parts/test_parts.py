import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import snapreg
from snapreg._datasets import inspection, parts
from snapreg._datasets.building import Recipe
from snapreg._datasets.parts import assembling
from snapreg._storage.roots import open_root
from snapreg.files import collection, importing, verification
from snapreg_server.testing import Server
from tests.support.processes import eventually


@pytest.fixture
def database(tmp_path):
    return f"sqlite:///{tmp_path}/snapreg.db"


class Words:
    """A dataset with a part for each word."""

    def __init__(self, words, before=lambda word: None):
        self.words, self.before, self.built = words, before, []

    def recipe(self, index):
        word = self.words[index]

        def build(directory):
            self.before(word)
            self.built.append(word)
            Path(directory, "word").write_text(word)

        return Recipe(f"word-{word}", build)

    def arguments(self, registry, root):
        plan = parts.Plan(len(self.words), self.recipe, "words")
        return registry, open_root(root), plan, None, "raise"

    def get(self, registry, root):
        return parts.get(*self.arguments(registry, root))


def text(directories):
    return "".join(Path(directory.local(), "word").read_text() for directory in directories)


def test_a_whole_is_reused_in_one_claim_and_found_by_its_key(server, registry, root):
    words = Words("abca")
    first = words.get(registry, root)
    other = server.client(run_id="other")
    again = words.get(other, root)
    assert [s.name for s in registry.list_snapshots(read_by="other")] == ["words"]
    assert text(first.parts) == text(again.parts) == "abca"
    assert words.built == list("abc")
    whole = first.directory.snapshot
    assert list(whole.inputs) == [part.snapshot.id for part in again.parts[:3]]
    assert text(parts.load(other, open_root(root), whole.record.graph_hash).parts) == "abca"


def test_a_failed_build_resumes_and_a_changed_list_builds_only_what_is_new(registry, tmp_path):
    words = Words("abcd", lambda word: 1 / (word != "c"))
    with pytest.raises(ZeroDivisionError):
        words.get(registry, tmp_path)
    assert not list(registry.list_snapshots(pinned=True))
    assert {f.outcome for f in collection.plan(registry, tmp_path).findings} <= {"kept", "left"}
    words = Words("xabcd")
    assert text(words.get(registry, tmp_path).parts) == "xabcd"
    assert words.built == list("xcd")


def test_a_part_retired_meanwhile_is_no_failure_of_the_wholes_key(registry, tmp_path):
    def retire_the_first(word):
        if word == "b":
            registry.invalidate(registry.lookup("word-a").id)

    with pytest.raises(snapreg.InputsChanged, match="An input was invalidated"):
        Words("ab", retire_the_first).get(registry, tmp_path)
    (whole,) = registry.list_snapshots(state=snapreg.ABANDONED)
    assert not whole.writer.failed  # or three such jobs would make a waiter give up
    assert text(Words("ab").get(registry, tmp_path).parts) == "ab"


def test_jobs_divide_the_parts(server, tmp_path):
    together = threading.Barrier(3, timeout=60)
    words = Words("abcdef", lambda word: together.wait())
    with ThreadPoolExecutor(3) as pool:
        wholes = list(pool.map(lambda _: words.get(server.client(), tmp_path), range(3)))
    assert sorted(words.built) == list("abcdef")
    assert len({whole.directory for whole in wholes}) == 1


@pytest.mark.parametrize("harm", ["remove", "edit", "invalidate"])
def test_only_a_damaged_or_retired_part_is_built_again(registry, tmp_path, harm):
    words = Words("abc")
    part = words.get(registry, tmp_path).parts[1]
    if harm == "remove":
        shutil.rmtree(Path(part).parent)
    elif harm == "edit":
        os.chmod(f"{part}/word", 0o644)
        Path(part, "word").write_text("X")
    else:
        registry.invalidate(part.snapshot.id)
    assert text(words.get(registry, tmp_path).parts) == "abc"
    assert words.built == list("abcb")


def test_marks_that_a_power_cut_lost_cost_no_build(registry, tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "SAME_HOST_GRACE_SECONDS", 0)
    words = Words("abc")
    words.get(registry, tmp_path)
    for mark in [*tmp_path.glob("*/COMPLETE"), *tmp_path.glob("*/made/*")]:
        mark.unlink()
    assert text(words.get(registry, tmp_path).parts) == "abc"
    assert words.built == list("abc")


def test_invalidating_a_whole_builds_all_its_parts_again(registry, tmp_path):
    words = Words("ab")
    registry.invalidate(words.get(registry, tmp_path).directory.snapshot.id)
    assert text(words.get(registry, tmp_path).parts) == "ab"
    assert words.built == list("abab")


def test_deep_verification_of_a_part_stops_the_reuse_of_its_whole(registry, tmp_path):
    words = Words("ab")
    file = Path(words.get(registry, tmp_path / "root").parts[0], "word")
    before = file.stat()
    file.chmod(0o644)
    file.write_text("X")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    verification.verify(registry, tmp_path / "root", deep=True)
    assert not list(registry.list_snapshots(name="words", state=snapreg.FINALIZED))
    assert text(words.get(registry, tmp_path / "root").parts) == "ab"


def test_a_stream_gives_parts_as_they_come_and_never_ends_short(registry, tmp_path):
    go = threading.Event()
    words = Words("abc", lambda word: word == "a" or (go.wait(60) and 1 / (word != "c")))
    stream = iter(parts.Stream(*words.arguments(registry, tmp_path)))
    assert text([next(stream)]) == "a"
    go.set()
    assert text([next(stream)]) == "b"
    with pytest.raises(ZeroDivisionError):
        next(stream)
    stream = parts.Stream(*Words("abc").arguments(registry, tmp_path))
    assert text(stream) == text(stream) == text(stream.whole().parts) == "abc"
    stream.release()


def test_a_stream_waits_a_moment_for_its_first_part_before_it_builds_on(
    server, registry, tmp_path, monkeypatch
):
    def until_awaited(word):
        (claim,) = other.list_snapshots(graph_hash="word-a")
        begun.set()
        eventually(lambda: other.get_snapshot(claim.id).waiters)

    monkeypatch.setattr(assembling, "_SHARE_TO_WAIT", 10**5)
    begun, other, first_was_ready = threading.Event(), server.client(), {}
    mine = Words("abc", lambda word: first_was_ready.update({word: bool(other.lookup("word-a"))}))
    with ThreadPoolExecutor() as pool:
        pool.submit(Words("a", until_awaited).get, other, tmp_path)
        assert begun.wait(30)
        assert text(parts.Stream(*mine.arguments(registry, tmp_path))) == "abc"
    assert first_was_ready == {"b": False, "c": True}


def test_many_parts_make_one_line_of_progress(registry, tmp_path, caplog):
    Words("abcdef").get(registry, tmp_path)
    assert caplog.messages == ["snapreg: building the parts of 'words'"]


def test_collection_keeps_the_parts_of_a_pinned_whole_and_takes_all_later(registry, tmp_path):
    root = tmp_path / "root"
    whole = Words("abc").get(registry, root)
    collection.collect(registry, collection.plan(registry, root, max_size=0))
    assert text(whole.parts) == "abc"
    whole.release()
    collection.collect(registry, collection.plan(registry, root, max_size=0))
    assert os.listdir(root) == [".snapreg-volume"]


def test_a_copied_root_keeps_its_whole_and_its_parts(registry, tmp_path):
    words = Words("abc")
    words.get(registry, tmp_path / "root")
    shutil.copytree(tmp_path / "root", tmp_path / "copy")
    Words("z").get(registry, tmp_path / "root")
    Words("z").get(registry, tmp_path / "copy")  # which makes it a volume of its own
    whole = words.get(registry, tmp_path / "copy")
    assert words.built == list("abc")
    assert all(part.startswith(str(tmp_path / "copy")) for part in whole.parts)
    assert [part.snapshot.id for part in whole.parts] == list(whole.directory.snapshot.inputs)


def test_an_import_into_a_new_registry_brings_both(registry, tmp_path):
    words = Words("abc")
    words.get(registry, tmp_path / "root")
    with Server(f"sqlite:///{tmp_path}/new.db") as server:
        importing.import_paths(server.client(), [tmp_path / "root"])
        assert text(words.get(server.client(), tmp_path / "root").parts) == "abc"
        assert len(list(server.client().list_snapshots())) == 4


def test_a_short_list_has_a_part_for_each_input():
    assert parts.cut("abc") == [range(1), range(1, 2), range(2, 3)]
    assert parts.cut([]) == []


@pytest.mark.parametrize("name", [lambda n: Path(f"{n}.txt"), lambda n: {"file": f"{n}.txt"}])
def test_one_more_input_in_a_long_list_changes_few_parts(name):
    def cut(numbers):
        return {tuple(numbers[s.start : s.stop]) for s in parts.cut(map(name, numbers), 100)}

    numbers = list(range(3000))
    before = cut(numbers)
    new = [len(cut([*numbers[:at], -at, *numbers[at:]]) - before) for at in range(1, 3000, 100)]
    assert len(before) == 100 and max(new) <= 3 and sum(new) < 1.3 * len(new)


def test_inputs_with_one_name_are_still_divided():
    assert max(map(len, parts.cut([object()] * 5000, 100))) < 500
