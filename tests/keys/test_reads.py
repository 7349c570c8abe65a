"""Files that a build turns out to read. Their names are spelt backwards, so no key holds them."""

import asyncio
import functools
import glob
import json
import multiprocessing.pool
import os
import pickle
import shutil
import sqlite3
import string
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import snapreg
from snapreg._common import misses
from snapreg._keys import handlers
from tests.support import needs


def secret(name="txt.a"):
    return Path(name[::-1])


def text(directory):
    return Path(directory, "text").read_text()


def copy(directory):
    shutil.copyfile(secret(), f"{directory}/text")


def reads(directory):
    found = json.loads(Path(directory).with_name("reads.json").read_text())
    return [(kind, path) for kind, path, *_ in found]


def test_jobs_that_see_different_files_each_keep_their_snapshot(cached, registry):
    def get(contents):
        secret().write_text(contents)
        directory = cached()(copy)()
        assert text(directory) == contents
        directory.release()
        return directory

    first = [get(contents) for contents in "abc"]
    assert [get(contents) for contents in "cba"] == first[::-1]
    assert [s.state for s in registry.list_snapshots()] == [snapreg.FINALIZED] * 3
    assert list(registry.list_snapshots(pinned=True)) == []
    assert misses.explain(first[1].snapshot, first[0].snapshot) == 'The file "a.txt" changed.'


def test_a_changed_file_may_lead_the_build_to_others(cached):
    @cached()
    def follow(directory):
        shutil.copyfile(secret().read_text(), f"{directory}/text")

    for name, contents in [("b", "1"), ("c", "2"), ("c", "3"), ("b", "4"), ("c", "3")]:
        secret().write_text(name), Path(name).write_text(contents)
        assert text(follow()) == contents
    assert follow() == follow()


def test_a_file_that_changes_while_it_is_in_use_fails_the_build(cached, registry):
    def build(directory):
        copy(directory)
        subprocess.run(["truncate", "--size=1", secret()], check=True)

    secret().write_text("abc")
    with pytest.raises(snapreg.InputsChanged, match=r"a\.txt' was modified.*ignore="):
        cached()(build)()
    assert list(registry.list_snapshots(state=snapreg.FINALIZED)) == []
    secret().write_text("abc")
    assert text(cached(ignore="./a.txt")(build)()) == "abc"


def through_scratch(source, target):
    with tempfile.TemporaryDirectory() as scratch:
        shutil.move(shutil.move(source, scratch), target)


@pytest.mark.parametrize("move", [shutil.move, os.replace, Path.rename, through_scratch])
def test_only_what_the_build_made_may_be_moved_into_its_directory(cached, move):
    @cached()
    def build(directory, make):
        if make:
            subprocess.run(f"echo made > {secret()}", shell=True, check=True)
        move(secret(), f"{directory}/text")

    assert text(build(True)) == "made\n"
    secret().write_text("the only copy")
    time.sleep(0.03)  # file times are coarse
    with pytest.raises(snapreg.Misuse, match=r"a\.txt.*Copy it"):
        build(False)
    assert secret().read_text() == "the only copy"


@pytest.mark.parametrize("pattern", ["*.jpg", "[a-c].jp[!x]", "?.JPG"])
def test_a_pattern_that_ignores_case_sees_a_new_file_in_any_case(cached, pattern):
    @cached()
    def build(directory, backwards):
        found = secret("sotohp").rglob(backwards[::-1], case_sensitive=False)
        Path(directory, "text").write_text(" ".join(sorted(path.name for path in found)))

    Path("photos").mkdir(), Path("photos/a.jpg").touch()
    assert text(first := build(pattern[::-1])) == "a.jpg"
    Path("photos/notes.txt").touch()
    assert build(pattern[::-1]) == first
    Path("photos/B.Jpg").touch()
    assert text(build(pattern[::-1])) == "B.Jpg a.jpg"


