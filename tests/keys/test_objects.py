"""Objects that a build reads from a store. Their URLs are spelt backwards, so no key holds them."""

import multiprocessing
import secrets
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import fsspec
import pytest

import snapreg
from tests.support import needs
from tests.support.s3 import gateway

NO_BUCKET = "<Error><Code>NoSuchBucket</Code></Error>"


@pytest.fixture
def prefix(s3_bucket):
    prefix = f"{s3_bucket}/{secrets.token_hex(4)}"
    store().pipe(f"{prefix}/a.csv", b"old")
    return prefix


def store(**options):
    return fsspec.filesystem("s3", **options)


def put(url, data):
    """As another machine would, so that no cached listing is dropped."""
    store(skip_instance_cache=True).pipe(url, data)


def save(directory, read, backwards):
    Path(directory, "text").write_text(str(read(backwards[::-1])))


def text(directory):
    return Path(directory, "text").read_text()


def opened(top):
    with store().open(f"{top}/a.csv", "r") as file:
        return file.read()


def downloaded(top):
    store().get(top, f"{(into := secrets.token_hex(4))}/", recursive=True)
    return [path.read_text() for path in Path(into).rglob("*.csv")]


def copied(top):
    store().copy(f"{top}/a.csv", f"{top}-copy")
    return store().cat(f"{top}-copy")


def through_datasets(top):
    import datasets

    return datasets.load_dataset("csv", data_files=f"{top}/*.csv", split="train").column_names


def through_pandas(top):
    import pandas

    return list(pandas.read_csv(f"{top}/a.csv"))


def in_a_worker(top):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(opened, top).result()


READS = {
    "open": opened,
    "without a scheme": lambda top: store().cat(f"{top[5:]}/a.csv"),
    "by keyword": lambda top: store().cat_file(path=f"{top}/a.csv"),
    "a list": lambda top: store().cat([f"{top}/a.csv"]),
    "a pattern": lambda top: store().cat(f"{top}/*.csv"),
    "download": downloaded,
    "copy": copied,
    "pandas": through_pandas,
    "a worker": in_a_worker,
}
LISTS = {
    "ls": lambda top: store().ls(top),
    "find": lambda top: store().find(top),
    "walk": lambda top: list(store().walk(top)),
    "open_files": lambda top: [file.path for file in fsspec.open_files(f"{top}/*.csv")],
    "exists": lambda top: store().exists(f"{top}/b.csv"),
}


@pytest.mark.parametrize("way", [*READS, *LISTS])
def test_a_change_to_what_was_read_or_listed_causes_a_build(cached, prefix, way):
    needs.package("pandas")
    read, get = (READS | LISTS)[way], cached()(save)
    first = get(read, prefix[::-1])
    put(f"{prefix}-other/a.csv", b"new")
    assert get(read, prefix[::-1]) == first
    put(f"{prefix}/{'a' if way in READS else 'b'}.csv", b"new")
    second = get(read, prefix[::-1])
    store().invalidate_cache()
    assert text(second) == str(read(prefix)) != text(first)


def test_a_prefix_that_pandas_hands_to_native_code_counts(cached, prefix):
    first_step = needs.package("pandas.io.common").stringify_path  # of `read_parquet`, for one
    get = cached()(save)
    first = get(first_step, prefix[::-1])
    store().pipe(f"{prefix}/a.csv", b"new")
    assert get(first_step, prefix[::-1]) != first


def test_rows_of_open_files_follow_their_objects(registry, tmp_path, prefix):
    def read(source):
        with source as file:
            yield {"bytes": file.read()}

    for contents in (b"one", b"two"):
        fsspec.filesystem("s3").pipe(f"{prefix}/a.csv", contents)
        inputs = list(fsspec.open_files(f"{prefix}/*.csv"))
        rows = snapreg.rows(read, inputs, tmp_path / "root", registry=registry)
        assert list(rows) == [{"bytes": contents}]


