"""Spells a value out as JSON: one text for equal values in every process, and another for others.

Functions, classes and modules appear by name. `Walk` follows them.
"""

import datetime
import enum
import json
import os
import pathlib
import warnings
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Collection, Iterable
from json.encoder import encode_basestring_ascii as quote
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from snapreg._keys import anatomy
from snapreg._keys.digests import digest_bytes, digest_text
from snapreg._keys.keys import Key, keys_within
from snapreg._keys.known_types import is_irrelevant, state_reader, type_name
from snapreg._keys.mentions import Mentions
from snapreg._keys.sources import Content, Mention, locate, name_within
from snapreg._storage.paths import is_remote, unchained
from snapreg._storage.sealed import COPY_LABEL, Held, holding
from snapreg.errors import Unhashable

# Types are matched exactly: a subclass may hold state that its text does not show.
_SPELLED_OUT = {
    *(type(None), bool, int, float, complex, range),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
    *(pathlib.PurePosixPath, pathlib.PureWindowsPath),
}
_JSON = {type(None), bool, int, float, str}
_CODE = (FunctionType, type, ModuleType)
_LONG = 2**16
_IGNORED = '["ignored"]'


class Speller(ABC):
    def __init__(self, ignore: Collection[str], vouched: bool) -> None:
        """`vouched` if the caller gave a `version=`: what cannot be seen is then not refused."""
        self.ignore, self.vouched = ignore, vouched
        self.keys: list[Key] = []
        self.snapshots: dict[str, str] = {}
        self.environment_names: set[str] = set()
        self.trail = ""  # the way to the variable in hand, for errors
        self._environment = set(os.environ)
        self._open: dict[int, str] = {}
        self._numbers: dict[object, int] = {}
        self.start_over()

    def start_over(self) -> None:
        """Forgets what it has seen of files and of objects, either of which may have changed."""
        self.mentioned: dict[str, Mention] = {}
        self._mentions, self._working_directory = Mentions(), os.getcwd()
        # By id. Each holds on to its value, or a temporary one's id could be used again.
        self._spelt: dict[tuple[int, bool], tuple[object, str]] = {}

    @abstractmethod
    def refer(self, code: Any) -> str:
        """The name that stands for a function, class or module."""

    @abstractmethod
    def name_of(self, value: Any, name: str | None = None) -> str | None:
        """The name that stands for an object of a library or native module, if it is one."""

    def spell(self, value: Any, where: str, *, ordered: bool = True) -> str:
        """`where` is the value's name. Unless `ordered`, the order of a plain dict is left out."""
        try:
            return self._spell(value, where, ordered)
        except RecursionError:
            raise self._refusal(where, "is nested too deeply") from None

    def _refusal(self, where: str, problem: str) -> Unhashable:
        return Unhashable(
            f"Cannot make a key: {self.trail}{where} {problem}. If it does not decide the data, "
            "put its name in ignore=. If it does, create it inside the function, give its class a "
            "__snapreg_key__() method, or pass version= with a value that you change along with it."
        )

    def note_texts(
        self, texts: Collection[str], where: str, *, are_keys: bool = False
    ) -> dict[str, str]:
        """Notes what texts may name: files, environment variables and other keys.

        Returns what counts instead of each text that is a path in a snapshot.
        """
        paths = self._mentions.among(texts, are_keys=are_keys)
        names = {path: self._mention(path, path, where) for path in paths}
        self.environment_names |= self._environment.intersection(texts)
        if len(texts) == 1:
            self.keys += keys_within(*texts)
        return {path: name for path, name in names.items() if name != path}

    def _mention(self, name: str, path: str, where: str) -> str:
        """Returns what the path counts as."""
        chain, path = path, unchained(path)
        try:
            held = holding(path if is_remote(path) else locate(path, self._working_directory))
        except OSError:  # reading its files will say so, if they count
            held = None
        if held and held.content_digest:
            return chain.removesuffix(path) + self._snapshot(held)
        self.mentioned.setdefault(name, Mention(path, self.trail + where))
        return name

    def _snapshot(self, held: Held) -> str:
        self.snapshots[held.top] = held.id
        return name_within(held)

    def _spell(self, value: Any, where: str, ordered: bool) -> str:
        kind = type(value)
        if kind is str or kind is Key:
            text = self.note_texts((value,), where).get(value, value)
            return f'["str", {quote(text)}]'
        if kind in _SPELLED_OUT:
            text = hex(value) if kind is int and value.bit_length() > 14_000 else str(value)
            return f'["{kind.__name__}", {quote(text)}]'
        if kind is bytes or kind is bytearray:
            text = value.hex() if len(value) <= _LONG else f"#{digest_bytes(value)}"
            return f'["builtins.{kind.__name__}", "{text}"]'
        if issubclass(kind, _CODE):
            return json.dumps(["code", self.refer(value)])
        if id(value) in self._open:
            return json.dumps(["cycle", self._open[id(value)]])
        if seen := self._spelt.get((id(value), ordered)):
            return seen[1]
        self._open[id(value)] = where
        try:
            text = self._compound(value, where, ordered)
        finally:
            del self._open[id(value)]
        # Lists that share their items would otherwise double in length with each level.
        short = text if len(text) <= _LONG else f'["digest", "{digest_text(text)}"]'
        self._spelt[id(value), ordered] = value, short
        return text if not ordered else short

    def _compound(self, value: Any, where: str, ordered: bool) -> str:
        kind = type(value)
        if kind is list or kind is tuple:
            items = self._items(value, where, ordered)
        elif kind is set or kind is frozenset:
            if ordered and set(map(type, value)) == {str}:
                items = self._items(sorted(value), where, ordered)
            else:
                place = f"an item of {where}"
                items = _join(sorted(self._spell(item, place, ordered) for item in value))
        elif kind is dict or kind is OrderedDict:
            items = self._entries(value, where, ordered, sort=kind is dict and not ordered)
        else:
            return self._object(value, where, ordered)
        return f'["{type_name(kind)}", {items}]'

    def _items(self, items: Collection[Any], where: str, ordered: bool) -> str:
        if ordered and (text := self._at_once(items, where)):
            return text
        return _join([self._spell(x, f"{where}[{i}]", ordered) for i, x in enumerate(items)])

    def _at_once(self, items: Collection[Any], where: str, *, are_keys: bool = False) -> str | None:
        """Many numbers and strings, at the speed of the JSON encoder."""
        if len(items) < 8 or not (kinds := set(map(type, items))) <= _JSON:
            return None
        if str in kinds:
            texts = [item for item in items if type(item) is str]
            if names := self.note_texts(texts, where, are_keys=are_keys):
                items = [names.get(item, item) for item in items]
        try:
            return f'{{"plain": {json.dumps(list(items))}}}'
        except ValueError:  # an integer with too many digits
            return None

    def _entries(self, entries: dict[Any, Any], where: str, ordered: bool, *, sort: bool) -> str:
        is_filtered = any(name.startswith(f"{where}.") for name in self.ignore)
        keys = ordered and not is_filtered and self._at_once(entries, where, are_keys=True)
        if (
            keys
            and "_target_" not in entries
            and (values := self._at_once(entries.values(), where))
        ):
            return f'{{"keys": {keys}, "values": {values}}}'
        self.note_texts([key for key in entries if type(key) is str], where, are_keys=True)
        if type(target := entries.get("_target_")) is str:  # as Hydra names what to instantiate
            self._spell(anatomy.resolve(target), f"{where}['_target_']", True)
        pairs = []
        for key, item in list(entries.items()):
            if is_filtered and f"{where}.{key}" in self.ignore:
                continue
            if type(key) is str:
                name = f'["str", {quote(key)}]'
                place = f"{where}.{key}" if is_filtered else f"{where}[{key!r}]"
            else:
                name = self._spell(key, f"a key of {where}", ordered)
                place = f"{where}[{key}]" if type(key) is int else f"a value of {where}"
            pairs.append(f"[{name}, {self._spell(item, place, ordered)}]")
        return _join(sorted(pairs) if sort else pairs)

    def _object(self, value: Any, where: str, ordered: bool) -> str:
        kind, tag = type(value), type_name(type(value))
        if issubclass(kind, pathlib.Path) and not hasattr(kind, "__snapreg_key__"):
            return self._path(value, where)
        if tag == "snapreg._datasets.directory.Directory":  # it needs no credentials to be known
            snapshot, top = value.snapshot, str(value)
            held = Held(
                snapshot.labels.get(COPY_LABEL, snapshot.id), snapshot.content_digest, top, ""
            )
            return self._spell(self._snapshot(held) if held.content_digest else top, where, ordered)
        if tag == "decimal.Decimal":
            return json.dumps(["Decimal", str(value)])
        if kind is object:  # a sentinel, which has nothing but its identity
            return json.dumps([tag, self._number(value)])
        if tag == "builtins.sentinel":
            return json.dumps([tag, repr(value), self._number(value)])
        try:
            if (callable(value) or value is os.environ) and (name := self.name_of(value)):
                return json.dumps(["code", name])
            if kind is MethodType:
                function = self._spell(value.__func__, where, True)
                return f'["method", {function}, {self._spell(value.__self__, where, True)}]'
            if not hasattr(kind, "__snapreg_key__") and is_irrelevant(value):
                return _IGNORED
            if ordered or not anatomy.is_plain_record(kind):
                tag = self.refer(kind)
            state = self._state(value, where, ordered)
        except Unhashable, RecursionError:
            raise
        except Exception as error:
            if not self.vouched or hasattr(kind, "__snapreg_key__"):
                problem = f"is a {type_name(kind)}, whose state cannot be seen ({error})"
                raise self._refusal(where, problem) from error
            state = '"unseen"'
        return f"[{quote(tag)}, {state}]"

    def _state(self, value: Any, where: str, ordered: bool) -> str:
        kind = type(value)
        if hasattr(kind, "__snapreg_key__"):
            return self._spell(value.__snapreg_key__(), where, True)
        if issubclass(kind, enum.Enum):
            state = self._spell(value.value, f"{where}.value", ordered)
            return f"{json.dumps(value.name)}, {state}"
        if reader := state_reader(kind):
            return self._spell(reader(value), where, True)
        if (attributes := anatomy.attributes(value)) is not None:
            return self._attributes(value, attributes, where, ordered)
        if kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None):
            return self._spell((value.__name__, value.__self__), where, True)
        return self._pickled(value, where)

    def _attributes(self, owner: Any, held: dict[str, Any], where: str, ordered: bool) -> str:
        classes = [base.__name__ for base in type(owner).__mro__] if self.ignore else []
        return _join(
            f"[{quote(name)}, {self._spell(held[name], f'{where}.{name}', ordered)}]"
            for name in sorted(held)
            if not any(f"{prefix}.{name}" in self.ignore for prefix in (where, *classes))
        )

    def _pickled(self, value: Any, where: str) -> str:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            reduced = anatomy.reduce(value)
        if isinstance(reduced, str):
            if name := self.name_of(value, reduced):
                return quote(name)
            return self._spell(value.__wrapped__, where, True)
        arguments: Any
        make, arguments, state, items, entries = [*reduced, None, None, None][:5]
        if type(state) is dict and type(state.get("__dict__")) is dict:  # as pydantic has it
            state = state | state["__dict__"] | {"__dict__": None, "__pydantic_fields_set__": None}
        if type(state) is dict and all(type(name) is str for name in state):
            text = self._attributes(value, state, where, True)
        else:
            text = self._spell(state, where, True)
        parts = (make, *arguments, list(items or ()), dict(entries or ()))
        return _join([text, *(self._spell(part, where, True) for part in parts)])

    def _path(self, path: pathlib.Path, where: str) -> str:
        name = f"content {self._number(path)}" if isinstance(path, Content) else str(path)
        if not path.is_absolute() or str(path) != path.anchor:
            name = self._mention(name, str(path), where)
        return json.dumps(["Content" if isinstance(path, Content) else "Path", name])

    def _number(self, value: object) -> int:
        return self._numbers.setdefault(value, len(self._numbers))


def _join(texts: Iterable[str]) -> str:
    return f"[{', '.join(texts)}]"
