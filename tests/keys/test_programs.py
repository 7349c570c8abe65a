"""Generated programs and their mutations: two that give different output never share a key."""

import random
import sys
import types

from snapreg import make_key


class Generator:
    """Makes the same program from the same seed, except at choice number `mutation`."""

    def __init__(self, seed, mutation=None):
        self._random, self._mutation, self.choices = random.Random(seed), mutation, 0

    def shape(self, *options):
        return self._random.choice(options)

    def pick(self, *options):
        index = self._random.randrange(len(options)) + (self.choices == self._mutation)
        self.choices += 1
        return options[index % len(options)]

    def number(self):
        return self.pick(1, 2, 3, 5, 7, 2.0, True)

    def expression(self, names, depth=2):
        if not depth:
            return self.shape(self.number, lambda: self.pick(*names))()
        a, b = (self.expression(names, depth - 1) for _ in range(2))
        return self.shape(
            lambda: f"({a} {self.pick('+', '-', '*')} {b})",
            lambda: f"({a} if x {self.pick('<', '>=', '==')} 2 else {b})",
            lambda: f"{self.pick('min', 'max')}({a}, {b})",
            lambda: f"sum({a} * i for i in range({self.pick(2, 3)}))",
            lambda: f"(lambda y={a}: y - {b})()",
            lambda: f"[{a}, {b}][{self.pick(0, 1)}]",
        )()

    def definition(self, name, names):
        """Source that defines something, and an expression that uses it."""
        body, n, m = self.expression(names), self.number(), self.number()
        side = self.pick("a", "b")
        return self.shape(
            (f"{name} = {n}", name),
            (f"{name} = dict(a={n}, b={m})", f"{name}['{side}']"),
            (f"{name} = dict({side}={n}, c={m})", f"ord(next(iter({name})))"),
            (f"{name} = types.SimpleNamespace(a={n}, b={m})", f"{name}.{side}"),
            (f"{name} = types.SimpleNamespace(a={n}, b={m})", f"getattr({name}, '{side}')"),
            (f"{name} = [{n}, [{m}] * 9]", f"{name}[1][8]"),
            (f"def {name}(x, k={n}): return k * {body}", f"{name}(x)"),
            (f"def {name}(x): return {body} + {name}.k\n{name}.k = {n}", f"{name}(x)"),
            (f"@functools.cache\ndef {name}(x): return {body}", f"{name}(x)"),
            (f"{name} = (lambda k: lambda x: k + {body})({n})", f"{name}(x)"),
            (f"{name} = functools.partial(lambda k, x: k - {body}, {n})", f"{name}(x)"),
            (f"def {name}(x):\n  for _ in 'ab':\n    x += {n}\n  return {body}", f"{name}(x)"),
            (f"class {name}:\n  a, b = {n}, {m}", f"{name}.{side}"),
            (f"class {name}:\n  @staticmethod\n  def f(x): return {body}", f"{name}.f(x)"),
            (
                f"@dataclasses.dataclass\nclass C{name}:\n  a: int\n  b: int = {m}\n"
                f"  def __call__(self, x): return self.{side} + {body}\n{name} = C{name}({n})",
                f"{name}(x)",
            ),
        )

    def module(self, names):
        lines, names = ["import dataclasses, functools, types"], list(names)
        for number in range(4):
            source, use = self.definition(f"v{number}", names)
            lines.append(source)
            names.append(use)
        lines.append(f"def make(x=2): return {' + '.join(names[1:])} + {self.expression(names)}")
        return "\n".join(lines)

    def program(self):
        use = self.shape("helpers.make(x)", "imported(x)", "late(x)")
        head = "import helpers\nfrom helpers import make as imported\n"
        head += "def late(x):\n  import helpers as h\n  return h.make(x)\n"
        return self.module(["x"]), head + self.module(["x", use])


def load(sources, monkeypatch):
    for name, source in zip(("helpers", "program"), sources, strict=True):
        module = types.ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        exec(source, vars(module))
    return module.make


def test_different_output_never_shares_a_key(monkeypatch):
    output_by_key, changed = {}, 0
    for seed in range(40):
        original = Generator(seed)
        sources = original.program()
        function = load(sources, monkeypatch)
        key, output = make_key(function), repr(function())
        assert output_by_key.setdefault(key, output) == output
        commented = [source.replace("\n", "  # why\n\n") for source in sources]
        assert make_key(load(commented, monkeypatch)) == key, f"seed {seed}"
        for mutation in random.Random(seed).sample(range(original.choices), 12):
            function = load(Generator(seed, mutation).program(), monkeypatch)
            key, mutated = make_key(function), repr(function())
            assert output_by_key.setdefault(key, mutated) == mutated, f"seed {seed}, {mutation}"
            changed += mutated != output
    assert changed >= 60  # else the mutations prove little