def selected(database):
    with closing(sqlite3.connect(database, uri=True)) as reader:
        return reader.execute("SELECT * FROM t").fetchall()


def by_command(database):
    code = "import sqlite3 as s, sys; print([*s.connect(sys.argv[1]).execute('SELECT * FROM t')])"
    return subprocess.check_output([sys.executable, "-c", code, database], text=True).strip()


@pytest.mark.parametrize(
    "select",
    [
        lambda: selected("a.db"),
        lambda: selected(secret("bd.a")),
        lambda: selected("file:%61.db?mode=ro"),
        lambda: by_command(secret("bd.a")),
    ],
    ids=["named", "read", "URI", "command"],
)
def test_commits_that_are_only_in_a_write_ahead_log_count(cached, select):
    @cached()
    def count(directory):
        Path(directory, "text").write_text(str(select()))

    with closing(sqlite3.connect("a.db")) as writer:
        writer.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (n)")
    assert text(count()) == "[]"
    with closing(sqlite3.connect("a.db", autocommit=True)) as writer:
        keys = {snapreg.make_key({}, sources="a.db")}
        for n, expected in enumerate(["[(0,)]", "[(0,), (1,)]"]):
            writer.execute("INSERT INTO t VALUES (?)", [n])
            assert text(found := count()) == expected and count() == found
            keys.add(snapreg.make_key({}, sources="a.db"))
        assert len(keys) == 3


def by_template(name):
    return string.Template(f"${name}").substitute(os.environ)


def by_settings(name):
    from omegaconf import OmegaConf

    return OmegaConf.create({"value": f"${{oc.env:{name}}}"}).value


def by_shell(name):
    return subprocess.check_output(f'printf "${name}"', shell=True, text=True)


@pytest.mark.parametrize("read", [by_template, by_settings, by_shell])
def test_a_variable_that_a_text_names_counts(cached, monkeypatch, read):
    @cached()
    def build(directory):
        Path(directory, "text").write_text(read("htgneL"[::-1]))

    if read is by_settings:
        needs.package("omegaconf")
    for length in "12":
        monkeypatch.setenv("Length", length)
        assert text(build()) == length


def test_a_module_that_a_command_runs_counts(cached):
    @cached()
    def build(directory):
        printed = subprocess.check_output([sys.executable, "-B", "-m", "perp"[::-1]], text=True)
        Path(directory, "text").write_text(printed)

    for number in "12":
        Path("prep.py").write_text(f"print({number}, end='')")
        assert text(build()) == number


def test_what_belongs_to_libraries_the_system_or_the_build_is_no_input(cached):
    @cached()
    def build(directory, scratch):
        Path(json.__file__).read_text(), Path(pytest.__file__).read_text()
        Path("/".join(["", "proc", "self", "stat"])).read_text()
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).read_text()
        scratch.mkdir()
        (scratch / "part").write_text("a")
        os.rename(scratch / "part", secret("dekam"))
        secret("dekam").read_text()
        subprocess.run(["touch", secret("evitan")], check=True)
        secret("evitan").read_text(), secret("evitan").unlink()
        (scratch / "download").write_text("a")
        copy(directory)
        text(directory), os.listdir(directory)

    secret().write_text("a")
    assert reads(build(Path("scratch"))) == [("file", "a.txt")]


def test_a_log_that_the_build_writes_fails_nothing(cached, caplog):
    def spelt_out(directory):
        with open("job.log", "a") as log:
            log.write("built")

    def given(directory, path):
        with path.open("a") as log:
            log.write("built")

    assert cached()(spelt_out)() == cached()(spelt_out)()
    assert "ignore=" not in caplog.text
    cached()(given)(Path("job.log"))
    assert "job.log', which its key takes for an input" in caplog.text


def test_an_ignored_variable_does_not_hide_a_directory_of_its_name(cached):
    os.mkdir("data")
    build = cached(ignore="data")(lambda to, data: shutil.copy(secret("txet/atad"), to))
    for contents in "ab":
        Path("data/text").write_text(contents)
        assert text(build(contents)) == contents


