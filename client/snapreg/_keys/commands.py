"""Finds the words of a command that may name its inputs. It errs towards too many."""

import glob
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress

from snapreg._keys.mentions import is_too_general

_WRITTEN = re.compile(r""">+\s*("[^"]*"|'[^']*'|[^\s'"<>|;&()]+)""")
_WORD = re.compile(r"""[^\s'"<>|;&=]+""")  # also what follows `--input=`
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_MODULE = re.compile(r" -m +([\w.]+)")  # of `python -m`
_CHOICES = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")


def variables_of(arguments: Sequence[str]) -> set[str]:
    """One that is not set must look like a variable, since a password may hold a `$` too."""
    names = _VARIABLE.findall(" ".join(arguments))
    return {name for name in names if name.isupper() or name in os.environ}


def words_of(arguments: Sequence[str]) -> set[str]:
    """Any argument may be a script for a shell. What that redirects its output to is left out."""
    words = set(arguments)
    for script in [_WRITTEN.sub(" ", argument) for argument in words]:
        words.update(_WORD.findall(script))
        for word in _split(script):
            words.update([word, *_split(word)])  # as in `bash -c '...'`
    words.update(f"{name.replace('.', '/')}.py" for name in _MODULE.findall(" ".join(arguments)))
    return {_CHOICES.sub("*", word) for word in words if word}


def _split(script: str) -> Iterator[str]:
    lexer = shlex.shlex(script, posix=True, punctuation_chars="();<>|&`")
    lexer.whitespace_split = True
    with suppress(ValueError):  # an odd quote: it was no script
        yield from lexer


def pattern_for(word: str, directory: str) -> str | None:
    """What a word covers if it is a directory or a pattern. `directory` is the command's own."""
    # `.` and `*` are seldom meant as inputs, unless the command was sent somewhere.
    is_meant = directory and word in (".", "./", "*", "./*")
    if is_too_general(word.replace("*", "").replace("?", "")) and not is_meant:
        return None
    if os.path.isdir(path := os.path.join(directory, word)):
        return glob.escape(path)
    if not glob.has_magic(word):
        return None
    # Other text must not be stored, since it may hold a secret.
    pattern, parent = os.path.join(glob.escape(directory), word), os.path.dirname(word)
    is_in_directory = (
        not is_too_general(parent) and " " not in word and os.path.isdir(os.path.dirname(path))
    )
    return pattern if is_in_directory or any(glob.iglob(pattern)) else None
