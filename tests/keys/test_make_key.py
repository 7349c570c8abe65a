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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

from snapreg import content, make_key
from snapreg._keys.keys import as_key
from snapreg._storage.paths import unchained
from snapreg.errors import InputsChanged, Unhashable
from tests.support import needs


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


def write(name, text="abc", mtime_ns=10**18):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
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
        Tagged("1"),
    ]
    assert len({make_key(value) for value in values}) == len(values)


def test_order_of_dicts_and_sets_is_ignored_in_any_process():
    code = (
        "import sys; from snapreg import make_key;"
        "print(make_key({'b': set('abcdef'), 1: None}));"
        "assert not {'fsspec', 'tensorflow'} & set(sys.modules)"
    )
    env = os.environ | {"PYTHONHASHSEED": "random"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert printed.strip() == make_key({1: None, "b": set("fedcba")})


Pair = collections.namedtuple("Pair", "left right")


def test_plain_parameters_keep_the_keys_that_earlier_releases_gave():
    assert [make_key(value) for value in PLAIN] == RELEASED


PLAIN = [
    {"tokenizer": "bpe", "max_length": 512, "lower": True, "rate": 0.1, "none": None},
    [list(range(20)), ("\u00e9", b"\xff"), {"b", "a"}, {n: str(n) for n in range(20)}, 1j],
    [datetime.date(2020, 1, 2), decimal.Decimal("1.0"), collections.OrderedDict(b=1, a=2)],
    [argparse.Namespace(b=1, a={"y": 1, "x": 2}), Config(1), Split.TEST, Pair(1, 2)],
]
RELEASED = [
    "58e0cb73d2e12291cfdb1fd602856d20430b5f085066b59eb1ede5d5d7537410",
    "3e07c5cf6680eabb52feed738c40b8f87f80c039fd469e8f8b0b41030627d64f",
    "191600986549d447928a021fa093dd9888cfd8d94c55633d7527d0e3f1971110",
    "e68807fcf21ec96d11a73d92008b05efb6a5c51e2c73a1b97246400c82e5079a",
]


def test_a_key_within_another_keeps_its_check():
    inner = key_of(write("a.txt"))
    outers = [make_key({"up": inner}), make_key([f"{inner}/7"]), as_key(f"{key_of('a.txt')}/7")]
    assert outers[0] != make_key({"up": key_of(write("b.txt", "other"))})
    write("a.txt", "changed")
    for outer in outers:
        with pytest.raises(InputsChanged, match=r"a\.txt' was modified"):
            outer.check_inputs()


@pytest.mark.parametrize("source", ["d/sub/a.txt", "d", "d/**/*.txt", "d/s*"])
def test_a_modified_file_changes_the_key_and_fails_the_check(source):
    write("d/sub/a.txt")
    key = key_of(source)
    key.check_inputs()
    write("d/sub/a.txt", "abd")
    after = key_of(source)
    assert after != key
    assert after.ingredients["parameters"] == key.ingredients["parameters"]
    assert after.ingredients["input_files"] != key.ingredients["input_files"]
    with pytest.raises(InputsChanged, match=r"a\.txt' was modified"):
        key.check_inputs()


@pytest.mark.parametrize(("count", "size"), [(1, 17 * 2**20), (300, 3)])
def test_a_file_rewritten_with_its_size_and_time_changes_the_key(count, size):
    for number in range(count):
        last = write(f"d/{number:03}", "a" * size)
    time.sleep(0.03)  # so that the digests are remembered
    key = key_of("d")
    write(last, "a" * (size - 1) + "b")
    assert key_of("d") != key


def test_the_same_bytes_keep_the_key_but_not_while_a_build_may_be_reading():
    key = key_of(write("a.txt"))
    assert key_of(write("a.txt", mtime_ns=10**18 + 1000)) == key
    with pytest.raises(InputsChanged, match=r"a\.txt' was modified"):
        key.check_inputs()


@pytest.mark.parametrize("tick", [10**7 + 1, 10**9])
def test_a_remote_file_rewritten_on_a_coarse_clock_fails_the_check(tick):
    def rewrite():
        write("large", mtime_ns=time.time_ns() // tick * tick)

    rewrite()
    key = key_of(f"local://{Path.cwd()}/large")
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


def test_a_path_counts_as_it_is_spelt_unless_it_is_content(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    write("d/a[1].txt"), write("copy/a[1].txt")
    assert key_of("d") == key_of("./d/") == key_of(Path("d")) != key_of("copy")
    assert key_of(Path("d").absolute()) == key_of(f"file://{Path.cwd()}/d") != key_of("d")
    assert key_of(content("d")) == key_of(content("copy")) == key_of(content("~/d"))
    assert make_key(content("d")) == make_key(content("copy")) != make_key(Path("d"))
    before = make_key(content("copy")), key_of("copy/a[1].txt")
    write("copy/a[1].txt", "other")
    assert not {*before} & {make_key(content("copy")), key_of("copy/a[1].txt")}


def test_order_counts_in_a_list_of_sources_but_not_in_a_set():
    write("a"), write("b")
    assert key_of("a", "b") != key_of("b", "a")
    assert make_key({}, sources={"b", "a"}) == key_of("a", "b")


def test_working_directories_never_collide(tmp_path, monkeypatch):
    keys = []
    for directory in ("one[1]", "two"):
        write(tmp_path / directory / "a.txt", directory)
        monkeypatch.chdir(tmp_path / directory)
        keys += [key_of("*.txt"), make_key(Path("a.txt"))]
    assert len(set(keys)) == 4
    keys[0].check_inputs()


def test_links_are_followed():
    write("v1/a.txt"), write("v2/a.txt"), write("v1/deep/b.txt")
    os.mkdir("d")
    os.symlink("../v1/deep", "d/latest")
    os.symlink(".", "d/loop")
    write("d/a.txt", "not this one")
    assert key_of(content("d/latest/../a.txt")) == key_of(content("v1/a.txt"))
    key = key_of("d")
    write("v2/b.txt", "other")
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


def test_threads_may_format_keys_at_once():
    keys = [make_key(number) for number in range(40)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            texts = list(pool.map(lambda _: [f"{key}" for key in keys * 100], range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert texts == [keys * 100] * 4


@pytest.mark.parametrize("url", ["zip://a.txt::a.zip", "simplecache::zip://*.txt::file://a.zip"])
def test_a_chain_of_urls_counts_by_where_its_bytes_lie(url):
    keys = set()
    for contents in ("one", "two"):
        write("a.zip", contents)
        keys |= {make_key(url), make_key(url.replace("txt", "csv")), key_of(url)}
    assert len(keys) == 6


@pytest.mark.parametrize("url", ["sftp://[::1]/a", "sftp://user:word@[fe80::1]:22/a", "a::b"])
def test_other_colons_make_no_chain(url):
    assert unchained(url) == url


def test_arrow_datasets_and_fragments_count_by_their_files():
    arrow, parquet = needs.package("pyarrow"), needs.package("pyarrow.parquet")
    keys = []
    for number in (1, 1, 2):
        parquet.write_table(arrow.table({"n": [number]}), "a.parquet")
        dataset = needs.package("pyarrow.dataset").dataset("a.parquet")
        keys.append((make_key(dataset), make_key(list(dataset.get_fragments()))))
    assert keys[0] == keys[1] and set(keys[1]).isdisjoint(keys[2])
