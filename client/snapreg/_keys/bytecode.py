"""What a function's bytecode does, and what it takes from outside.

Bytecode is what runs. The source file may have been edited since, and a notebook has none.
"""

import dis
import functools
import re
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

from snapreg._keys.digests import digest_text

# One step from a value to a part of it: `.size`, `["size"]` or `/ "size"`.
Step = tuple[Literal[".", "[", "/"], str]
# The steps that follow one use of a variable. With none, the code uses its whole value.
Chain = tuple[Step, ...]

_PADDING = {"NOP", "EXTENDED_ARG", "NOT_TAKEN"}
_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
# LOAD_FAST_AND_CLEAR puts a variable aside while a comprehension uses the same name.
_VARIABLE = _GLOBAL | {"LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF", "LOAD_FAST_AND_CLEAR"}
# The constant before each of these is a key, or holds the names of arguments or attributes.
_USES_A_KEY = {
    *("STORE_SUBSCR", "DELETE_SUBSCR", "COMPARE_OP", "IMPORT_NAME"),
    *("CALL_KW", "MATCH_CLASS", "MATCH_KEYS", "BUILD_INTERPOLATION"),
}
_WRITING = ("w", "wb", "wt", "a", "ab", "at")
_TAKES_AN_OUTPUT = {"to_csv", "to_json", "to_parquet", "to_pickle", "savefig", "savetxt"}
_CLASS_NOTES = ("__doc__", "__firstlineno__", "__static_attributes__")
# Python fuses two instructions only if they are on one line.
_FUSED = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}


class Import(NamedTuple):
    """An import inside a function, which binds `variable` to `chain` of what it returns."""

    module: str
    level: int
    names: tuple[str, ...]
    chain: Chain
    variable: str | None  # None if other functions can see it too


@dataclass
class Summary:
    """Of one function, with the functions, classes and comprehensions inside it."""

    logic: str = ""
    globals: dict[str, set[Chain]] = field(default_factory=lambda: defaultdict(set))
    # Arguments, local variables and the closure. Inner functions' own are mixed in, by name.
    locals: dict[str, set[Chain]] = field(default_factory=lambda: defaultdict(set))
    imports: list[Import] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    # The texts that may name files: not the "data" of `row["data"]`.
    possible_paths: set[str] = field(default_factory=set)
    dict_keys: set[str] = field(default_factory=set)  # the "data" of `{"data": row}`

    def uses(self, variable: str) -> set[Chain]:
        """How an argument or a variable of the closure is used. If not at all, it counts whole."""
        # These three use variables without naming them.
        if not self.globals.keys().isdisjoint(("locals", "super", "vars")):
            return {()}
        return self.locals.get(variable) or {()}


class _Instruction(NamedTuple):
    name: str
    value: Any
    detail: str
    offset: int
    jumps: bool
    effect: int  # on the height of the stack


@functools.lru_cache(maxsize=4096)
def summarize(code: CodeType) -> Summary:
    summary = Summary()
    summary.logic = _read(code, summary)
    if summary.attributes & {"query", "eval"}:  # pandas takes "@limit" from its caller's variables
        for name in sorted(re.findall(r"@(\w+)", " ".join(summary.texts))):
            summary.globals[name].add(())
            summary.locals[name].add(())
    return summary


