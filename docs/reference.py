"""Prints reference.md, from the docstrings: python docs/reference.py > docs/reference.md

It reads the source, so it needs neither TensorFlow nor any other extra.
"""

import ast
import re
import textwrap
from pathlib import Path

CLIENT = Path(__file__).parents[1] / "client"
MODULES = [
    "snapreg",
    "snapreg.hf",
    "snapreg.tf",
    "snapreg.files.collection",
    "snapreg.files.verification",
    "snapreg.files.importing",
]
HEAD = """\
# Python reference

This page is made from the docstrings by `docs/reference.py`. For examples, see
[Call the registry from Python](python.md).
`snapreg.aio` has the same `Client`, `Claim` and `Watch`, with `await`.
Messages such as `Snapshot` are described in
[`resources.proto`](../protos/snapreg/v1/resources.proto).
"""


def parse(module):
    path = CLIENT / module.replace(".", "/")
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(path.read_text()) if path.exists() else ast.parse("")


def find(module, name):
    """A function's or a class's definition and its module, following imports."""
    tree = parse(module)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return node, module
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return find(node.module, name)
    return None, module


def public_names(module):
    for node in parse(module).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    raise LookupError(f"{module} has no __all__")


def methods(node, module):
    found = {}
    for base in node.bases:
        inherited, home = find(module, ast.unparse(base))
        if inherited:
            found |= methods(inherited, home)
    return found | {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}


def signature(name, function):
    arguments = function.args
    for group in (arguments.posonlyargs, arguments.args):
        group[:] = [argument for argument in group if argument.arg != "self"]
    result = f" -> {ast.unparse(function.returns)}" if function.name != "__init__" else ""
    listed = re.sub(r"^/(, )?", "", ast.unparse(arguments))
    if len(line := f"{name}({listed}){result}") > 100:
        parts = re.split(r", (?![^\[]*\])(?=\*|\w+:)", listed)
        line = f"{name}(\n{''.join(f'    {part},\n' for part in parts)}){result}"
    return f"```text\n{line}\n```\n"


def description(node):
    """Each section of a docstring becomes a list."""

    def section(match):
        items = [
            " ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(match[2]))
        ]
        if match[1] == "Returns":
            return f"**Returns:** {' '.join(items)}\n"
        named = (re.sub(r"^([\w, *]+):", r"`\1`:", item) for item in items if item)
        return f"**{match[1]}:**\n\n{''.join(f'- {item}\n' for item in named)}"

    text = f"{ast.get_docstring(node) or ''}\n"
    return re.sub(r"^(Args|Returns|Raises|Attributes):\n((?: +.*\n)+)", section, text, flags=re.M)


def entries(module):
    errors = []
    for name in public_names(module):
        node, home = find(module, name)
        if home == "snapreg.errors":
            errors.append(
                f"| `{name}` | `{ast.unparse(node.bases[0])}` | {ast.get_docstring(node)} |"
            )
        elif isinstance(node, ast.FunctionDef):
            yield from (f"## `{module}.{name}`\n", signature(name, node), description(node))
        elif node:
            yield from (f"## `{module}.{name}`\n", description(node))
            for title, method in methods(node, home).items():
                if title == "__init__" and ast.get_docstring(method):
                    yield from (signature(name, method), description(method))
                elif title[0] != "_" and ast.get_docstring(method):
                    yield f"### `{name}.{title}`\n"
                    if not any("property" in ast.unparse(d) for d in method.decorator_list):
                        yield signature(title, method)
                    yield description(method)
    if errors:
        yield "\n".join(["## Errors\n", "| Class | Base | Meaning |", "|---|---|---|", *errors, ""])


def page():
    return "\n".join([HEAD, *(entry for module in MODULES for entry in entries(module))])


if __name__ == "__main__":
    print(page(), end="")