def command_in_an_executor(directory):
    with ThreadPoolExecutor() as pool:
        pool.submit(subprocess.check_call, ["cp", secret(), f"{directory}/text"]).result()


def command_in_a_pool(directory):
    with multiprocessing.pool.ThreadPool(1) as pool:
        pool.map(os.system, [f"cp {secret()} {directory}/text"])


def command_under_asyncio(directory):
    async def run():
        await (await asyncio.create_subprocess_exec("cp", secret(), f"{directory}/text")).wait()

    asyncio.run(run())


@pytest.mark.parametrize(
    "build", [command_in_an_executor, command_in_a_pool, command_under_asyncio]
)
def test_a_command_counts_whoever_runs_it_for_the_build(cached, build):
    get = cached()(build)
    for contents in "ab":
        secret().write_text(contents)
        assert text(get()) == contents
    assert get() == get()


def run_script(directory, cwd=None):
    script = secret("tpircs").read_text().replace("OUT", directory)
    output = subprocess.run(
        script, shell=True, cwd=cwd and cwd[::-1], stdout=subprocess.PIPE
    ).stdout
    Path(directory, "text").write_bytes(output)


@pytest.mark.parametrize(
    ("script", "cwd"),
    [
        ("cat in/k=v/*", None),
        ("find in -type f -exec cat {} +", None),
        ("cp -r in/* OUT; cat OUT/*/*.csv", None),
        ("cat *.csv", "in/k=v"),
        ("grep -rh '' .", "in"),
        ("cat 'my in'/*.csv", None),
        ("grep -Rh '' 'my in'", None),
        ("echo $(cat i*/*/*.csv)", None),
        ("bash -c 'cat in/*/{1,2}.csv'", None),
    ],
)
def test_a_directory_or_pattern_in_a_command_is_an_input(cached, script, cwd):
    get = functools.partial(cached()(run_script), cwd and cwd[::-1])
    secret("tpircs").write_text(f"{script}; ls . /tmp >/dev/null; date +%N >> {Path.cwd()}/log")
    Path("in/k=v").mkdir(parents=True), Path("my in").symlink_to("in/k=v")
    for name, contents, due in [("1", "a\n", "a"), ("1", "b\n", "b"), ("2", "c\n", "bc")]:
        Path(f"in/k=v/{name}.csv").write_text(contents)
        assert "".join(sorted(text(get()).split())) == due
    before = get()
    Path("unrelated").touch()
    assert get() == before


def test_a_commands_directory_may_hold_the_root_and_loops_of_links(registry):
    get = snapreg.cached("in/root", registry=registry)(run_script)
    secret("tpircs").write_text("find in -name '*.csv' | xargs cat")
    Path("in").mkdir(), Path("in/latest").symlink_to("."), Path("in/current").symlink_to(".")
    for contents in "ab":
        Path("in/1.csv").write_text(contents)
        assert text(get()) == contents
    assert get() == get()


def test_a_commands_file_that_changes_meanwhile_is_read_again(cached, caplog):
    get = cached()(run_script)
    secret("tpircs").write_text("cat data; test -e edited || { echo newer > data; mkdir edited; }")
    Path("data").write_text("old\n")
    assert text(get()) == "old\n" and "data' changed during the build" in caplog.text
    assert text(get()) == "newer\n"
    assert get() == get()


def test_a_commands_other_words_are_not_stored(cached):
    @cached()
    def build(directory):
        os.system(
            f"echo 'https://host/file?token=hunter2' s/a*/b/ {directory}/* > {directory}/text"
        )

    assert reads(build()) == []


def link_a_directory(directory):
    os.symlink(secret("war").absolute(), f"{directory}/raw")


def link_a_file_by_a_relative_path(directory):
    os.mkdir(inner := f"{directory}/{secret('war')}")
    os.symlink(os.path.relpath(secret("txet/war"), inner), f"{inner}/text")


