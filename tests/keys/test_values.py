"""What counts of values and code, and what is refused."""

import dataclasses
import functools
import itertools
import os
import random
import sqlite3
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest

from snapreg import Unhashable, make_key
from snapreg._common import limits
from snapreg._keys import twister, walk
from snapreg._keys.making import CallKeys
from tests.support import needs


def program(text, **variables):
    exec(text, variables)
    return variables["make"]


def differing(one, other):
    names = {*one.ingredients, *other.ingredients}
    return {name for name in names if one.ingredients.get(name) != other.ingredients.get(name)}


def test_ingredients_name_what_differs_and_hold_no_value():
    text = "def clean(x): return x + {}\ndef make(path, size): return clean(size), PASSWORD"

    def key(constant=1, size=1, password="hunter2", contents="a"):
        Path("a.txt").write_text(contents)
        return CallKeys(program(text.format(constant), PASSWORD=password)).key("a.txt", size)

    assert differing(key(), key(constant=2)) == {"function clean"}
    assert differing(key(), key(size=2)) == {"argument size"}
    assert differing(key(), key(password="other")) == {"global PASSWORD"}
    assert differing(key(), key(contents="b")) == {"input_files", "file a.txt"}
    assert "hunter2" not in repr(key().ingredients)
    assert "library pytest" in make_key(lambda: pytest.approx(1)).ingredients


def test_ingredients_fit_the_registry_however_many_or_long():
    names = [f"{'é' * 200}{number}" for number in range(600)]
    text = "".join(f"def {name}(): return N\n" for name in names) + f"def make(): {','.join(names)}"
    one, other = make_key(program(text, N=1)), make_key(program(text, N=2))
    assert differing(one, other) == {"global N"}
    assert differing(one, make_key(program(text.replace("N", "-N", 1), N=1)))
    assert len(one.ingredients) <= limits.INGREDIENTS
    assert max(len(name.encode()) for name in one.ingredients) <= limits.KEY_BYTES


@pytest.mark.parametrize(
    "make",
    [
        lambda: sqlite3.connect(":memory:"),
        lambda: (row for row in "ab"),
        threading.local,
        lambda: open(__file__),  # noqa: SIM115
    ],
)
def test_a_refusal_names_the_way_there_and_each_remedy_works(make):
    holder = types.SimpleNamespace(db=make())
    function = program("def find(): return str(state)\ndef make(): return find()", state=holder)
    way = r"make -> find -> global state\.db is a .*ignore=.*__snapreg_key__.*version="
    with pytest.raises(Unhashable, match=way):
        make_key(function)
    assert make_key(function, ignore="state") != make_key(function, ignore="state.db")
    vouched = make_key(function, version=1)
    assert vouched != make_key(function, version=2)
    holder.size = 1  # a version stands only for what cannot be seen
    assert vouched != make_key(function, version=1)
    getattr(holder.db, "close", int)()


def test_a_method_that_calls_super_counts_all_of_its_object():
    class Base:
        def make(self):
            return self.rate

    class Job(Base):
        def make(self):
            return self.size, super().make()

    job = Job()
    job.size = job.rate = 1
    before = CallKeys(job.make).key()
    job.rate = 2
    assert CallKeys(job.make).key() != before


@pytest.mark.parametrize(
    "body",
    [
        "@dataclasses.dataclass\nclass make:\n  n: {}".format,
        "T, N = typing.TypeVar('T'), typing.NewType('N', {})\n"
        "class make(typing.Generic[T]):\n  a: T\n  b: N\n  c: typing.Optional['make']".format,
        "class make(typing.TypedDict):\n  n: {}".format,
        "class make(typing.NamedTuple):\n  n: type = {}".format,
        "class make(pydantic.BaseModel):\n  n: {}".format,
        "class make(pydantic.BaseModel):\n  _n = {}".format,
        "class make(pydantic.BaseModel):\n  int: str\n  float: str\n"
        "  @pydantic.field_validator('{}')\n  def f(value): pass".format,
        "@attrs.define\nclass make:\n  n: int = attrs.field(converter={})".format,
    ],
)
def test_what_a_library_makes_of_a_class_body_counts(body):
    needs.installed("attrs"), needs.installed("pydantic")
    head = "import attrs, dataclasses, pydantic, typing\n"
    keys = [make_key(program(head + body(k), __name__=__name__)) for k in ("int", "int", "float")]
    assert keys[0] == keys[1] != keys[2]


def test_a_class_may_say_what_counts_of_it():
    class Table:
        def __init__(self, revision):
            self.rows, self.revision = (row for row in "ab"), revision

        def __snapreg_key__(self):
            return self.revision

    def key(table):
        return CallKeys(lambda table: table.rows).key(table)

    assert key(Table(1)) == key(Table(1)) != key(Table(2))


