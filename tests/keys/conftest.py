import functools

import pytest

import snapreg


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    """With an empty memo of contents, beside it."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("SNAPREG_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def database(tmp_path):
    """Keys are the same with any."""
    return f"sqlite:///{tmp_path}/snapreg.db"


@pytest.fixture
def cached(registry, tmp_path):
    return functools.partial(snapreg.cached, tmp_path / "root", registry=registry)
