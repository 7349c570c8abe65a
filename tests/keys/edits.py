"""Small programs, each with one edit. The benchmark runs the same table against other caches.

A program defines `make`, and perhaps `ARGS` for it. In any of its files, `«old¦new»` is the edit.
"""

from dataclasses import dataclass, field


@dataclass
class Case:
    main: str
    files: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)
    arguments: str = ""
    moved: bool = False  # the second run is in another checkout
    touched: bool = False  # else a rewritten file keeps its modification time


def helper(text, call="helpers.f(3)", how="import helpers"):
    return Case(f"{how}\ndef make(): return {call}", {"helpers.py": text})


def reader(main, text="«abc¦abd»", name="data/a.txt", **files):
    imports = "import glob, json, os\nfrom pathlib import Path\n"
    return Case(imports + main, {name: text, **files})


def installed(version, value):
    return {
        "site-packages/shout/__init__.py": f"def f(): return {value}",
        "site-packages/shout-1.dist-info/METADATA": f"Name: shout\nVersion: {version}\n",
        "site-packages/shout-1.dist-info/RECORD": "shout/__init__.py,,\n",
    }


LIBRARIES = ["numpy", "tokenizers"]
SITE = "import sys; sys.path.append('site-packages')\n"
TOKENIZER = """
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?"))
tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
def make(): return tokenizer.encode("a B c b").ids
"""
# A path that no string of the program spells out.
HIDDEN = "def place(): return ''.join(reversed('txt.a/atad'))\n"

