"""Starts Python programs that can import what this process can."""

import os
import subprocess
import sys
from typing import Any


def spawn(code: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, so that a Ctrl-C meant for the job does not reach it."""
    # Less the job's own directory, where a script named `queue.py` would break the library.
    own = {os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0] if sys.argv else ""))}
    path = [entry for entry in map(os.path.abspath, sys.path) if entry not in own]
    path.append(os.path.dirname(sys.modules["snapreg"].__path__[0]))
    program = f"import sys; sys.path[:] = {path!r}\n{code}"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