def test_ignore_takes_arguments_attributes_entries_and_paths():
    @dataclasses.dataclass
    class Job:
        size: int
        started: int

    def key(workers, job, options):
        ignore = ["workers", "Job.started", "options.loader.rate", Path("logs")]
        keys = CallKeys(lambda workers, job, options: (job, options, "logs/"), ignore=ignore)
        return keys.key(workers, job, options)

    first = key(1, Job(1, 1), {"loader": {"rate": 1, "size": 1}})
    os.mkdir("logs"), Path("logs/a").touch()
    assert first == key(2, Job(1, 2), {"loader": {"rate": 2, "size": 1}})
    assert first != key(1, Job(2, 1), {"loader": {"rate": 1, "size": 1}})
    assert first != key(1, Job(1, 1), {"loader": {"rate": 1, "size": 2}})


def test_calls_that_python_takes_for_equal_have_one_key():
    keys = CallKeys(lambda directory, a, b=2, *rest, **more: None, skip=1)
    assert keys.key(1) == keys.key(1, 2) == keys.key(b=2, a=1)
    assert len({keys.key(1), keys.key(2, 1), keys.key(1, 2, 3), keys.key(1, c=3)}) == 4
    with pytest.raises(TypeError, match="missing a required argument"):
        keys.key()


def test_many_calls_walk_the_function_once(monkeypatch):
    keys = CallKeys(program("def f(): pass\ndef make(path): f()"))
    monkeypatch.setattr(walk, "summarize", None)
    assert len({keys.key(number) for number in range(3)}) == 3


def test_values_that_look_alike_differ():
    first, second = object(), object()
    numbers = list(range(10))
    values = [
        *([first, second, first], [first, second, second], iter("ab"), iter("b"), len, max),
        *(numbers, [*numbers[:-1], 9.0], [*numbers[:-1], "9"], [False, *numbers[1:]], {*numbers}),
        *(dict.fromkeys(numbers), dict.fromkeys(map(str, numbers)), 10**5000, 10**5000 + 1),
        *("a".join, "b".join, str.upper, str.lower, functools.partial(max, 1), int, list[int]),
        *(dataclasses.make_dataclass("Row", [("n", int, default)]) for default in (1, 2)),
        *(bytes(10**5), bytes(10**5 - 1) + b"a", memoryview(b"a"), {"a": 1}.keys()),
    ]
    keys = CallKeys(lambda value: value)
    assert len({keys.key(value) for value in values}) == len(values)


def test_arrays_and_tables_count_by_every_item():
    np, pd = needs.package("numpy"), needs.package("pandas")

    def values():
        large = np.zeros(2**22 + 1)
        large[-1] = 1
        grid, table = np.arange(6).reshape(2, 3), pd.DataFrame({"a": [1, 2], "b": ["x", None]})
        return [
            *(large, large * 0, large[::2], grid, grid.T, grid.reshape(3, 2), grid[:0], grid[0, 0]),
            *(np.array(1), np.array(["a"]), np.array(["b"], object), np.zeros(1, "i4,f4")),
            *(np.ma.array([1], mask=[mask]) for mask in (0, 1)),
            *(np.array([day], "datetime64[D]") for day in (0, 1)),
            *(np.random.default_rng(0), np.random.default_rng(1), np.float32, np.dtype("f4")),
            *(table, table.fillna("y"), table[::-1], table["a"], np.add, np.random.shuffle),
        ]

    keys = [make_key(value) for value in values()]
    assert len(set(keys)) == len(keys)
    assert keys == [make_key(value) for value in values()]


@pytest.mark.parametrize(
    ("library", "seed", "draw"),
    [
        ("random", "random.seed", "random.random"),
        ("numpy", "numpy.random.seed", "numpy.random.rand"),
        ("torch", "torch.manual_seed", "torch.rand"),
    ],
)
def test_a_global_generator_counts_once_it_is_seeded_outside(library, seed, draw):
    needs.installed(library)
    code = f"""
import {library}
draw = {draw}
def seeds_itself(): {seed}(0), {draw}()
for number in (None, 1, 1, 2):
    {seed}(number) if number else [draw(*[1] * ({library!r} != 'random')) for _ in range(999)]
    keys = [snapreg.make_key(f) for f in (lambda: {draw}(), lambda: draw(), seeds_itself)]
    print(*(digest for key in keys for name, digest in key.ingredients.items() if "seed " in name))
"""
    unseeded, one, again, two = (line.split() for line in printed(code).splitlines())
    assert (unseeded, len(one)) == ([], 2)
    assert one == again and not {*one} & {*two}


@pytest.mark.parametrize("draws", [0, 1, 624, 625, 5000])
@pytest.mark.parametrize("seed", [None, 0, 42, 2**70, "trial 3"])
def test_the_state_of_pythons_generator_shows_whether_it_was_seeded(seed, draws):
    generator = random.Random(seed)
    generator.getrandbits(32 * draws)
    assert twister.was_seeded(generator.getstate()[1]) == (seed is not None)