CHANGES = {
    "a constant": Case("def make(): return «1¦2»"),
    "an operator": Case("def make(x=3): return x «+¦-» 1"),
    "a constant's type": Case("def make(): return «1¦1.0»"),
    "indentation": Case("def make(n=0):\n  for _ in 'ab':\n    n += 1\n  «  ¦»n *= 3\n  return n"),
    "the reach of a try": Case(
        "def make(x=0):\n  try:\n    try:\n      y = 1\n«      1 / x\n¦»    except Exception:\n"
        "      return 'inner'\n«¦    1 / x\n»  except Exception:\n    return 'outer'"
    ),
    "a default": Case("def make(size=«1¦2»): return size"),
    "a keyword-only default": Case("def f(*, size=«1¦2»): return size\ndef make(): return f()"),
    "an argument": Case("def make(size): return size\nARGS = [«1¦2»]"),
    "a closure": Case("def outer(n):\n  def make(): return n\n  return make\nmake = outer(«1¦2»)"),
    "a comprehension": Case("def make(): return [x * «2¦3» for x in range(3)]"),
    "a global": Case("SIZE = «1¦2»\ndef make(): return SIZE"),
    "an item of a global list": Case("ROWS = [1, «2¦3»]\ndef make(): return ROWS"),
    "the order of a dict": Case("D = {«'a': 1, 'b': 2¦'b': 2, 'a': 1»}\ndef make(): return [*D]"),
    "a global set": Case("STOP = {'x', «'y'¦'z'»}\ndef make(): return sorted(STOP)"),
    "a compiled pattern": Case(
        "import re\nWORD = re.compile('a', «0¦re.I»)\ndef make(): return WORD.findall('aA')"
    ),
    "a helper": Case("def f(): return «1¦2»\ndef make(): return f()"),
    "a helper's helper": Case("def g(): return «1¦2»\ndef f(): return g()\ndef make(): return f()"),
    "two lambdas, swapped": Case(
        "f, g = lambda: 1, lambda: 2\nALL = [«f, g¦g, f»]\ndef make(): return [s() for s in ALL]"
    ),
    "an imported helper": helper("def f(x): return x + «1¦2»", "f(3)", "from helpers import f"),
    "a helper in a module": helper("def f(x): return x + «1¦2»"),
    "a module's global": helper("N = «1¦2»\ndef f(x): return x + N"),
    "a helper found by getattr": helper(
        "def f(x): return «1¦2»", "getattr(helpers, 'F'.lower())(3)"
    ),
    "an import inside the function": Case(
        "def make():\n  from helpers import f\n  return f()",
        {"helpers.py": "def f(): return «1¦2»"},
    ),
    "a relative import in a package": Case(
        "import lib.a\ndef make(): return lib.a.f()",
        {
            "lib/__init__.py": "",
            "lib/a.py": "def f():\n  from . import b\n  return b.N",
            "lib/b.py": "N = «1¦2»",
        },
    ),
    "a module imported by name": Case(
        "import importlib\ndef make(): return importlib.import_module('help' + 'ers').N",
        {"helpers.py": "N = «1¦2»"},
    ),
    "a function found in globals()": Case(
        "def f(): return «1¦2»\ndef make(): return globals()['F'.lower()]()"
    ),
    "a decorator": Case(
        "import functools\ndef more(f):\n  @functools.wraps(f)\n  def g(): return f() + «1¦2»\n"
        "  return g\n@more\ndef make(): return 1"
    ),
    "a helper under lru_cache": helper(
        "import functools\n@functools.cache\ndef f(x): return «1¦2»"
    ),
    "a helper under contextmanager": Case(
        "import contextlib\n@contextlib.contextmanager\ndef f(): yield «1¦2»\n"
        "def make():\n  with f() as x: return x"
    ),
    "an overload of singledispatch": helper(
        "import functools\n@functools.singledispatch\ndef f(x): pass\n"
        "@f.register\ndef _(x: int): return «1¦2»"
    ),
    "a partial's argument": Case(
        "import functools\nf = functools.partial(pow, «2¦3»)\ndef make(): return f(2)"
    ),
    "a method": helper("class C:\n  def f(self): return «1¦2»", "helpers.C().f()"),
    "an inherited method": helper(
        "class B:\n  def f(self): return «1¦2»\nclass C(B): pass", "helpers.C().f()"
    ),
    "a property": helper(
        "class C:\n  @property\n  def n(self): return «1¦2»\nc = C()", "helpers.c.n"
    ),
    "a class attribute": helper(
        "class C:\n  N = «1¦2»\n  def f(self): return self.N", "helpers.C().f()"
    ),
    "an object's slot": Case(
        "class C:\n  __slots__ = ['n']\n  def f(self): return self.n\nc = C(); c.n = «1¦2»\n"
        "def make(): return c.f()"
    ),
    "a dataclass's default": helper(
        "from dataclasses import dataclass, field\n@dataclass\nclass C:\n"
        "  sizes: list = field(default_factory=lambda: [«1¦2»])",
        "helpers.C().sizes",
    ),
    "an enum's value": helper(
        "import enum\nclass E(enum.Enum):\n  A = «1¦2»", "helpers.E['A'].value"
    ),
    "a flag that the code reads": Case(
        "import argparse\nparser = argparse.ArgumentParser(); parser.add_argument('--size')\n"
        "args = parser.parse_args()\ndef make(): return args.size",
        arguments="--size «1¦2»",
    ),
    "a flag parsed inside the function": Case(
        "import argparse\ndef make():\n  parser = argparse.ArgumentParser()\n"
        "  parser.add_argument('--size')\n  return parser.parse_args().size",
        arguments="--size «1¦2»",
    ),
    "an environment variable": Case(
        "import os\ndef make(): return os.environ.get('SIZE')", environment={"SIZE": "«1¦2»"}
    ),
    "one number of an array": Case(
        "import numpy as np\nA = np.zeros(10**5); A[50_000] = «1¦2»\ndef make(): return A.sum()"
    ),
    "an array's dtype": Case(
        "import numpy as np\nA = np.zeros(2, '«i4¦f4»')\ndef make(): return A.tolist()"
    ),
    "a generator's seed": Case(
        "import random\nrng = random.Random(«1¦2»)\ndef make(): return rng.getstate()[1][1]"
    ),
    "the global seed": Case(
        "import random, snapreg\nrandom.seed(«1¦2»)\ndef make(): return random.getstate()[1][1]"
    ),
    "a tokenizer's normalizer": Case(
        TOKENIZER + "«¦tokenizer.normalizer = normalizers.Lowercase()»"
    ),
    "a tokenizer's added tokens": Case(TOKENIZER + "«¦tokenizer.add_tokens(['c'])»"),
    "a library's version": Case(
        SITE + "import shout\ndef make(): return shout.f()", installed("«1¦2»", "«1¦2»")
    ),
    "a library imported inside the function": Case(
        SITE + "def make():\n  import shout\n  return shout.f()", installed("«1¦2»", "«1¦2»")
    ),
    "a file given as a path": reader(
        "def make(path): return path.read_text()\nARGS = [Path('data/a.txt')]"
    ),
    "a file named by a string": reader("def make(): return open('data/a.txt').read()"),
    "a file that native code reads": reader(
        "import pyarrow.csv\ndef make(): return pyarrow.csv.read_csv('data/a.txt').to_pylist()",
        "n\n«1¦2»\n",
    ),
    "a file in a directory": reader(
        "def make(top): return [p.read_text() for p in top.iterdir()]\nARGS = [Path('data')]"
    ),
    "a new file in a directory": reader(
        "def make(): return sorted(os.listdir('data'))", "a", **{"data/«a¦b».txt": "a"}
    ),
    "a file whose name is computed": reader(HIDDEN + "def make(): return open(place()).read()"),
    "a file that a manifest names": reader(
        "def make(): return open(json.load(open('list.json'))[0]).read()",
        **{"list.json": '["data/a.txt"]'},
    ),
    "a file that was missing": reader(
        HIDDEN + "def make():\n  try: return open(place()).read()\n  except OSError: return None",
        "a",
        "data/«b¦a».txt",
    ),
    "a new match of a pattern": reader(
        "def make(): return sorted(glob.glob('*.csv'))", "a", "a.csv", **{"«a¦b».csv": "a"}
    ),
    "a file read in a thread": reader(
        HIDDEN + "from concurrent.futures import ThreadPoolExecutor\n"
        "def make(): return ThreadPoolExecutor().submit(Path(place()).read_text).result()"
    ),
    "a file read in a forked worker": reader(
        HIDDEN + "import multiprocessing\ndef read(path): return open(path).read()\ndef make():\n"
        "  with multiprocessing.get_context('fork').Pool(1) as p: return p.map(read, [place()])"
    ),
    "a file that linecache has loaded": reader(
        HIDDEN + "import linecache\ndef make(): return linecache.getline(place(), 1)\nmake()"
    ),
    "a file beside the script, in another checkout": Case(
        "import os\ndef make(): return open(os.path.dirname(__file__) + '/n' + '.txt'[:]).read()",
        {"n.txt": "«1¦2»"},
        moved=True,
    ),
    "a file under the working directory, in another checkout": Case(
        "import os\n" + HIDDEN + "def make(): return open(os.path.abspath(place())).read()",
        {"data/a.txt": "«1¦2»"},
        moved=True,
    ),
    "a file whose presence is tested": reader(
        HIDDEN + "def make(): return Path(place()).exists()", "a", "data/«b¦a».txt"
    ),
    "a file whose size is taken": reader(
        HIDDEN + "def make(): return os.path.getsize(place())", "«a¦ab»"
    ),
    "a computed name that pyarrow reads": reader(
        HIDDEN + "import pyarrow.csv\ndef make(): return pyarrow.csv.read_csv(place()).to_pylist()",
        "n\n«1¦2»\n",
    ),
    "a match that native code reads": reader(
        "from tokenizers.models import WordPiece\n"
        "def make(): return [WordPiece.read_file(p) for p in glob.glob('*.txt')]",
        name="a.txt",
    ),
    "a file that a command reads": reader(
        "import subprocess\ndef make(): return subprocess.getoutput('sort data/a.txt | uniq')"
    ),
    "a file read by linecache": reader(
        HIDDEN + "import linecache\ndef make(): return linecache.getline(place(), 1)"
    ),
    "a file that lru_cache has loaded": reader(
        HIDDEN + "import functools\n@functools.cache\ndef f(): return open(place()).read()\n"
        "f()\ndef make(): return f()"
    ),
    "an environment variable whose name is computed": Case(
        "import os\ndef make(): return os.environ['size'.upper()]", environment={"SIZE": "«1¦2»"}
    ),
    "an environment variable in expandvars": Case(
        "import os\ndef make(): return os.path.expandvars('$SIZE')", environment={"SIZE": "«1¦2»"}
    ),
    "environment variables with a prefix": Case(
        "import os\ndef make(): return [v for k, v in os.environ.items() if k.startswith('MY_')]",
        environment={"MY_SIZE": "«1¦2»"},
    ),
    "a method of an unpickled object": Case(
        "import pickle\ndef make(): return pickle.loads(b'chelpers\\nC\\n)R.').f()",
        {"helpers.py": "class C:\n  def f(self): return «1¦2»"},
    ),
    "a class found by __subclasses__": Case(
        "class B: pass\nclass C(B): N = «1¦2»\ndef make(): return B.__subclasses__()[0].N"
    ),
    "a function patched into a library": Case(
        "import wave\nwave.open = lambda: «1¦2»\ndef make(): return wave.open()"
    ),
    "a function found by pydoc.locate": helper(
        "def f(): return «1¦2»", "pydoc.locate('helpers.f')()", "import helpers, pydoc"
    ),
    "a generator object": Case("rows = (n for n in [«1¦2»])\ndef make(): return [*rows] or None"),
}

