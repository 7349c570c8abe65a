"""Workers that a build starts by forkserver or spawn. No key holds the files that they read."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs

HELPERS = """
import functools, multiprocessing
from concurrent.futures import ProcessPoolExecutor

def read(name): return open(name[::-1]).read()

def default(work, name):
    with ProcessPoolExecutor(1) as pool: return pool.submit(work, name).result()

def spawned(work, name):
    with multiprocessing.get_context("spawn").Pool(1) as pool: return pool.apply(work, [name])

def nested(work, name): return default(functools.partial(default, work), name)

def with_joblib(work, name):
    import joblib
    return joblib.Parallel(2)([joblib.delayed(work)(name)])[0]

def with_multiprocess(work, name):
    import multiprocess
    with multiprocess.get_context("spawn").Pool(1) as pool: return pool.apply(work, [name])
"""
MAIN = """
import functools, multiprocessing, os, sys, time
from pathlib import Path
import snapreg
from helpers import *

@snapreg.cached("root")
def build(directory, way, work):
    Path(directory, "text").write_text(way(work, "txt.a"))

def get(way, work=read):
    return Path(build(way, work), "text").read_text()

def put(text):
    Path("a.txt").write_text(text)
"""
LATE = "def pid(name):\n  import late\n  return f'{late.N}-{os.getpid()}'"


@pytest.fixture
def run(server):
    """Runs a script's last part, and returns the words that it prints."""
    Path("helpers.py").write_text(HELPERS), Path("a.txt").write_text("a")

    def run(last, first="", guard='__name__ == "__main__"', error=None):
        Path("main.py").write_text(f"{MAIN}{first}\nif {guard}:\n  {last}")
        path = os.pathsep.join(filter(None, sys.path))
        variables = {"SNAPREG_ADDRESS": server.address, "PYTHONPATH": path, "HF_HOME": "hf"}
        done = subprocess.run(
            [sys.executable, "-B", "main.py"],
            env=os.environ | variables | {"HF_DATASETS_CACHE": "hf/datasets"},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert error in done.stderr if error else "Error" not in done.stderr, done.stderr
        return done.stdout.split()

    return run


@pytest.mark.parametrize(
    "way", ["default", "spawned", "nested", "with_joblib", "with_multiprocess"]
)
def test_what_a_worker_reads_is_an_input(run, way):
    if way.startswith("with_"):
        needs.installed(way.removeprefix("with_"))
    last = f"for text in 'abba': put(text), print(get({way}), build({way}, read).snapshot.id)"
    words = run(last)
    assert words[::2] == [*"abba"] and len({*words[1::2]}) == 2


def test_a_forkserver_older_than_the_build_hides_nothing_that_it_has_loaded(run):
    first = "@functools.cache\ndef load(name): return open(name[::-1]).read()\nload('txt.a')"
    last = "default(read, 'txt.a')\n  for text in 'bc': put(text), print(get(default, load))"
    assert run(last, first) == ["b", "c"]


def test_an_edit_that_only_a_worker_ran_is_not_served_to_the_older_code(run):
    Path("late.py").write_text("N = 1")
    edit = "import late; time.sleep(0.05); Path('late.py').write_text('N = 22')\n  "
    assert run(edit + "print(get(default, pid))", LATE)[0].startswith("22-")
    Path("late.py").write_text("N = 1")
    assert run("print(get(default, pid))", LATE)[0].startswith("1-")


def test_a_comment_in_code_that_a_worker_loads_changes_nothing(run):
    printed = []
    for text in ("N = 1", "N = 1  # why"):
        Path("late.py").write_text(text)
        printed += run("print(get(default, pid))", LATE)
    assert printed[0] == printed[1]


def test_a_function_that_dill_sends_to_a_worker_brings_no_other_globals_into_the_key(run):
    needs.installed("multiprocess")
    first = """
import multiprocess
def own(name): return read(name)
def forked(work, name):
    with multiprocess.get_context("fork").Pool(1) as pool: return pool.apply(work, [name])
"""
    one, other = run("for rate in (1, 2): print(build(forked, own).snapshot.id)", first)
    assert one == other


def test_only_the_workers_of_a_build_are_kept_from_the_cache_of_datasets(run):
    needs.installed("datasets")
    first = """
import datasets
def state(name):
    os.makedirs(cache := datasets.config.HF_DATASETS_CACHE, exist_ok=True)
    return f"{datasets.is_caching_enabled()} {cache.name[:8]}"
"""
    last = "print(default(state, ''), get(default, state), default(state, ''))"
    usual = ["True", "datasets"]
    assert run(last, first) == [*usual, "False", "snapreg-", *usual]
    assert os.listdir("hf/datasets") == []


def test_a_script_without_a_guard_fails_and_does_not_wait_for_itself(run):
    assert run("print(get(default))", guard="True", error="Put that call under `if __name__") == []


def test_rows_without_a_guard_fail_and_do_not_wait_for_themselves(run):
    last = "snapreg.rows(lambda name: {'text': default(read, name)}, ['txt.a'], 'root', timeout=20)"
    assert run(last, guard="True", error="Put that call under `if __name__") == []


OLDER_POOLS = """
import joblib, multiprocess, multiprocessing.pool

def attempt(use, **options):
    @snapreg.cached("root", ignore=["use"], **options)
    def build(directory):
        Path(directory, "text").write_text(use())
    try:
        print(Path(build(), "text").read_text())
    except snapreg.Unhashable as error:
        print("refused" if "inside the function" in str(error) else error)
"""


def test_a_process_pool_that_the_build_did_not_make_is_refused(run):
    needs.installed("joblib"), needs.installed("multiprocess")
    last = """with (
    multiprocessing.Pool(1) as pool, multiprocess.Pool(1) as copy, joblib.Parallel(2) as loky,
    ProcessPoolExecutor(1) as executor, multiprocessing.pool.ThreadPool(1) as threads,
  ):
    attempt(lambda: pool.map(read, ["txt.a"])[0])
    attempt(lambda: next(copy.imap(read, ["txt.a"])))
    attempt(lambda: loky([joblib.delayed(read)("txt.a")])[0])
    attempt(lambda: executor.submit(read, "txt.a").result())
    attempt(lambda: pool.apply(read, ["txt.a"]), version=1)
    print(pool.apply(read, ["txt.a"]))
    for text in "bc": put(text), attempt(lambda: threads.apply(read, ["txt.a"]))
"""
    assert run(last, OLDER_POOLS) == [*["refused"] * 4, *"aabc"]


def test_a_build_may_make_rows_in_an_older_pool(run):
    first = """
def row(name): return {"text": read(name)}
@snapreg.cached("root", ignore=["pool"])
def outer(directory, pool):
    rows = snapreg.rows(row, ["txt.a"], "root", executor=pool)
    Path(directory, "text").write_text(rows[0]["text"])
"""
    last = """with ProcessPoolExecutor(1) as pool:
    for text in "ab": put(text), print(Path(outer(pool), "text").read_text())
"""
    assert run(last, first) == ["a", "b"]


def test_builds_that_overlap_do_not_share_joblibs_pool(run):
    needs.installed("joblib")
    first = """
import threading
both, used = threading.Barrier(2, timeout=60), threading.Event()
def earlier(work, name):
    both.wait(), with_joblib(str, name), used.set(), both.wait()
    return ""
def later(work, name):
    if not used.is_set(): both.wait(), used.wait(60)
    return with_joblib(work, name)
"""
    last = """(other := threading.Thread(target=get, args=[earlier])).start()
  print(get(later)), both.wait(), other.join(), put("b"), print(get(later))
"""
    assert run(last, first) == ["a", "b"]
