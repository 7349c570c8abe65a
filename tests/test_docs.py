"""Every `python` and `sh` example in the manual runs, in order, against a fresh server."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from snapreg_server.testing import Server
from tests.support import needs

TOP = Path(__file__).parents[1]
PAGES = sorted([*TOP.glob("*.md"), *TOP.glob("docs/*.md")])


def program(page):
    """A page's examples as one Python program."""
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S)
    shell = "__import__('subprocess').run(['bash', '-eo', 'pipefail', '-c', {!r}], check=True)\n"
    return "\n".join(code if kind == "python" else shell.format(code) for kind, code in blocks)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """Of its headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if program(page)], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    code = program(page)
    if "import tensorflow" in code:
        needs.package("tensorflow")
    if "import datasets" in code:
        needs.installed("datasets")
    if "snapreg.rows" in code:
        needs.installed("pyarrow")
    if "import torch" in code:
        needs.installed("torch")
        needs.installed("datasets")
    if "grpcurl " in code:
        needs.program("grpcurl")
    (tmp_path / "page.py").write_text(code)
    with Server() as server:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = {**os.environ, "SNAPREG_ADDRESS": server.address, "PATH": path}
        subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(file, anchor):
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose(page))
    assert [link for link in links if not exists(*link)] == []


def test_the_readme_leads_to_every_page():
    readme = (TOP / "README.md").read_text()
    assert [
        page.name for page in TOP.glob("docs/*.md") if f"(docs/{page.name})" not in readme
    ] == []


def test_the_reference_follows_the_docstrings():
    made = subprocess.check_output([sys.executable, TOP / "docs/reference.py"], text=True)
    assert made == (TOP / "docs/reference.md").read_text(), "run `make reference`"
