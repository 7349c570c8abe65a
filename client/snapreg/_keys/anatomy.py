"""Takes values apart: an object into attributes, a class into members, settings into those read."""

import copyreg
import dataclasses
import enum
import inspect
import os
import pathlib
import sys
from annotationlib import Format, get_annotations
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from snapreg._keys.bytecode import Step
from snapreg._keys.known_types import is_irrelevant, type_name
from snapreg._keys.libraries import library_of
from snapreg._keys.probes import ORIGINALS

WHOLE = object()

_RECORDS = ("argparse.Namespace", "argparse._AttributeHolder", "types.SimpleNamespace")
_STATELESS_BASES = ("builtins.object", "abc.ABC", "typing.Generic", "typing.Protocol")
_SLOTS = ("member_descriptor", "_tuplegetter")
_BOOKKEEPING = {
    *("__doc__", "__module__", "__qualname__", "__firstlineno__", "_abc_impl"),
    *("__annotate__", "__annotate_func__"),  # what they return counts instead
}
_FIELDS = (
    *("__dataclass_fields__", "_fields", "_field_defaults"),
    *("__pydantic_fields__", "__private_attributes__"),
)
_OF_NAMEDTUPLES = {"__new__", "_fields", "_field_defaults", "_make", "_replace", "_asdict"}


def narrow(value: Any, step: Step) -> Any:
    """The part of `value` that a step reads, or WHOLE if the step may depend on more than that."""
    how, name = step
    kind = type(value)
    if how == "/":
        return value / name if issubclass(kind, pathlib.Path) else WHOLE
    if how == "[":
        if kind is dict or type_name(kind) == "omegaconf.dictconfig.DictConfig":
            with suppress(Exception):
                return value[name]
        return WHOLE
    if issubclass(kind, ModuleType):
        with suppress(ImportError):  # of a lazy import
            return getattr(value, name, WHOLE) if library_of(value.__name__) is None else WHOLE
        return WHOLE
    if name == "__doc__":
        return value.__doc__
    if issubclass(kind, type):  # a class that only holds settings
        stored = next((vars(base)[name] for base in value.__mro__ if name in vars(base)), WHOLE)
        is_data = not hasattr(type(stored), "__get__") and library_of(value.__module__) is None
        return stored if is_data else WHOLE
    if issubclass(kind, enum.Enum | FunctionType | os.PathLike):
        return WHOLE
    if hasattr(kind, "__snapreg_key__") or is_irrelevant(value):
        return WHOLE
    if name == "backend_tokenizer":  # used directly, its truncation and padding count
        return getattr(value, name, WHOLE)
    stored = inspect.getattr_static(value, name, WHOLE)
    if stored is WHOLE:
        # A library's settings object may serve its values through __getattr__.
        hooks = [base for base in kind.__mro__ if "__getattr__" in vars(base)]
        if not hooks or library_of(hooks[0].__module__) is None:
            return WHOLE
    elif hasattr(type(stored), "__get__") and type(stored).__name__ not in _SLOTS:
        return stored if stored is getattr(value, "__dict__", {}).get(name) else WHOLE
    try:
        part = getattr(value, name)
    except Exception:
        return WHOLE
    return WHOLE if stored is WHOLE and callable(part) else part


def attributes(value: Any) -> dict[str, Any] | None:
    """The attributes of an object whose state is just those, or else None."""
    kind = type(value)
    held: dict[str, Any] = dict(getattr(value, "__dict__", {}))
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return held | dict(zip(value._fields, tuple.__iter__(value), strict=True))
    for base in kind.__mro__:
        if type_name(base) in _RECORDS + _STATELESS_BASES:
            continue
        is_native = inspect.isbuiltin(vars(base).get("__new__"))
        if is_native or (library_of(base.__module__) and not dataclasses.is_dataclass(base)):
            return None
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType):
                with suppress(AttributeError):
                    held[name] = member.__get__(value)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if field.name not in held]
        held |= {name: getattr(value, name) for name in names if hasattr(value, name)}
    return held


def reduce(value: Any) -> Any:
    """What pickle would store of a value: a global's name, or how to make it and its state."""
    reducer = copyreg.dispatch_table.get(type(value))
    return reducer(value) if reducer else value.__reduce_ex__(5)