def resolve_a_link(directory):
    shutil.copytree(secret("war").resolve(), f"{directory}/raw")


@pytest.mark.parametrize(
    "build", [link_a_directory, link_a_file_by_a_relative_path, resolve_a_link]
)
def test_what_a_link_leads_to_is_an_input(cached, build):
    get = cached()(build)
    for version, contents in [("v1", "a"), ("v1", "b"), ("v2", "c")]:
        Path(version).mkdir(exist_ok=True), Path(version, "text").write_text(contents)
        Path("raw").unlink(missing_ok=True), Path("raw").symlink_to(version)
        assert text(f"{get()}/raw") == contents
    assert get() == get()


def test_a_link_that_the_build_made_and_resolved_is_no_input(cached):
    @cached()
    def build(directory):
        secret("knil").unlink(missing_ok=True), secret("knil").symlink_to(directory)
        (secret("knil").resolve() / "text").touch()

    assert reads(build()) == []


def test_a_link_on_the_way_to_the_root_is_no_input(registry):
    Path("disk").mkdir(), Path("mount").symlink_to("disk")

    @snapreg.cached("mount/root", registry=registry)
    def build(directory):
        Path(directory, "text").resolve().touch()

    assert reads(build()) == []


def test_listings_databases_and_links_are_inputs(cached):
    def listing(directory):
        Path(directory, "text").write_text(str(len(os.listdir(secret("pot")))))

    def query(directory):
        with closing(sqlite3.connect(secret("bd.a"))) as database:
            (count,) = database.execute("select count(*) from t").fetchone()
        Path(directory, "text").write_text(str(count))

    def link(directory):
        os.symlink(secret().absolute(), f"{directory}/text")

    os.mkdir("top")
    for count in "12":
        Path("top", count).touch(), secret().write_text(count)
        with closing(sqlite3.connect("a.db")) as database:
            database.executescript("create table if not exists t (n); insert into t values (1)")
        assert [text(cached()(build)()) for build in (listing, query, link)] == [count] * 3


def test_builds_side_by_side_record_their_own_reads(cached):
    both = threading.Barrier(2, timeout=30)

    @cached()
    def build(directory, name):
        both.wait(), secret(name).read_text(), both.wait()

    Path("1a").touch(), Path("2a").touch()
    with ThreadPoolExecutor(2) as pool:
        built = list(pool.map(build, ["a1", "a2"]))
    assert [reads(directory) for directory in built] == [[("file", "1a")], [("file", "2a")]]


def test_a_task_in_another_builds_thread_pool_works_for_the_build_that_gave_it(cached):
    @cached()
    def inner(directory):
        Path(directory, "text").write_text(secret().read_text())

    pool, started, done = ThreadPoolExecutor(1), threading.Event(), threading.Event()

    @cached()
    def first(directory):
        pool.submit(started.set), done.wait(30)

    @cached()
    def second(directory):
        shutil.copy(f"{pool.submit(inner).result()}/text", directory)

    with pool, ThreadPoolExecutor(1) as beside:
        beside.submit(first), started.wait(30)
        try:
            for expected in "ab":
                secret().write_text(expected)
                assert text(second()) == expected
        finally:
            done.set()


def test_a_builds_thread_is_still_watched_after_it_starts_a_stream(cached):
    def work():
        assert list(snapreg.rows(lambda n: {"n": n}, [1], "rows", stream=True, registry=registry))
        return secret().read_text()

    @cached(ignore=["registry"])
    def build(directory):
        with ThreadPoolExecutor(1) as pool:
            Path(directory, "text").write_text(pool.submit(work).result())

    registry = cached.keywords["registry"]
    for expected in "ab":
        secret().write_text(expected)
        assert text(build()) == expected


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("thread", ["own", "new", "older"])
def test_a_build_that_gets_a_dataset_depends_on_what_that_one_read(
    cached, monkeypatch, thread, is_built
):
    @cached()
    def inner(directory):
        found = secret().read_text() + os.getenv(secret("B").name, "") + "c" * secret("c").exists()
        Path(directory, "text").write_text(found)

    older = ThreadPoolExecutor(1)

    @cached()
    def outer(directory):
        with ThreadPoolExecutor(1) as new:
            pool = new if thread == "new" else older
            shutil.copy(
                f"{inner() if thread == 'own' else pool.submit(inner).result()}/text", directory
            )

    with older:
        older.submit(int).result()
        for expected in ("", "a", "ab", "abc"):
            secret().write_text(expected[:1]), monkeypatch.setenv("B", expected[1:2])
            if "c" in expected:
                Path("c").touch()
            if is_built:
                inner()
            assert text(outer()) == expected