def test_a_seed_from_before_snapreg_was_imported_is_refused():
    code = """
import random
random.seed(1), random.random()
import snapreg
snapreg.make_key(lambda: (random.seed(2), random.random()))
snapreg.make_key(lambda: random.random(), version=1)
print("so far")
snapreg.make_key(lambda: random.random())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "so far\n" and "Import snapreg first" in done.stderr


def test_what_pandas_takes_from_its_caller_counts():
    np = needs.package("numpy")

    def keys(limit, seed):
        np.random.seed(seed)
        space = {"LIMIT": limit}
        calls = ("query('n > @LIMIT')", "sample(3)", "sample(3, random_state=0)")
        return [make_key(eval(f"lambda table: table.{call}", space)) for call in calls]

    assert [a == b for a, b in zip(keys(1, 1), keys(2, 2), strict=True)] == [False, False, True]


def test_cycles_and_shared_parts_end():
    def ring(size, last):
        nodes = [types.SimpleNamespace(value=0) for _ in range(size)]
        for node, following in itertools.pairwise([*nodes, nodes[last]]):
            node.next = following
        return make_key(nodes[0])

    assert ring(3, 0) == ring(3, 0)
    assert len({ring(3, 0), ring(3, 1), ring(4, 0)}) == 3

    def doubled(value):
        for _ in range(60):
            value = [value, value]
        return value

    assert make_key(doubled(1)) != make_key(doubled(2))


def test_deep_values_are_refused_and_deep_calls_are_not():
    nested = []
    for _ in range(100_000):
        nested = [nested]
    with pytest.raises(Unhashable, match=r"make -> global DEEP is nested too deeply.*ignore="):
        make_key(program("def make(): return DEEP", DEEP=nested))
    chain = "".join(f"def f{n}(): return f{n + 1}()\n" for n in range(2000)) + "make = f0\n"
    assert make_key(program(chain, f2000=min)) != make_key(program(chain, f2000=max))


def test_words_that_name_directories_by_chance_are_no_inputs():
    words = ["logs", *map(str, range(100))]
    function = program("def make(row): return row['logs'], {'/', '.'}, WORDS", WORDS=words)
    before = make_key([function, {"logs": 1}])
    os.mkdir("logs"), Path("logs/a").touch()
    assert make_key([function, {"logs": 1}]) == before


def test_a_name_that_hydra_would_instantiate_counts_as_its_code(monkeypatch):
    keys = set()
    for number in (1, 2):
        module = types.ModuleType("steps")
        exec(f"def clean(): return {number}", vars(module))
        monkeypatch.setitem(sys.modules, "steps", module)
        keys.add(make_key({"_target_": "steps.clean"}))
    assert len(keys) == 2


def printed(code, *paths):
    path = os.pathsep.join([*map(str, paths), *sys.path])
    command = [sys.executable, "-Bc", f"import snapreg\n{code}"]
    return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True)


@pytest.mark.parametrize("kind", ["editable", "from a directory", "released"])
def test_only_a_released_library_counts_by_its_version_alone(kind):
    site = Path("site-packages").absolute()
    source = Path("src").absolute() if kind == "editable" else site
    (site / "mine-1.dist-info").mkdir(parents=True)
    (source / "mine").mkdir(parents=True)
    (site / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    if kind != "released":
        (site / "mine-1.dist-info/direct_url.json").write_text('{"url": "file:///src"}')
    keys = set()
    for number in (1, 2):
        (source / "mine/__init__.py").write_text(f"def f(): return {number}")
        installed = (
            "mine.pth,sha256=0" if kind == "editable" else f"mine/__init__.py,sha256={number}"
        )
        (site / "mine-1.dist-info/RECORD").write_text(f"{installed},9\n")
        keys.add(printed("import mine; print(snapreg.make_key(lambda: mine.f()))", site, source))
    assert len(keys) == (1 if kind == "released" else 2)


def test_a_script_has_the_same_key_when_it_is_imported():
    Path("job.py").write_text(
        "import snapreg\nN = 1\ndef f(): return N\nprint(snapreg.make_key(lambda: f()))"
    )
    assert printed("import job") == printed("exec(open('job.py').read())")


def test_a_notebook_sees_an_edited_cell_and_not_one_that_ran_again():
    needs.installed("IPython")
    code = """
from IPython import InteractiveShell
shell = InteractiveShell()
for number in (1, 1, 2):
    shell.run_cell(f"def helper(): return {number}", store_history=True)
    shell.run_cell("import snapreg; print(snapreg.make_key(lambda: helper()))", store_history=True)
"""
    first, again, edited = printed(f"import os; os.environ['IPYTHONDIR'] = 'ipython'{code}").split()
    assert first == again != edited


@pytest.mark.parametrize("options", [{}, {"version": 1}, {"ignore": "get_ipython"}])
def test_a_notebooks_shell_command_is_refused(options):
    inputs = needs.package("IPython.core.inputtransformer2").TransformerManager()
    make = program(inputs.transform_cell("def make():\n    !echo {N}"), N=1, get_ipython=object)
    with pytest.raises(Unhashable, match=r"make runs a `!command`.*subprocess\.run"):
        make_key(make, **options)
