import functools

import pytest

import snapreg
from tests.support import needs


@pytest.fixture
def database(tmp_path):
    needs.package("pyarrow")
    return f"sqlite:///{tmp_path}/snapreg.db"


@pytest.fixture
def make(registry, tmp_path):
    """`snapreg.rows` on a root of its own."""
    return functools.partial(snapreg.rows, root=tmp_path / "root", registry=registry)
