"""The installed commands serve, show the dashboard and run the README's first example."""

import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

README = Path(__file__).parents[1] / "README.md"
COMMANDS = Path(sys.executable).parent


def test_a_first_session(tmp_path):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    environment = {**os.environ, "SNAPREG_LISTEN": "127.0.0.1:0", "SNAPREG_HTTP": "127.0.0.1:0"}
    assert "snapreg.db has schema" in run(COMMANDS / "snapreg-server", "migrate")
    serve = [COMMANDS / "snapreg-server", "serve"]
    with subprocess.Popen(
        serve, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address, site = re.findall(r"127\.0\.0\.1:\d+", server.stdout.readline())
            environment["SNAPREG_ADDRESS"] = address
            example = re.search(r"```python\n(.*?)```", README.read_text(), re.S)[1]
            assert "/data/91c4" in run(sys.executable, "-c", example)
            assert "91c4" in run(COMMANDS / "snapreg", "ls", "--run-id", "sweep7/trial3")
            browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            page = browser.open(f"http://{site}/snapshots").read().decode()
            stylesheet = re.search(r'href="([^"]+\.css[^"]*)"', page)[1]
            assert "91c4" in page and browser.open(f"http://{site}/{stylesheet}").read()
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.mark.parametrize(
    ("extra", "package", "use"),
    [
        ("rows", "pyarrow", "snapreg.rows(dict, [], 'root')"),
        ("s3", "s3fs", "snapreg.Client().materialize('key', 's3://bucket', print)"),
        ("tensorflow", "tensorflow", "import snapreg.tf"),
    ],
    ids=["rows", "s3", "tensorflow"],
)
def test_a_missing_extra_is_named(tmp_path, extra, package, use):
    code = f"import sys; sys.modules[{package!r}] = None; import snapreg; {use}"
    job = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert f"snapreg with the extra `{extra}`" in job.stderr.splitlines()[-1]
