import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import os
import pickle
import subprocess
import sys
import time
import types
from pathlib import Path

import fsspec
import pytest

from snapreg._keys.keys import make_key
from snapreg.errors import InputsChanged, Unhashable


@dataclasses.dataclass
class Config:
    size: int


@dataclasses.dataclass
class OtherConfig:
    size: int


class Split(enum.IntEnum):
    TRAIN = 1
    TEST = 2


class Tagged(str):
    pass


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content="abc", mtime_ns=10**18):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    os.utime(path, ns=(mtime_ns, mtime_ns))
    return path


def key_of(*sources):
    return make_key({}, sources=sources)


def test_different_parameters_have_different_keys():
    extended = Config(1)
    extended.extra = 2
    values = [
        *(1, 1.0, "1", b"1", True, None, "None", 0.0, -0.0, 0.1 + 0.2, 0.3, float("nan"), "\udc80"),
        *([1], (1,), {1}, [[1]], [1, 2], [2, 1], ["ab", "c"], ["a", "bc"], [], {}, ""),
        *({1: 2}, {"1": 2}, {2: 1}, [[1, 2]], {"size": 1}, argparse.Namespace(size=1)),
        *(types.SimpleNamespace(size=1), decimal.Decimal("1"), decimal.Decimal("2")),
        *(Config(1), Config(2), OtherConfig(1), extended, collections.namedtuple("N", "size")(1)),
        *(Split.TRAIN, Split.TEST, Path("1"), Path("2"), datetime.date(2020, 1, 1), "2020-01-01"),
        *(collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)),
    ]
    assert len({make_key(value) for value in values}) == len(values)


def test_order_of_dicts_and_sets_is_ignored_in_any_process():
    code = (
        "import sys; from snapreg._keys.keys import make_key;"
        "print(make_key({'b': set('abcdef'), 1: None}));"
        "assert not {'fsspec', 'tensorflow'} & set(sys.modules)"
    )
    env = os.environ | {"PYTHONHASHSEED": "random"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert printed.strip() == make_key({1: None, "b": set("fedcba")})


@pytest.mark.parametrize("value", [object(), len, lambda: 1, Config, iter([]), Tagged("a")])
def test_opaque_parameters_are_refused_by_place(value):
    with pytest.raises(Unhashable, match=r"params\['steps'\]\[1\]\.size is a "):
        make_key({"steps": [0, Config(value)]})


def test_a_cycle_is_refused():
    params = []
    params.append(params)
    with pytest.raises(Unhashable, match="contains itself"):
        make_key(params)


@pytest.mark.parametrize("source", ["d/sub/a.txt", "d", "d/**/*.txt", "d/s*"])
@pytest.mark.parametrize("change", [{"content": "longer"}, {"mtime_ns": 10**18 + 1000}])
def test_a_modified_file_changes_the_key_and_fails_the_check(source, change):
    write("d/sub/a.txt")
    key = key_of(source)
    key.check_inputs()
    write("d/sub/a.txt", **change)
    after = key_of(source)
    assert after != key
    assert after.ingredients["parameters"] == key.ingredients["parameters"]
    assert after.ingredients["input_files"] != key.ingredients["input_files"]
    with pytest.raises(InputsChanged, match=r"a\.txt' was modified"):
        key.check_inputs()


def test_a_small_file_rewritten_with_its_size_and_time_changes_the_key():
    os.truncate(write("d/huge"), 2**40)  # sparse, and far too large to read
    write("d/labels.txt", "abc")
    key = key_of("d")
    write("d/labels.txt", "abd")
    assert key_of("d") != key
    with pytest.raises(InputsChanged, match=r"labels\.txt' was modified"):
        key.check_inputs()


@pytest.mark.parametrize(
    ("tick", "scheme"), [(10**7 + 1, ""), (10**9, ""), (10**9, "local://")]
)  # the last goes through fsspec
def test_a_large_file_rewritten_on_a_coarse_clock_changes_the_key(tick, scheme, tmp_path):
    def rewrite():
        now = time.time_ns() // tick * tick
        os.utime("large", ns=(now, now))

    os.truncate(write("large"), 2**30)
    rewrite()
    key = key_of(f"{scheme}{tmp_path}/large")
    rewrite()
    with pytest.raises(InputsChanged, match="large' was modified"):
        key.check_inputs()


@pytest.mark.parametrize("source", ["d", "d/*.txt"])
def test_added_and_removed_files_fail_the_check(source):
    write("d/a.txt")
    before = key_of(source)
    added = write("d/b.txt")
    after = key_of(source)
    with pytest.raises(InputsChanged, match=r"b\.txt' was added"):
        before.check_inputs()
    added.unlink()
    before.check_inputs()
    with pytest.raises(InputsChanged, match=r"b\.txt' was removed"):
        after.check_inputs()


def test_a_source_that_disappears_fails_the_check():
    key = key_of(write("a.txt"))
    os.remove("a.txt")
    with pytest.raises(InputsChanged, match=r"a\.txt"):
        key.check_inputs()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("missing", "missing' does not exist"),
        ("*.csv", "matches no file"),
        ("memory://missing", "does not exist"),
        ("nowhere://a", "Cannot open"),
        ("", "empty path"),
        (3, "takes paths"),
        (os.devnull, "device"),
    ],
)
def test_bad_sources_are_refused(source, cause):
    with pytest.raises(Unhashable, match=cause):
        key_of(source)