def _read(code: CodeType, summary: Summary) -> str:
    """Adds to `summary`, and returns a digest that ignores docstrings, lines and the file."""
    bytecode = dis.Bytecode(code)
    steps = _instructions(bytecode)
    place = functools.partial(bisect_left, [step.offset for step in steps])
    cells = {*code.co_cellvars, *code.co_freevars}
    logic: list[object] = [
        (code.co_name, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        (code.co_flags & 0x3AC, code.co_varnames, code.co_freevars),  # *, **, yield and async
        [
            (place(entry.start), place(entry.end), place(entry.target), entry.depth)
            for entry in bytecode.exception_entries  # type: ignore[attr-defined]
        ],
    ]
    keys = _dict_keys(steps)
    consumed = 0  # instructions before this one are part of a chain
    for index, (name, value, detail, _, jumps, _) in enumerate(steps):
        if jumps:
            value = place(value)
        elif name == "LOAD_CONST":
            if index in keys:
                summary.dict_keys.add(value)
            is_path = index >= consumed and index not in keys and _may_be_read(steps, index)
            value = _constant(value, summary, is_path)
        elif name in ("LOAD_ATTR", "LOAD_SUPER_ATTR"):
            summary.attributes.add(value)
        elif name == "IMPORT_NAME":
            summary.imports += _imports(steps, index)
        # LOAD_FAST of a cell only hands it to an inner function, whose uses are read too.
        elif name in _VARIABLE or (name.startswith("LOAD_FAST") and value not in cells):
            chain, consumed = _chain(steps, index)
            (summary.globals if name in _GLOBAL else summary.locals)[value].add(chain)
        logic.append((name, value, detail))
    return digest_text(repr(logic))


def _instructions(bytecode: dis.Bytecode) -> list[_Instruction]:
    steps: list[_Instruction] = []
    for step in bytecode:
        name, value = step.opname.replace("_BORROW", ""), step.argval
        if name in _FUSED:
            for half, variable in zip(_FUSED[name], value, strict=True):
                effect = 1 if half == "LOAD_FAST" else -1
                steps.append(_Instruction(half, variable, "", step.offset, False, effect))
        elif name == "STORE_NAME" and value in _CLASS_NOTES and _is_constant(steps[-1]):
            steps.pop()
        elif name not in _PADDING:
            jumps = step.jump_target is not None
            is_plain = jumps or name == "LOAD_CONST" or step.argrepr == value
            effect = dis.stack_effect(step.opcode, step.arg)
            detail = "" if is_plain else step.argrepr
            steps.append(_Instruction(name, value, detail, step.offset, jumps, effect))
    return steps


def _is_constant(step: _Instruction) -> bool:
    return step.name in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")


def _dict_keys(steps: list[_Instruction]) -> set[int]:
    """The indexes of the strings that are keys in a display such as `{"data": row}`."""
    found = set()
    for end in (index for index, step in enumerate(steps) if step.name == "BUILD_MAP"):
        # Going back, each key or value starts where the stack is lower than it has been yet.
        height = lowest = 2 * steps[end].value
        index = next_start = end
        while lowest > 0 and not (step := steps[index := index - 1]).jumps:
            height -= step.effect
            if height < lowest:
                is_whole_key = height % 2 == 0 and index + 1 == next_start
                if is_whole_key and step.name == "LOAD_CONST" and isinstance(step.value, str):
                    found.add(index)
                lowest, next_start = height, index
    return found


def _may_be_read(steps: list[_Instruction], index: int) -> bool:
    """Not the constant of `row["data"]`, nor one that is written, as in `open("log", "w")`."""
    called = steps[index - 2] if steps[index - 1].name == "PUSH_NULL" else steps[index - 1]
    if called.name == "LOAD_ATTR" and called.value in _TAKES_AN_OUTPUT:
        return False
    match steps[index + 1 : index + 3]:
        case [("CALL", *_), ("LOAD_ATTR", "write_text" | "write_bytes", *_)]:  # of `Path("log")`
            return False
        case [("BINARY_OP", _, "[]", *_), *_]:
            return False
        case [("LOAD_CONST", mode, *_), *_]:
            return mode not in _WRITING
    return steps[index + 1].name not in _USES_A_KEY


def _constant(value: object, summary: Summary, is_path: bool) -> object:
    if isinstance(value, CodeType):
        return ["code", _read(value, summary)]
    if isinstance(value, tuple):
        return tuple(_constant(item, summary, is_path) for item in value)
    if isinstance(value, frozenset):
        return ["set", sorted(repr(_constant(item, summary, is_path)) for item in value)]
    if isinstance(value, str):
        summary.texts.add(value)
        if is_path:
            summary.possible_paths.add(value)
    return value


def _chain(steps: list[_Instruction], start: int) -> tuple[Chain, int]:
    """What is taken from the variable that `start` loads, and the index after that."""
    chain: list[Step] = []
    index = start + 1
    # TensorFlow's AutoGraph rewrites each use of `x` as `ag__.ld(x)`.
    before = [step.value for step in steps[max(0, start - 2) : start]]
    if before == ["ag__", "ld"] and steps[index].name.startswith("CALL"):
        index += 1
    while index + 1 < len(steps):
        step, following = steps[index], steps[index + 1]
        if step.name == "LOAD_ATTR":
            chain.append((".", step.value))
            index += 1
            continue
        if step.name != "LOAD_CONST" or not isinstance(step.value, str):
            break
        if (following.name, following.detail) == ("BINARY_OP", "[]"):
            chain.append(("[", step.value))
        elif (following.name, following.detail) == ("BINARY_OP", "/"):
            chain.append(("/", step.value))
        else:
            break
        index += 2
    return tuple(chain), index


def _imports(steps: list[_Instruction], start: int) -> list[Import]:
    level, listed = steps[start - 2].value, steps[start - 1].value
    names = listed if isinstance(listed, tuple) else ()
    found: list[Import] = []
    chain: Chain = ()
    for step in steps[start + 1 :]:
        if step.name == "IMPORT_FROM":
            chain += ((".", step.value),)
        elif step.name.startswith("STORE_"):
            shared = step.name in ("STORE_GLOBAL", "STORE_NAME")
            variable = None if shared else step.value
            found.append(Import(steps[start].value, level, names, chain, variable))
            chain = ()
            if len(found) >= len(names):
                break
    return found
