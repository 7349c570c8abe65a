import functools
import http.server
import os
import secrets
import threading
from pathlib import Path

import fsspec
import pytest

from snapreg import Unhashable, make_key
from tests.support import needs
from tests.support.sftp import sftp_server


@pytest.fixture
def prefix(s3_bucket):
    return f"{s3_bucket}/{secrets.token_hex(4)}"


@pytest.mark.parametrize("changed", ["data", "data/deep/a"])
def test_a_name_that_is_an_object_and_a_prefix_counts_as_both(prefix, changed):
    store = fsspec.filesystem("s3")
    store.pipe({f"{prefix}/data": b"abc", f"{prefix}/data/deep/a": b"abc"})
    key = make_key({}, sources=f"{prefix}/data")
    store.pipe(f"{prefix}/{changed}", b"abc")
    assert make_key({}, sources=f"{prefix}/data") == key
    store.pipe(f"{prefix}/{changed}", b"abd")
    assert make_key({}, sources=f"{prefix}/data") != key


def test_a_stores_url_among_the_values_counts_by_its_objects(prefix):
    values = [f"{prefix}/*.csv", "https://example.invalid/a", "postgresql://example.invalid/db"]
    keys = [make_key(values)]
    for name in ("a.csv", "a.log"):
        fsspec.filesystem("s3").pipe(f"{prefix}/{name}", b"abc")
        keys.append(make_key(values))
    assert keys[0] != keys[1] == keys[2]


def test_a_listing_that_fails_is_refused(monkeypatch, tmp_path):
    store, top = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.pipe({f"{top}/open/a": b"a", f"{top}/closed/a": b"a"})
    listing = type(store).ls

    def denying(self, path, **options):
        if "closed" in path:
            raise PermissionError(path)
        return listing(self, path, **options)

    monkeypatch.setattr(type(store), "ls", denying)
    for source in (top, f"{top}/*/a"):
        with pytest.raises(Unhashable, match="closed"):
            make_key({}, sources=source)


@pytest.mark.parametrize("source", ["d", "d/file", "d/directory", "d/*/a"])
def test_links_on_an_sftp_server_are_followed(source):
    def write(text):
        Path("elsewhere/a").write_text(text)
        os.utime("elsewhere/a", (10**9, 10**9))

    os.mkdir("d"), os.mkdir("elsewhere"), write("old")
    os.symlink("../elsewhere/a", "d/file")
    os.symlink("../elsewhere", "d/directory")
    with sftp_server() as (server, _):
        key = make_key({}, sources=f"{server}{Path.cwd()}/{source}")
        write("longer")
        assert make_key({}, sources=f"{server}{Path.cwd()}/{source}") != key
    assert "sesame" not in repr(key.ingredients)


def test_a_file_on_the_web_counts_and_a_directory_there_is_refused():
    needs.package("aiohttp")
    os.mkdir("d")
    Path("d/a").write_text("abc")
    os.utime("d/a", (10**9, 10**9))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=os.getcwd())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/d"
            key = make_key({}, sources=f"{url}/a")
            Path("d/a").write_text("abd")
            assert make_key({}, sources=f"{url}/a") != key
            Path("d/index.html").write_text("a page with a time, which its files do not change")
            for directory in (url, f"{url}/"):
                with pytest.raises(Unhashable, match="Name each of its files"):
                    make_key({}, sources=directory)
        finally:
            server.shutdown()
