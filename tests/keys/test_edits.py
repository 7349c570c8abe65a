import pytest

from snapreg_server.testing import Server
from tests.support import needs

needs.package("tokenizers")
needs.package("pyarrow")

from tests.keys.editing import Runner
from tests.keys.edits import CHANGES, LIBRARIES, NO_CHANGES

REFUSED = {
    *("a module imported by name", "a function found in globals()", "a generator object"),
    "a function found by pydoc.locate",
}


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("cache"))
    with (
        Server() as server,
        Runner(
            ["snapreg", *LIBRARIES], SNAPREG_ADDRESS=server.address, SNAPREG_CACHE_DIR=cache
        ) as runner,
    ):
        yield runner


@pytest.mark.parametrize("name", CHANGES)
def test_an_edit_that_changes_the_data_is_noticed(name, runner, tmp_path):
    expected = "refused" if name in REFUSED else "rebuilt"
    assert runner.outcome(CHANGES[name], tmp_path) == (expected, True)


@pytest.mark.parametrize("name", NO_CHANGES)
def test_an_edit_that_keeps_the_data_is_reused(name, runner, tmp_path):
    assert runner.outcome(NO_CHANGES[name], tmp_path) == ("reused", False)
