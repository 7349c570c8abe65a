"""Follows functions to all the code and values that they reach, and digests each by name."""

import copy
import importlib.util
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

from snapreg._keys import anatomy
from snapreg._keys.bytecode import Chain, Import, Summary, summarize
from snapreg._keys.digests import digest_json, digest_text
from snapreg._keys.generators import seeded_states
from snapreg._keys.known_types import type_name
from snapreg._keys.libraries import library_of
from snapreg._keys.sources import Content
from snapreg._keys.values import Speller
from snapreg.errors import Unhashable

# With these, code reaches other code by a name that is only known once it runs.
_DYNAMIC_BUILTINS = {"eval", "exec", "globals", "__import__", "__lazy_import__"}
_DYNAMIC = {
    *("importlib.import_module", "sys.modules", "runpy.run_path", "runpy.run_module"),
    *("pydoc.locate", "pkgutil.resolve_name"),
}
_ENVIRONMENT = {"os.environ", "os.getenv"}
_ARGUMENT_PARSERS = {"parse_args", "parse_known_args", "from_cli"}
_MAGICS = {"system", "getoutput", "run_line_magic", "run_cell_magic"}  # what IPython makes of them
_SPELLINGS = {".": ".{}", "[": "[{!r}]", "/": " / {!r}"}
_CONTAINERS = (dict, set, list, deque)