NO_CHANGES = {
    "nothing but the hash seed": Case(
        "STOP = {*'abcdefgh'}\ndef make(): return sorted(x for x in STOP if x in {'a', 'c', 'e'})"
    ),
    "a comment": Case("def make():\n«¦  # why\n»  return 1"),
    "a docstring": Case("def make():\n«¦  '''Why.'''\n»  for _ in 'a': pass\n  return None, 1"),
    "a class's docstring": helper(
        "class C:\n«¦  '''Why.'''\n»  def f(self): return 1", "helpers.C().f()"
    ),
    "a comment in a helper": helper("«¦# why\n\n»def f(x): return x"),
    "lines above the function": Case("«¦import json\n\n\n»def make(): return 1"),
    "line breaks": Case("def make(a=1, b=2):\n  return max(«¦\n    »a, «¦\n    »b)"),
    "an annotation": Case("def make(size«¦: int» = 1): return size"),
    "another checkout": Case(
        "import helpers\ndef make(): return helpers.f(), open('data/a.txt').read()",
        {"helpers.py": "def f(): return 1", "data/a.txt": "a"},
        moved=True,
    ),
    "touch": Case("def make(): return open('a.txt').read()", {"a.txt": "«a¦a»"}, touched=True),
    "touch, of a file whose name is computed": Case(
        HIDDEN + "def make(): return open(place()).read()", {"data/a.txt": "«a¦a»"}, touched=True
    ),
    "an unrelated file": reader(
        "def make(): return glob.glob('*.csv'), [*Path().glob('*.csv')]",
        "a",
        "a.csv",
        **{"«a¦b».log": ""},
    ),
    "a used tokenizer": Case(TOKENIZER + "«¦tokenizer.encode_batch(['a b', 'c'])»"),
    "an unrelated function": Case("def train(): return «1¦2»\ndef make(): return 1"),
    "an unrelated function in a module": helper("def g(): return «1¦2»\ndef f(x): return x"),
    "an unrelated global": Case("EPOCHS = «1¦2»\ndef make(): return 1"),
    "a flag that the code never reads": Case(
        "import argparse\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--size'); parser.add_argument('--rate')\n"
        "args = parser.parse_args()\ndef make(): return args.size",
        arguments="--size 1 --rate «1¦2»",
    ),
    "an entry that the code never reads": Case(
        "CONFIG = {'size': 1, 'rate': «1¦2»}\ndef make(): return CONFIG['size']"
    ),
    "an unrelated environment variable": Case(
        "import os\ndef make(): return os.getenv('SIZE')",
        environment={"SIZE": "1", "JOB_ID": "«1¦2»"},
    ),
    "a copy of the environment, for a command": Case(
        "import os, subprocess\ndef make(): return subprocess.call('true', env={**os.environ})",
        environment={"JOB_ID": "«1¦2»"},
    ),
    "a variable that the build sets": Case(
        "import os\ndef make():\n  os.environ['a'.upper()] = '1'\n  return os.getenv('a'.upper())"
    ),
    "a report that the build writes": Case(
        "from pathlib import Path\ndef make():\n  return Path('report.txt').write_text('a')"
    ),
    "a logger's level, and a lock": Case(
        "import logging, threading\nlog, lock = logging.getLogger('«a¦b»'), threading.Lock()\n"
        "log.setLevel(«30¦40»)\ndef make():\n  with lock: log.info('making')\n  return 1"
    ),
    "a helper's warm lru_cache": Case(
        "import functools\n@functools.cache\ndef f(x): return x\n«¦f(1)\n»def make(): return f(2)"
    ),
    "an array's layout in memory": Case(
        "import numpy as np\nA = np.arange(6).reshape(2, 3).copy('«C¦F»')\n"
        "def make(): return A.tolist()"
    ),
    "the build's temporary files": Case(
        "import pathlib, tempfile\ndef make():\n  with tempfile.TemporaryDirectory() as top:\n"
        "    pathlib.Path(top, 'a').write_text('a')\n"
        "    return [path.read_text() for path in pathlib.Path(top).iterdir()]"
    ),
}