def test_spellings_of_one_path_agree(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("d/a[1].txt")
    spellings = ["d", "./d/", "d/../d", "~/d", tmp_path / "d", f"file://{tmp_path}/d", "d/a[1].txt"]
    assert {make_key({}, sources=source) for source in spellings} == {key_of("d")}


def test_order_counts_in_a_list_of_sources_but_not_in_a_set():
    write("a"), write("b")
    assert key_of("a", "b") != key_of("b", "a")
    assert make_key({}, sources={"b", "a"}) == key_of("a", "b")


def test_working_directories_never_collide(tmp_path, monkeypatch):
    keys = []
    for directory in ("one[1]", "two"):
        write(tmp_path / directory / "a.txt")
        monkeypatch.chdir(tmp_path / directory)
        keys += [key_of("*.txt"), make_key(Path("a.txt"))]
    assert len(set(keys)) == 4
    keys[0].check_inputs()


def test_links_are_followed():
    write("v1/a.txt"), write("v2/a.txt"), write("v1/deep/b.txt")
    os.mkdir("d")
    os.symlink("../v1/deep", "d/latest")
    os.symlink(".", "d/loop")
    assert key_of("d/latest/../a.txt") == key_of("v1/a.txt")
    key = key_of("d")
    write("v2/b.txt")
    os.remove("d/latest")
    os.symlink("../v2", "d/latest")
    os.remove("v2/a.txt")
    with pytest.raises(InputsChanged, match=r"b\.txt' was modified"):
        key.check_inputs()


@pytest.mark.parametrize("source", ["", "/sub/a.txt", "/*/*.txt", "/s*"])
def test_urls(source, tmp_path):
    root = f"memory://{tmp_path.name}"
    fs = fsspec.filesystem("memory")
    fs.pipe(f"{root}/sub/a.txt", b"abc")
    key = key_of(root + source)
    assert key == key_of(root + source)
    fs.pipe(f"{root}/sub/a.txt", b"xyz")
    with pytest.raises(InputsChanged, match=r"a\.txt' was modified"):
        key.check_inputs()


def test_a_key_is_a_string_that_survives_pickling():
    key = key_of(write("a.txt"))
    copy = pickle.loads(pickle.dumps(key))
    assert len(bytes.fromhex(key)) == 32
    assert (copy, copy.ingredients) == (key, key.ingredients)
    write("a.txt", "other")
    with pytest.raises(InputsChanged):
        copy.check_inputs()