class Walk(Speller):
    """Give it values with `add` or `spell`, and then call `finish`.

    Each function, class, variable and library becomes one ingredient. Others refer to it by name,
    so recursion needs no care, and an edit changes only the ingredient that was edited.
    """

    def __init__(self, ignore: Collection[str] = (), *, vouched: bool = False) -> None:
        super().__init__(ignore, vouched)
        self.ingredients: dict[str, str] = {}
        self.has_code = False
        self._reads_environment = False
        self._lists_subclasses = False
        self._passes_seed = False
        self._library_names: set[str] = set()
        self._labels: dict[tuple[int, str], tuple[object, str]] = {}
        self._taken: dict[str, int] = {}
        self._done: set[tuple[str, str, str]] = set()
        self._way = ""  # the functions and classes that lead to the one in hand
        self._pending: deque[tuple[Callable[[Any, str], None], Any, str, str]] = deque()

    def branch(self) -> Walk:
        """A walk that goes on from this finished one, and leaves it as it is."""
        other = copy.copy(self)
        for name, held in vars(self).items():
            if isinstance(held, _CONTAINERS):
                setattr(other, name, held.copy())
        other.start_over()
        other._library_names.clear()  # a build may since have drawn from a generator
        return other

    def add(self, kind: str, name: str, value: Any, uses: Iterable[Chain] = ((),)) -> None:
        """Counts a variable: all of it, or the parts that `uses` read."""
        self._variable(kind, name, name, value, uses)

    def finish(self) -> dict[str, str]:
        """The ingredients."""
        while True:
            while self._pending:
                follow, code, label, self._way = self._pending.popleft()
                self.trail = self._way
                follow(code, label)
            self.trail = self._way = ""
            if self._lists_subclasses:
                self._subclasses()
            is_vouched = self.vouched or "random" in self.ignore
            states = seeded_states(self._library_names, self._passes_seed, is_vouched)
            for name, state in states.items():
                self._variable("seed", name, name, state)
            names = self.environment_names if self._reads_environment else set()
            new = sorted(name for name in names if f"environment {name}" not in self.ingredients)
            if not new and not self._pending:
                return self.ingredients
            for name in new:
                value = None if name in self.ignore else os.environ.get(name)
                self._put(f"environment {name}", self.spell(value, name))

    def _subclasses(self) -> None:
        for kind, label in list(self._labels.values()):
            if isinstance(kind, type):
                self._variable("subclasses", label, label, type.__subclasses__(kind))

    def refer(self, code: Any) -> str:
        follow: Callable[[Any, str], None]
        if isinstance(code, ModuleType):
            name, follow = f"module {code.__name__}", self._module
            if self._is_library(code.__name__):
                return name
        elif isinstance(code, type):
            name, follow = type_name(code), self._class
            if self._is_library(code.__module__) and not anatomy.is_made_at_run_time(code):
                return name
        else:
            if known := self.name_of(code):
                return known
            # Without its module, so that a script has the same keys when it is imported.
            # A decorator's wrapper goes by its own name, and not by the one that it took.
            own = code.__code__.co_qualname if hasattr(code, "__wrapped__") else code.__qualname__
            name, follow = own.replace(".<locals>", ""), self._function
        if (id(code), "") not in self._labels:
            label = self._label(code, "", name)
            self._pending.append((follow, code, label, f"{self._way[-500:]}{label} -> "))
        return self._labels[id(code), ""][1]

    def name_of(self, value: Any, name: str | None = None) -> str | None:
        if value is os.environ or value is os.getenv:
            self._reads_environment = True
            return "os.environ"
        if found := anatomy.library_name(value, name):
            self._is_library(found[0])
            self._check_static(".".join(found), found[1])
            self._library_names.add(".".join(found))
            return ".".join(found)
        module = getattr(value, "__module__", None)
        if not isinstance(value, FunctionType) and self._is_native(module):
            return f"{module}.{name or getattr(value, '__qualname__', '')}"
        return None

    def _label(self, owner: object, member: str, name: str) -> str:
        """Makes `name` unique: all lambdas share one, and so may the globals of two modules."""
        if (id(owner), member) not in self._labels:
            count = self._taken[name] = self._taken.get(name, 0) + 1
            self._labels[id(owner), member] = owner, name if count == 1 else f"{name} ({count})"
        return self._labels[id(owner), member][1]

    def _put(self, name: str, text: str) -> None:
        self.ingredients[name] = digest_text(self.ingredients.get(name, "") + text)

    def _is_library(self, module: str | None) -> bool:
        library = library_of(module)
        if library and library.name:
            self.ingredients[f"library {library.name}"] = digest_text(library.version)
        return library is not None

    def _is_native(self, module: object) -> bool:
        """The user's own compiled module counts by its file."""
        if not isinstance(module, str) or library_of(module):
            return False
        file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""
        if file.endswith(".so") and f"module {module}" not in self.ingredients:
            self._put(f"module {module}", self.spell(Content(file), module))
        return file.endswith(".so")

    def _check_static(self, full_name: str, where: str) -> None:
        is_dynamic = full_name.removeprefix("builtins.") in _DYNAMIC | _DYNAMIC_BUILTINS
        if is_dynamic and not self.vouched and not {full_name, where} & {*self.ignore}:
            raise Unhashable(
                f"Cannot make a key: {self.trail}{where} reaches code by a name that is only known "
                "when it runs. Pass the function or module as an argument, or pass version= with "
                "a value that you change along with that code."
            )

    def _function(self, function: FunctionType, label: str) -> None:
        self.has_code = True
        self.ingredients["Python"] = digest_text(sys.implementation.cache_tag)
        code, space = function.__code__, function.__globals__
        summary = summarize(code)
        if self._is_library(module := space.get("__name__")):
            # A library made it, as a decorator does. What it was made from is in its closure.
            self._put(f"function {label}", digest_json([module, summary.logic]))
            summary = Summary()
        else:
            if "get_ipython" in summary.globals and summary.attributes & _MAGICS:
                raise Unhashable(
                    f"Cannot make a key: {label} runs a `!command` or a `%magic`, whose variables "
                    "cannot be seen. Use `subprocess.run`, or plain Python."
                )
            labels = self._globals(space, summary.globals)
            self._put(f"function {label}", digest_json([summary.logic, labels]))
            self._outside(summary, space, label)
        if hasattr(function, "__wrapped__"):
            self._put(f"function {label}", function.__qualname__)
        extra = {name: value for name, value in vars(function).items() if name[:2] != "__"}
        if "registry" in extra and "dispatch" in extra:  # singledispatch; its closure is a cache
            self._variable("variable", f"{label}.registry", "registry", extra["registry"])
            return
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            self._variable("default", f"{label}.{name}", name, value, summary.uses(name))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
            except ValueError:  # it has no value yet
                continue
            if name != "ag__":  # AutoGraph's operators, which come with TensorFlow
                self._variable("variable", f"{label}.{name}", name, value, summary.uses(name))
        for name, value in sorted(extra.items()):
            if not name.startswith("ag_"):  # AutoGraph's notes
                self._variable("attribute", f"{label}.{name}", name, value)

    def _globals(self, space: dict[str, Any], used: Mapping[str, Iterable[Chain]]) -> list[str]:
        """Counts these globals of a module, and returns their labels."""
        labels = []
        for name, uses in used.items():
            if name in _DYNAMIC_BUILTINS and name not in space:
                self._check_static(name, name)
            if name not in space or name in ("__name__", "__builtins__") or name in self.ignore:
                labels.append("")
            elif name == "__file__":  # for what lies beside it, and not for its comments
                labels.append(self._label(space, name, name))
                self.ingredients[f"global {labels[-1]}"] = digest_text(os.path.abspath(space[name]))
            else:
                value = self._global(space, name)
                if isinstance(value, FunctionType | type) and set(uses) == {()}:
                    labels.append(f"code {self.refer(value)}")
                else:
                    labels.append(self._label(space, name, name))
                    self._variable("global", labels[-1], name, value, uses)
        return labels

    def _global(self, space: dict[str, Any], name: str) -> Any:
        """Its value as code would get it, which for a `lazy import` is not what the dict holds."""
        if type_name(type(space[name])) != "builtins.lazy_import":
            return space[name]
        with self._importing(name):
            return space[name].resolve()
        return None

    @contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        try:
            yield
        except ImportError:  # the function may be ready for that
            pass
        except Unhashable:
            raise
        except Exception as error:
            raise Unhashable(f"Cannot make a key: {self.trail}import {name}: {error!r}") from error

    def _outside(self, summary: Summary, space: dict[str, Any], label: str) -> None:
        """What code takes from imports, from files and from the process."""
        self.note_texts(sorted(summary.possible_paths), "a string in its code")
        self.note_texts(sorted(summary.dict_keys), "a string in its code", are_keys=True)
        self.environment_names |= summary.texts & self._environment
        prefixes = tuple(text for text in summary.texts if re.fullmatch(r"[A-Z]\w*_", text))
        self.environment_names |= {name for name in self._environment if name.startswith(prefixes)}
        self._lists_subclasses |= "__subclasses__" in summary.attributes
        self._passes_seed |= "random_state" in summary.texts
        if "sample" in summary.attributes and "random" not in summary.globals:
            self._library_names.add("pandas.sample")
        for statement in summary.imports:
            self._import(statement, summary, space, label)
        if summary.attributes & _ARGUMENT_PARSERS:
            self._variable("variable", "sys.argv", "sys.argv", sys.argv[1:])

    def _import(
        self, statement: Import, summary: Summary, space: dict[str, Any], label: str
    ) -> None:
        name, level, names, chain, variable = statement
        uses = {chain + rest for rest in (summary.uses(variable) if variable else {()})}
        module = None
        with self._importing(name):
            full = importlib.util.resolve_name("." * level + name, space.get("__package__"))
            inner = f"{full}.{names[0]}" if names else full  # `google` alone is no library
            if self._is_library(inner):  # importing it would slow every reuse
                for use in uses:
                    self._library_use(full if names else full.partition(".")[0], use)
                return
            module = __import__(name, space, None, names, level)
        if module is not None:
            self._variable("import", f"{label}: {module.__name__}", module.__name__, module, uses)

    def _library_use(self, module: str, chain: Chain) -> None:
        """Most of a library counts by its version, but a few names stand for a job's own state."""
        self._library_names.add(".".join([module, *(name for _, name in chain)]))
        name = f"{module}.{chain[0][1]}" if chain else module
        self._is_library(name)
        self._check_static(name, name)
        self._reads_environment |= name in _ENVIRONMENT
        patch = getattr(sys.modules.get(module), "__dict__", {}).get(chain[0][1]) if chain else None
        if isinstance(patch, FunctionType) and not library_of(patch.__globals__.get("__name__")):
            self._variable("variable", name, name, patch)  # the user's, put into the library
        if name == "sys.argv":
            self._variable("variable", name, name, sys.argv[1:])

    def _variable(
        self, kind: str, label: str, name: str, value: Any, uses: Iterable[Chain] = ((),)
    ) -> None:
        """`label` names its ingredient, and `name` is what the code calls it."""
        if name in self.ignore or label in self.ignore:
            return
        parts: dict[str, tuple[str, Any]] = {}
        for chain in sorted(uses):
            part, spelt, dotted = value, "", name
            for index, step in enumerate(chain):
                if isinstance(part, ModuleType) and library_of(part.__name__):
                    self._library_use(part.__name__, chain[index:])
                if (inner := anatomy.narrow(part, step)) is anatomy.WHOLE:
                    break
                is_global = isinstance(part, ModuleType)
                part, spelt = inner, spelt + _SPELLINGS[step[0]].format(step[1])
                dotted = f"{dotted}.{step[1]}"
                if dotted in self.ignore or (is_global and step[1] in self.ignore):
                    part = None
                    break
            parts[spelt] = dotted, part
        for spelt, (dotted, part) in ({"": parts[""]} if "" in parts else parts).items():
            if (kind, label, spelt) not in self._done:
                self._done.add((kind, label, spelt))
                self.trail = f"{self._way}{kind} "
                self._put(f"{kind} {label}{spelt}", self.spell(part, dotted))
                self.trail = self._way

    def _class(self, kind: type, label: str) -> None:
        members = anatomy.members(kind)
        if self._is_native(kind.__module__):
            members = {}
        outline = [type(kind), kind.__bases__, sorted(members)]
        self._put(f"class {label}", self.spell(outline, label))
        for name, member in sorted(members.items()):
            if f"{kind.__name__}.{name}" in self.ignore:
                continue
            if isinstance(member, FunctionType):
                self._put(f"class {label}", f"{name} {self.refer(member)}")
            else:
                self._variable("attribute", f"{label}.{name}", name, member)
        if any(base.__module__.startswith("pydantic_settings.") for base in kind.__mro__):
            self._settings_class(kind)

    def _settings_class(self, kind: Any) -> None:
        """It fills its fields from the environment whenever it is called."""
        prefix = kind.model_config.get("env_prefix", "")
        fields = tuple(f"{prefix}{name}".lower() for name in kind.model_fields)
        self._reads_environment = True
        self.environment_names |= {name for name in os.environ if name.lower().startswith(fields)}

    def _module(self, module: ModuleType, label: str) -> None:
        """A module that is used as a value: any of its globals may be."""
        if not self._is_native(module.__name__):
            names = sorted(name for name in vars(module) if not name.startswith("__"))
            labels = self._globals(vars(module), {name: [()] for name in names})
            self._put(label, digest_json([names, labels]))