def test_a_build_depends_on_the_urls_of_a_dataset_that_it_gets(cached, prefix):
    @cached()
    def inner(directory, url):
        Path(directory, "text").write_text(opened(url))

    get = cached()(lambda into, backwards: save(into, lambda top: text(inner(top)), backwards))
    assert text(get(prefix[::-1])) == "old"
    store().pipe(f"{prefix}/a.csv", b"new")
    assert text(get(prefix[::-1])) == "new"


def test_what_the_build_writes_or_ignores_is_no_input(cached, prefix):
    def read(top):
        store().exists(f"{top}/scratch"), store().pipe(f"{top}/scratch", b"x")
        store().cat(f"{top}/scratch"), store().rm(f"{top}/scratch")
        return opened(top)

    get = cached(ignore=f"{prefix}/a.csv")(save)
    first = get(read, prefix[::-1])
    store().pipe({f"{prefix}/a.csv": b"new", f"{prefix}/scratch": b"y"})
    assert get(read, prefix[::-1]) == first


def unseen(operation, url, **options):
    """As through boto3."""
    bucket, key, _ = store().split_path(url)
    store().call_s3(operation, Bucket=bucket, Key=key, **options)


def a_report(top):
    import pandas

    pandas.DataFrame([secrets.token_hex(4)]).to_csv(f"{top}/report.csv")


def a_replacement(top):
    if store().exists(f"{top}/report"):
        store().rm(f"{top}/report")
    store().pipe(f"{top}/report", secrets.token_bytes(4))


def a_stage(top):
    store().pipe(f"{top}/stage/a", b"x"), store().glob(f"{top}/stage/*")
    store().rm(f"{top}/stage", recursive=True)


def unseen_scratch(top):
    unseen("put_object", f"{top}/scratch", Body=b"x")
    store().cat(f"{top}/scratch"), store().rm(f"{top}/scratch")


@pytest.mark.parametrize("write", [a_report, a_replacement, a_stage, unseen_scratch])
def test_a_builds_own_objects_neither_fail_it_nor_cause_another(cached, prefix, write):
    needs.package("pandas")
    get = cached()(lambda directory, n: write(Path("backwards").read_text()[::-1]))
    Path("backwards").write_text(prefix[::-1])
    for n in range(2):
        assert get(n) == get(n)


def test_the_downloads_of_datasets_are_not_reused(cached, prefix, tmp_path, monkeypatch):
    config = needs.package("datasets").config
    for name in ("HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH"):
        monkeypatch.setattr(config, name, tmp_path / name)
    monkeypatch.setattr(config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    for column in ("one", "two"):
        put(f"{prefix}/a.csv", f"{column}\n1".encode())
        assert text(cached()(save)(through_datasets, prefix[::-1])) == str([column])


def test_a_bare_scheme_names_nothing(prefix):
    before = snapreg.make_key("s3://")
    put(f"{prefix}/b.csv", b"new")
    assert snapreg.make_key("s3://") == before


def test_an_object_that_changes_during_the_build_fails_it(cached, prefix):
    def read(top):
        opened(top)
        unseen("put_object", f"{top}/a.csv", Body=b"new")

    with pytest.raises(snapreg.InputsChanged, match=r"a\.csv' was modified"):
        cached()(save)(read, prefix[::-1])


@pytest.mark.parametrize("answer", [(404, NO_BUCKET), (403, "")], ids=["missing", "denied"])
def test_a_store_that_only_the_builds_own_settings_reach_needs_a_version(
    cached, prefix, monkeypatch, answer
):
    own = {**fsspec.config.conf["s3"]}

    def read(top):
        return store(**own).cat(f"{top}/a.csv").decode()

    with gateway(lambda request: answer) as elsewhere:
        monkeypatch.setitem(fsspec.config.conf, "s3", elsewhere)
        with pytest.raises(snapreg.Unhashable, match=r"a\.csv.*in the environment.*version="):
            cached()(save)(read, prefix[::-1])
        get = cached(version=1)(save)
        assert text(first := get(read, prefix[::-1])) == "old"
        assert get(read, prefix[::-1]) == first