def test_a_table_that_pandas_reads_is_an_input_and_one_that_it_writes_is_not(cached):
    pd = needs.package("pandas")

    @cached()
    def build(directory):
        tables = [pd.read_parquet(secret(name)) for name in ("a", "pot")]
        tables[0].to_parquet(secret("gubed"))
        Path(directory, "text").write_text("".join(table.n[0] for table in tables))

    os.mkdir("top")
    for one, other in ("aa", "ba", "bb"):
        pd.DataFrame({"n": [one]}).to_parquet("a"), pd.DataFrame({"n": [other]}).to_parquet("top/0")
        assert text(build()) == one + other
    assert build() == build()


def test_watching_leaves_stat_and_keys_as_they_were(cached):
    cached()(lambda directory: None)()
    os.symlink("nowhere", "link")
    shutil.copy2("link", "copy", follow_symlinks=False)
    assert os.readlink("copy") == "nowhere"
    assert pickle.loads(pickle.dumps(os.stat)) is os.stat
    assert snapreg.make_key(os.path.expanduser.__wrapped__) == snapreg.make_key(os.path.expanduser)


def test_watching_leaves_the_errors_of_calls_as_they_were(cached):
    @cached()
    def build(directory):
        for call in (os.stat, os.getenv, sqlite3.connect, glob.glob, os.path.expanduser):
            with pytest.raises(TypeError) as error:
                call(1.5)
            assert "handlers" not in {Path(entry.path).stem for entry in error.traceback}
        with open(f"{directory}/text", "w") as file:
            os.stat(file.fileno()), os.stat(path=secret())

    secret().touch()
    assert reads(build()) == [("size", "a.txt")]


def test_a_fault_in_recording_a_read_fails_the_build(cached, monkeypatch):
    secret().touch()
    monkeypatch.setitem(handlers.HANDLERS, "open", lambda: None)
    with pytest.raises(TypeError, match="takes 0 positional arguments"):
        cached()(copy)()


def test_content_is_not_tied_to_where_the_first_build_read_it(cached):
    @cached()
    def build(directory, top):
        return [shutil.copy(path, directory) for path in top.iterdir()]

    os.mkdir("one"), Path("one/text").write_text("a")
    first = build(snapreg.content("one"))
    os.rename("one", "two")
    assert build(snapreg.content("two")) == first


@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_text("[[")])
def test_a_snapshot_whose_record_of_reads_is_lost_is_rebuilt(cached, damage):
    secret().write_text("a")
    first = cached()(copy)()
    record = Path(first).with_name("reads.json")
    record.chmod(0o644), damage(record)
    secret().write_text("b")
    assert text(cached()(copy)()) == "b"


def test_tensorflow_sees_a_file_that_a_generator_opens(registry):
    tf = needs.package("tensorflow")
    import snapreg.tf

    def stored():
        spec = tf.TensorSpec([], tf.string)
        rows = tf.data.Dataset.from_generator(lambda: [secret().read_text()], output_signature=spec)
        return [row.numpy() for row in snapreg.tf.snapshot(rows, "root", registry=registry)]

    for contents in (b"a", b"b", b"a"):
        secret().write_bytes(contents)
        assert stored() == [contents]
    assert len(list(registry.list_snapshots())) == 2
