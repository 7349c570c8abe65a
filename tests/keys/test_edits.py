import os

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
# What a job logs as changed, and after which edits.
BLAMED = {
    'function "make"': [
        *("a constant", "an operator", "a constant's type", "indentation", "the reach of a try"),
        "a comprehension",
    ],
    'function "f"': [
        *("a helper", "an imported helper", "a helper in a module", "a helper found by getattr"),
        *("an import inside the function", "a helper under lru_cache"),
        "a helper under contextmanager",
    ],
    'function "g"': ["a helper's helper"],
    'function "more.g"': ["a decorator"],
    'function "_"': ["an overload of singledispatch"],
    'function "C.f"': ["a method"],
    'function "B.f"': ["an inherited method"],
    'function "C.n"': ["a property"],
    'function "C.<lambda>"': ["a dataclass's default"],
    'function "<lambda>"': ["a function patched into a library"],
    'function "<lambda>" and the function "<lambda> (2)"': ["two lambdas, swapped"],
    'code "helpers:C"': ["a method of an unpickled object"],
    'default "make.size"': ["a default"],
    'default "f.size"': ["a keyword-only default"],
    'argument "args"': ["an argument"],
    'variable "outer.make.n"': ["a closure"],
    'variable "sys.argv"': ["a flag parsed inside the function"],
    'global "SIZE"': ["a global"],
    'global "ROWS"': ["an item of a global list"],
    'global "D"': ["the order of a dict"],
    'global "STOP"': ["a global set"],
    'global "WORD"': ["a compiled pattern"],
    'global "N"': ["a module's global"],
    'global "f"': ["a partial's argument"],
    'global "c"': ["an object's slot"],
    'global "args.size"': ["a flag that the code reads"],
    'global "A"': ["one number of an array", "an array's dtype"],
    'global "rng"': ["a generator's seed"],
    'global "tokenizer"': ["a tokenizer's normalizer", "a tokenizer's added tokens"],
    # Moving is the cause here. What the program reads beside it is only known after a build.
    'global "__file__"': ["a file beside the script, in another checkout"],
    'import "f: lib.b.N"': ["a relative import in a package"],
    'attribute "helpers.C.N"': ["a class attribute"],
    'attribute "helpers.E.members"': ["an enum's value"],
    'attribute "__main__.C.N"': ["a class found by __subclasses__"],
    'seed of "random"': ["the global seed"],
    'version of the library "shout"': [
        *("a library's version", "a library imported inside the function"),
    ],
    'environment variable "SIZE"': [
        *("an environment variable", "an environment variable whose name is computed"),
        "an environment variable in expandvars",
    ],
    'environment variable "MY_SIZE"': ["environment variables with a prefix"],
    'file "data/a.txt"': [
        *("a file given as a path", "a file named by a string", "a file that native code reads"),
        *("a file in a directory", "a file whose name is computed", "a file that was missing"),
        *("a file that a manifest names", "a file read in a thread", "a file read by linecache"),
        *("a file read in a forked worker", "a computed name that pyarrow reads"),
        *("a file that a command reads", "a file that lru_cache has loaded"),
        "a file that linecache has loaded",
    ],
    'file "./data/a.txt"': ["a file under the working directory, in another checkout"],
    'file "a.txt"': ["a match that native code reads"],
    'matches of "*.csv"': ["a new match of a pattern"],
    'presence of "data/a.txt"': ["a file whose presence is tested"],
    'size of "data/a.txt"': ["a file whose size is taken"],
}
REASONS = {name: f"The {what} changed." for what, names in BLAMED.items() for name in names}
REASONS["a new file in a directory"] = 'The file "data/b.txt" was added.'
# Each edit is tried in a sweep, whose parameter sets share a name. A few get a wide one.
SETS = int(os.environ.get("SNAPREG_TEST_SETS", "2"))
WIDE = {"a helper", "an argument", "a file given as a path", "a file whose name is computed"}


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
def test_an_edit_that_changes_the_data_is_noticed_and_named(name, runner, tmp_path):
    expected = "refused" if name in REFUSED else "rebuilt"
    sets = 10 if name in WIDE else SETS
    assert runner.outcome(CHANGES[name], tmp_path, sets) == (expected, True)
    assert runner.reasons == ([] if name in REFUSED else [REASONS[name]] * sets)


@pytest.mark.parametrize("name", NO_CHANGES)
def test_an_edit_that_keeps_the_data_is_reused(name, runner, tmp_path):
    assert runner.outcome(NO_CHANGES[name], tmp_path) == ("reused", False)
