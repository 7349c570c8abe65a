"""Servers and jobs as real processes."""

import os
import re
import socket
import subprocess
import sys
import textwrap
import time


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=30):
    """Returns the first true result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def server_command(*arguments):
    return [sys.executable, "-m", "snapreg_server", *map(str, arguments)]


class ServerProcess:
    """`snapreg-server serve` on a free port, which it keeps across restarts."""

    def __init__(self, database, *arguments, **popen):
        self.database = database
        self.address = "127.0.0.1:0"
        self._arguments = arguments
        self._popen = {"env": {**os.environ, "SNAPREG_HTTP": "127.0.0.1:0"}, **popen}

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.kill()

    def start(self):
        self.launch()
        return self.ready()

    def launch(self):
        options = ["--database", self.database, "--listen", self.address, *self._arguments]
        self.process = subprocess.Popen(
            server_command("serve", *options), stdout=subprocess.PIPE, text=True, **self._popen
        )

    def ready(self):
        self.banner = self.process.stdout.readline()
        found = re.search(r"serving on (\S+:\d+)", self.banner)
        assert found, f"the server did not start: {self.banner!r}"
        self.address = found[1]
        return self

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Job(subprocess.Popen):
    """A Python program that talks to its test in lines."""

    def __init__(self, code, *arguments, **environment):
        super().__init__(
            [sys.executable, "-u", "-c", textwrap.dedent(code), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **environment},
        )

    def hear(self):
        return self.stdout.readline().strip()

    def say(self, line=""):
        print(line, file=self.stdin, flush=True)

    def finish(self):
        """The rest of its lines. It must succeed."""
        lines = self.stdout.read().splitlines()
        assert self.wait() == 0
        return lines