def library_name(value: Any, name: object = None) -> tuple[str, str] | None:
    """The module and name under which a library offers this very object, if one does."""
    owner = getattr(value, "__self__", None)
    modules = [getattr(value, "__module__", None), type(value).__module__, type(owner).__module__]
    names = [name, getattr(value, "__qualname__", None), getattr(value, "__name__", None)]
    for module in modules:
        if not isinstance(module, str) or library_of(module) is None:
            continue
        for each in names:
            if isinstance(each, str):
                found: Any = sys.modules.get(module)
                for step in each.split("."):
                    found = getattr(found, "__dict__", {}).get(step)
                found = found.__func__ if isinstance(found, staticmethod) else found
                if found is value or ORIGINALS.get(id(found), WHOLE) is value:
                    return module, each
    return None


def is_made_at_run_time(kind: type) -> bool:
    """Whether a library made the class for the user, as `make_dataclass` does."""
    return library_name(kind) is None and FunctionType in map(type, vars(kind).values())


def members(kind: type) -> dict[str, Any]:
    """What a class's body defines, and its fields, without what Python and libraries add."""
    found = dict(_written(kind))
    if issubclass(kind, enum.Enum):
        found["members"] = {name: member.value for name, member in kind.__members__.items()}
    for name in _FIELDS:
        if vars(kind).get(name):
            found[name] = vars(kind)[name]
    if annotations := _annotations(kind):
        found["__annotations__"] = annotations
    if decorators := vars(kind).get("__pydantic_decorators__"):  # which field each validator takes
        groups = (getattr(decorators, field.name) for field in dataclasses.fields(decorators))
        found["validators"] = {name: each.info for group in groups for name, each in group.items()}
    if parameters := vars(kind).get("__dataclass_params__"):
        found["__dataclass_params__"] = repr(parameters)
    return found


def _annotations(kind: type) -> dict[str, Any]:
    """Python evaluates them only when asked, so they may name what does not exist, or fail."""
    try:
        return get_annotations(kind, format=Format.FORWARDREF)
    except Exception:
        return get_annotations(kind, format=Format.STRING)


def is_plain_record(kind: type) -> bool:
    """Whether a class adds nothing to the fields of its instances."""
    fields = {*getattr(kind, "_fields", ())}
    if dataclasses.is_dataclass(kind):
        fields |= {field.name for field in dataclasses.fields(kind)}
    elif not issubclass(kind, tuple | enum.Enum):
        return False
    own = (base for base in kind.__mro__ if library_of(base.__module__) is None)
    return all(name in fields for base in own for name, _ in _written(base))


def _written(kind: type) -> Iterator[tuple[str, Any]]:
    generated = _OF_NAMEDTUPLES if "_field_defaults" in vars(kind) else set()
    enumerated = kind.__members__ if issubclass(kind, enum.Enum) else ()
    for name, member in vars(kind).items():
        if name in _BOOKKEEPING or name in generated or name in enumerated:
            continue
        if isinstance(member, MemberDescriptorType | GetSetDescriptorType):
            continue
        if name.startswith("_") and name.endswith("_"):
            function = getattr(member, "__func__", member)
            if isinstance(function, FunctionType):
                if _is_generated(inspect.unwrap(function), kind):
                    continue
            elif not _is_decorated(member) and (
                enumerated or not isinstance(member, str | int | float)
            ):
                continue
        yield name, member


def _is_decorated(member: object) -> bool:
    """As by `property`, `lru_cache` or `singledispatchmethod`."""
    return isinstance(member, property) or type(member).__module__ == "functools"


def _is_generated(function: Any, kind: type) -> bool:
    """Whether a special method was made by `dataclass`, `namedtuple` or `Enum`."""
    if not isinstance(function, FunctionType):
        return False
    if function.__globals__.get("__name__") in ("dataclasses", "collections", "enum"):
        return True
    code = function.__code__
    if not dataclasses.is_dataclass(kind) or code.co_filename != "<string>":
        return False
    return code.co_qualname.startswith("__create_fn__")


def resolve(dotted_name: str) -> Any:
    """What a name such as `package.module.Class` stands for, if it is the user's."""
    if library_of(dotted_name.partition(":")[0]) is None:
        import pkgutil

        with suppress(ImportError, AttributeError, ValueError):
            return pkgutil.resolve_name(dotted_name)
    return None
