"""What differs from one Python to the next: bytecode, annotations, imports and builtin types."""

import dis
import os
import sys
import types
from pathlib import Path

import pytest

from snapreg import Unhashable, make_key
from snapreg._keys import bytecode
from tests.keys.editing import edited

newest = pytest.mark.skipif(sys.version_info < (3, 15), reason="new in Python 3.15")


@pytest.fixture
def keys(monkeypatch):
    """Of a program's `make`, before and after the edit in it or in its module `lib.helpers`."""
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    os.mkdir("lib"), Path("lib/__init__.py").touch()

    def key(side, text, helpers):
        Path("lib/helpers.py").write_text(edited(helpers, side))
        monkeypatch.setitem(sys.modules, "program", module := types.ModuleType("program"))
        exec(edited(text, side), vars(module))
        try:
            first = make_key(module.make)
            module.make()
            assert make_key(module.make) == first
            return first
        finally:
            sys.modules.pop("lib", None), sys.modules.pop("lib.helpers", None)

    return lambda text, helpers="": {key(side, text, helpers) for side in (0, 1)}


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"def make(x='abc', y=1): return {expression}"
            for expression in (
                *("«0¦False»", "«255¦256»", "«-1¦-2»", "«None¦''»", "«True¦False»", "«0.0¦-0.0»"),
                *("x[«1:¦:1»]", "x[::«1¦True»]", "«all¦any»(c for c in x)", "y «is¦is not» x"),
                *("f'{x«!r¦!s»}'", "t'{x«!r¦»}'", "t'{x:«1¦2»}'", "t'«a¦b»{x}'", "«t¦f»'{x}'"),
                *("dict(«a¦b»=1)", "{«'a'¦'b'»: x, 'c': y}", "«x, y¦y, x»"),
            )
        ),
        "N = «1¦2»\nT = t'{N}'\ndef make(): return T",
        "import functools as f\nP = f.partial(pow, «f.Placeholder, ¦»2)\ndef make(): return P(3)",
        "U = int | «str¦None»\ndef make(): return U",
        "type A = list[A] | «int¦str»\ndef make(): return A.__value__",
        "def make[T](): return N\nN = «1¦2»",
        "class make:\n  n: Later\nclass Later: N = «1¦2»",
        "class make:\n  n: Missing[«int¦str»]",
        "class make:\n  n: 'a' | «int¦str»",
        "from __future__ import annotations\nclass make:\n  n: «int¦str»",
        "K = «int¦str»\ndef make():\n  class C:\n    n: K\n  return C.__annotations__",
        "import functools\nclass make:\n  @functools.cache\n  def __call__(self): return «1¦2»",
        # The comprehension's variable is a cell, and the argument of the same name is not.
        "def make(c={'a': «1¦2», 'b': 0}): return [lambda: c['b'] for c in ()], c['a']",
        "def make(c={'a': «1¦2», 'b': 0}):\n  match c:\n    case {'a': n}: return n, c['b']",
        pytest.param("D = frozendict(a=«1¦2»)\ndef make(): return D['a']", marks=newest),
        pytest.param("S = sentinel('«a¦b»')\ndef make(): return repr(S)", marks=newest),
        pytest.param(
            "A = sentinel('a'); B = «A¦sentinel('a')»\ndef make(): return A is B", marks=newest
        ),
    ],
)
def test_an_edit_counts(text, keys):
    assert len(keys(text)) == 2


@pytest.mark.parametrize(
    "text",
    [
        "def make():\n«¦  '''Why.'''\n»  return 'a', None, 1",
        "def make():\n  def inner():\n«¦    '''Why.'''\n»    return 'a'",
        "«¦" + "\n" * 300 + "»def make():\n  class C:\n«¦    '''Why.'''\n»    n: int",
        "def make(a=1):\n  b = a«; ¦\n  »return max(b, «¦\n    »a)",
        "def make(a«¦: Missing» = 1)«¦ -> int»: return a",
        "class make:\n  n: list[Missing] | None\n«¦make.__annotate__»",
        "class make:\n  n: int\n«¦make.__annotations__»",
        "C = {'size': 1, 'rate': «1¦2»}\ndef make(): return t'{C['size']}'",
    ],
)
def test_an_edit_does_not_count(text, keys):
    assert len(keys(text)) == 1


@pytest.mark.parametrize(
    "text",
    [
        "def make():\n  import lib.helpers\n  return lib.helpers.f()",
        "def make():\n  import lib.helpers as h\n  return h.f()",
        "def make():\n  try:\n    from lib.helpers import f\n  finally: pass\n  return f()",
        "__package__ = 'lib'\ndef make():\n  from . import helpers\n  return helpers.f()",
        *(
            pytest.param(text, marks=newest)
            for text in (
                "lazy import lib.helpers\ndef make(): return lib.helpers.f()",
                "lazy import lib.helpers as h\ndef make(): return h.f()",
                "lazy from lib import helpers\ndef make(): return helpers.f()",
                "lazy from lib.helpers import f\ndef make(): return f()",
                "__lazy_modules__ = ['lib.helpers']\nfrom lib.helpers import f\ndef make(): f()",
                "lazy import absent\nlazy from lib.helpers import f\ndef make(): f() or absent",
            )
        ),
    ],
)
def test_an_import_leads_to_what_is_used_of_the_module(text, keys):
    assert len(keys(text, "def f(): return «1¦2»")) == 2
    assert len(keys(text, "def f(): return 1\ndef g(): return «1¦2»")) == 1


@newest
def test_a_lazy_import_that_fails_or_is_by_name_is_refused(keys):
    with pytest.raises(Unhashable, match="make -> import f: ZeroDivisionError"):
        keys("lazy from lib.helpers import f\ndef make(): return f()", "1 / 0")
    with pytest.raises(Unhashable, match="only known when it runs"):
        keys("def make(): return __lazy_import__('lib')")


@pytest.mark.parametrize(
    ("expression", "counts"),
    [
        *(("f('data')", True), ("f(path='data')", True), ("f(['data', x])", True)),
        *(("{x: 'data', 'b': x}", True), ("{f('data'): x}", True), ("{'data/a': x}", True)),
        *(("{'a': x or 'data', 'b': x}", True), ("{'a': {'b': f(x, 'data')}}", True)),
        *(("{'data': f(x, x), 'b': {'data': x.y}}", False), ("f(data=1)", False)),
        *(("f()['data']", False), ("t'{data}'", False), ("os.savetxt('data/a', x)", False)),
        *(("open('data/a', mode='w')", False), ("f('data/a').write_text(x)", False)),
    ],
)
def test_a_string_names_an_input_unless_it_is_a_key_or_an_output(expression, counts):
    os.mkdir("data"), Path("data/a").touch()
    exec(f"import os\ndef make(f, x): return {expression}", space := {})
    assert ("file data/a" in make_key(space["make"]).ingredients) == counts


def test_every_instruction_that_loads_a_name_is_known():
    """A new one would hide a variable from keys."""
    with_names = {dis.opname[code] for code in (*dis.hasname, *dis.haslocal, *dis.hasfree)}
    loads = {name.replace("_BORROW", "") for name in with_names if "LOAD_" in name}
    others = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_ATTR", "LOAD_SUPER_ATTR"}
    never_in_code = {"LOAD_CLOSURE", "INSTRUMENTED_LOAD_SUPER_ATTR"}
    assert loads - never_in_code - others <= {*bytecode._VARIABLE, *bytecode._FUSED}
    assert [dis.opname[code] for code in dis.hasconst] == ["LOAD_CONST"]
