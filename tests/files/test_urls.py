"""Roots behind URLs: S3 as moto serves it, and a real SFTP server."""

import os
import pickle
import re
import secrets
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path

import fsspec
import pytest

import snapreg
from snapreg.files.importing import import_paths
from snapreg.files.verification import verify
from tests.support.jobs import gc, kinds
from tests.support.processes import free_port
from tests.support.s3 import gateway
from tests.support.sftp import sftp_server

DENIED = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
FILES = {"config.json": b"{}", "deep/er/weights": bytes(range(256)) * 40, "empty": b""}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """An empty working directory and cache, and checks that nothing was left in either."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("SNAPREG_CACHE_DIR", str(tmp_path / "cache"))
    yield
    assert os.listdir() == [] and not list(tmp_path.glob("cache/staging/*/*"))


@pytest.fixture
def s3(s3_bucket):
    return f"{s3_bucket}/{secrets.token_hex(4)}"


@pytest.fixture
def sftp(tmp_path):
    with sftp_server() as (start, _):
        yield f"{start}{tmp_path}/served/root"


@pytest.fixture(params=["s3", "sftp"])
def url(request):
    return request.getfixturevalue(request.param)


def save(directory):
    """As most libraries do."""
    for name, data in FILES.items():
        os.makedirs(os.path.dirname(f"{directory}/{name}"), exist_ok=True)
        Path(directory, name).write_bytes(data)


def through_fsspec(directory):
    filesystem, path = fsspec.core.url_to_fs(directory)
    for name, data in FILES.items():
        filesystem.makedirs(os.path.dirname(f"{path}/{name}"), exist_ok=True)
        filesystem.pipe_file(f"{path}/{name}", data)


def held(directory):
    filesystem, path = fsspec.core.url_to_fs(str(directory))
    filesystem.invalidate_cache()
    return {name[len(path) + 1 :]: filesystem.cat_file(name) for name in filesystem.find(path)}


def test_a_build_writes_locally_and_its_files_are_uploaded(jobs, operator, url):
    directory = jobs.get("a", url, save)
    assert directory.startswith(url) and held(directory) == FILES
    assert "sesame" not in str(operator.lookup("a"))
    assert jobs.get("a", url, pytest.fail) == directory
    assert kinds(verify(operator, url, deep=True)) == ["whole"]
    assert kinds(gc(operator, url, max_size=0)) == ["deleted"]
    assert gc(operator, url) == []


def test_a_direct_build_gets_the_url(jobs, operator, url):
    given = []
    directory = jobs.get("a", url, lambda d: (given.append(d), through_fsspec(d)), direct=True)
    assert given == [directory] and directory.snapshot.file_count == 3
    assert kinds(verify(operator, url, deep=True)) == ["whole"]
    with pytest.raises(snapreg.Unstorable, match="took its URL for a path"):
        jobs.get("b", url, save, direct=True)
    shutil.rmtree(url.partition("/")[0])
    assert operator.lookup("b") is None


def test_a_machine_downloads_once(jobs, operator, url, monkeypatch):
    jobs.get("a", url, save)
    with ThreadPoolExecutor(4) as pool:
        got = [jobs.server.client().materialize("a", url, pytest.fail) for _ in range(4)]
        (copy,) = set(pool.map(snapreg.Directory.local, got))
    assert held(copy) == FILES and copy.local() is copy
    assert len(list(operator.list_snapshots())) == 2 and operator.lookup("a").uri.endswith("/data")
    monkeypatch.setattr("snapreg._rpc.default._sessions", {None: operator._session})
    assert pickle.loads(pickle.dumps(got[0])).local() == copy
    for directory in got:
        directory.release()
    assert [s.id for s in operator.list_snapshots(pinned=True)] == [copy.snapshot.id]


def test_a_download_is_checked(jobs, s3):
    directory = jobs.server.client().materialize("a", s3, save)
    fsspec.filesystem("s3").pipe_file(f"{directory}/config.json", b"[]")
    with pytest.raises(snapreg.Damaged, match=r"config\.json"):
        directory.local()
    assert held(jobs.server.client().materialize("a", s3, save).local()) == FILES


def test_the_cache_keeps_to_its_size_but_never_drops_what_is_in_use(jobs, s3, monkeypatch):
    monkeypatch.setenv("SNAPREG_CACHE_SIZE", "35 kB")
    registry, copies = jobs.server.client(), []
    for number in range(6):
        directory = registry.materialize(str(number), s3, save)
        copies.append(directory.local())
        if number:
            directory.release()
    assert [os.path.exists(copy) for copy in copies] == [True, False, False, False, True, True]


def test_an_added_object_is_not_shown_to_the_next_job(jobs, url):
    filesystem, path = fsspec.core.url_to_fs(jobs.get("a", url, through_fsspec))
    filesystem.pipe_file(f"{path}/cache.arrow", b"more rows")
    again = jobs.server.client().materialize("a", url, pytest.fail)
    assert held(again) == held(again.local()) == FILES


@pytest.mark.parametrize("root", ["simplecache::s3://datasets/r", Path("s3://datasets/r")])
def test_what_only_looks_like_a_url_is_refused(jobs, root):
    with pytest.raises(snapreg.InvalidArgument, match="URL"):
        jobs.get("a", root)


def test_a_listing_that_fails_while_sealing_is_an_error(jobs, operator, sftp, monkeypatch):
    kind = fsspec.get_filesystem_class("sftp")
    ls = kind.ls

    def flaky(self, path, *arguments, **options):
        if path.endswith("/deep"):
            raise TimeoutError("no answer")
        return ls(self, path, *arguments, **options)

    monkeypatch.setattr(kind, "ls", flaky)
    with pytest.raises(OSError, match="no answer"):
        jobs.get("a", sftp, through_fsspec)
    assert operator.lookup("a") is None


def test_an_object_with_another_tag_and_the_same_bytes_stays(jobs, operator, s3):
    directory, store = jobs.get("a", s3, through_fsspec), fsspec.filesystem("s3")
    name = f"{directory}/deep/er/weights"
    before = store.info(name, refresh=True)["ETag"]
    where = dict(zip(["Bucket", "Key"], store.split_path(name), strict=False))
    where["UploadId"] = store.call_s3("create_multipart_upload", **where)["UploadId"]
    tag = store.call_s3("upload_part", **where, PartNumber=1, Body=store.cat(name))["ETag"]
    parts = {"Parts": [{"PartNumber": 1, "ETag": tag}]}
    assert (
        store.call_s3("complete_multipart_upload", **where, MultipartUpload=parts)["ETag"] != before
    )
    assert kinds(verify(operator, s3, deep=True)) == ["whole"]
    assert kinds(gc(operator, s3)) == ["kept"]
    assert jobs.get("a", s3, pytest.fail) == directory


def test_a_file_rewritten_in_memory_is_not_reused(jobs, tmp_path):
    root = f"memory://{tmp_path.name}"
    first = jobs.get("a", root, through_fsspec)
    fsspec.filesystem("memory").pipe(f"{first.snapshot.uri}/config.json", b"[]")
    second = jobs.get("a", root, through_fsspec)
    assert held(second.snapshot.uri) == FILES


@pytest.mark.parametrize("refused", ["", "/data/"], ids=["all", "the data"])
def test_a_refused_delete_is_a_failure_and_retires_nothing(
    jobs, operator, s3, monkeypatch, refused
):
    def intercept(request):
        if request.method == "DELETE" and refused in request.path:
            return 403, DENIED
        if request.method == "POST" and "delete" in request.args:
            return 200, f"<DeleteResult>{DENIED}</DeleteResult>"
        return None

    directory = jobs.get("a", s3, through_fsspec)
    with gateway(intercept) as endpoint:
        monkeypatch.setitem(fsspec.config.conf, "s3", endpoint)
        assert [kinds(gc(operator, s3, max_size=0)) for _ in range(2)] == [["failed"]] * 2
        assert operator.lookup("a") and jobs.get("a", s3, pytest.fail) == directory


def test_two_stores_with_one_buckets_name_do_not_harm_each_other(jobs, s3, monkeypatch):
    def to_another_bucket(request):
        for name in ("PATH_INFO", "RAW_URI", "REQUEST_URI"):
            request.environ[name] = request.environ[name].replace("/datasets", "/another", 1)

    fsspec.filesystem("s3").makedirs("another", exist_ok=True)
    builds = []
    with gateway(to_another_bucket) as second:
        for endpoint in [fsspec.config.conf["s3"], second] * 3:
            monkeypatch.setitem(fsspec.config.conf, "s3", endpoint)
            assert held(jobs.get("a", s3, lambda d: builds.append(through_fsspec(d)))) == FILES
    assert len(builds) == 2


@pytest.mark.parametrize("schemes", [("gs", "gcs"), ("gcs", "gs")])
def test_a_volume_is_not_renamed_by_its_librarys_spelling(jobs, monkeypatch, schemes):
    class Bucket(fsspec.get_filesystem_class("memory")):
        cachable = False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(re.sub("^gc?s://", "/", path))

    root = f"gs://bucket/{secrets.token_hex(4)}"
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", Bucket)
    Bucket.protocol = schemes
    directory = jobs.get("a", root, through_fsspec)
    Bucket.protocol = schemes[::-1]
    assert jobs.get("a", root, pytest.fail) == directory


def test_credentials_for_one_prefix_are_enough(jobs, operator, s3, monkeypatch):
    prefix = s3.rpartition("/")[2]

    def intercept(request):
        key = request.path.removeprefix("/datasets").lstrip("/") or request.args.get("prefix", "")
        return None if key.startswith(f"{prefix}/") else (403, DENIED)

    with gateway(intercept) as endpoint:
        monkeypatch.setitem(fsspec.config.conf, "s3", endpoint)
        directory = jobs.get("a", s3, through_fsspec)
        assert jobs.get("a", s3, pytest.fail) == directory
        assert kinds(verify(operator, s3, deep=True)) == ["whole"]
        assert kinds(import_paths(operator, s3)) == ["known"]
        assert kinds(gc(operator, s3, max_size=0)) == ["deleted"]


def test_a_misspelt_bucket_is_an_error(jobs, s3_bucket):
    with pytest.raises(OSError, match=r"s3://datsets/root: .*bucket"):
        jobs.get("a", "s3://datsets/root", through_fsspec)
    assert not fsspec.filesystem("s3", skip_instance_cache=True).exists("datsets")


def test_storage_options_reach_the_store(jobs, operator, s3, monkeypatch):
    options = {"storage_options": fsspec.config.conf["s3"]}
    with gateway(lambda request: (403, DENIED)) as refusing:
        monkeypatch.setitem(fsspec.config.conf, "s3", refusing)
        with pytest.raises(PermissionError):
            jobs.get("a", s3, save)
        assert held(jobs.server.client().materialize("a", s3, save, **options).local()) == FILES
        assert kinds(verify(operator, s3, **options)) == ["whole"]
        assert kinds(import_paths(operator, s3, **options)) == ["known"]
        assert kinds(gc(operator, s3, **options)) == ["spared"]


@pytest.mark.timeout(90)
def test_upkeep_of_many_snapshots_over_one_connection_ends(jobs, operator, sftp):
    with snapreg.Client(jobs.server.address) as registry:
        registry.materialize_many(dict.fromkeys(map(str, range(12)), through_fsspec), sftp)
    assert kinds(verify(operator, sftp)) == ["whole"] * 12
    assert kinds(gc(operator, sftp, max_size=0)) == ["deleted"] * 12


def test_a_connection_that_drops_during_a_build_loses_nothing(jobs, tmp_path):
    with sftp_server() as (start, cut):
        directory = jobs.get("a", f"{start}{tmp_path}/served", lambda d: (save(d), cut()))
        assert held(directory.removeprefix(start)) == FILES


def test_an_error_of_the_stores_own_kind_does_not_fail_a_finished_job(jobs, s3, monkeypatch):
    kind = fsspec.get_filesystem_class("s3")
    call = kind._call_s3

    async def flaky(self, method, *arguments, **options):
        if options.get("Key", "").endswith("COMPLETE"):
            raise RuntimeError("as gcsfs's HttpError, it is no OSError")
        return await call(self, method, *arguments, **options)

    monkeypatch.setattr(kind, "_call_s3", flaky)
    assert held(jobs.get("a", s3, through_fsspec)) == FILES


def test_a_job_that_just_exits_leaves_no_note_behind(jobs, job, s3):
    code = "import snapreg, sys; snapreg.Client(sys.argv[1]).materialize('a', sys.argv[2], print)"
    job(code, jobs.server.address, s3).finish()
    assert held(f"{s3}/.snapreg-volume/jobs") == {}


def test_a_job_on_a_downloaded_copy_leaves_the_location_alone(jobs, operator, s3, tmp_path):
    directory = jobs.get("a", s3, save)
    fsspec.filesystem("s3").get(f"{s3}/", str(tmp_path / "copy"), recursive=True)
    assert held(jobs.get("a", tmp_path / "copy", pytest.fail)) == FILES
    import_paths(operator, tmp_path / "copy")
    assert operator.lookup("a").uri == directory
    fsspec.filesystem("s3").rm(s3, recursive=True)
    import_paths(operator, tmp_path / "copy")
    assert held(operator.lookup("a").uri) == FILES


def test_jobs_that_may_only_read_share_one_copy_without_the_added_object(jobs, s3):
    fsspec.filesystem("s3").pipe_file(f"{jobs.get('a', s3, save)}/stray", b"")
    with gateway(lambda request: request.method not in ("GET", "HEAD") and (403, DENIED)) as store:
        first, second = (jobs.get("a", s3, pytest.fail, storage_options=store) for _ in range(2))
    assert first == second and held(first) == FILES


def test_a_private_copy_is_removed_at_exit(job, s3):
    code = """
        import pathlib, sys, snapreg
        build = lambda directory: [pathlib.Path(directory, name).touch() for name in "abcdef"]
        client = snapreg.Client(sys.argv[1], timeout=0.2)
        print(client.materialize("a", sys.argv[2], build, on_unavailable="compute"))
    """
    (directory,) = job(code, f"127.0.0.1:{free_port()}", s3).finish()
    assert "unregistered" in directory and held(directory) == {}


def test_a_deep_copy_of_a_directory_still_downloads(jobs, s3):
    config = {"data": jobs.server.client().materialize("a", s3, save)}
    assert held(deepcopy(config)["data"].local()) == FILES


@pytest.mark.parametrize("root", ["s3"], indirect=True)
def test_a_large_download_is_streamed_and_not_held_in_chunks(registry, root, caplog):
    def build(directory):
        Path(directory, "large").write_bytes(bytes(6 * 2**20))

    small_chunks = {"default_block_size": 5 * 2**20}
    directory = registry.materialize("key", root, build, storage_options=small_chunks)
    with caplog.at_level("INFO", "werkzeug"):  # the store's log of requests
        assert Path(directory.local(), "large").stat().st_size == 6 * 2**20
    assert len([line for line in caplog.messages if "GET" in line and "/large " in line]) == 1
