"""Ordinary preprocessing scripts need no options, and hit on their second run."""

from pathlib import Path

import pytest

from snapreg_server.testing import Server
from tests.keys.editing import Runner
from tests.support import needs

for library in ("datasets", "omegaconf", "pydantic_settings", "torch", "transformers"):
    needs.installed(library)
pd = needs.package("pandas")
Image = needs.package("PIL.Image")

SCRIPTS = Path(__file__).with_name("scripts")
LIBRARIES = ["snapreg", "datasets", "torch", "transformers.models.auto.tokenization_auto"]
# For a script: what its second run does that must not matter, and what a third does that must.
VARIATIONS = {
    "gpt2_tokens": ({"arguments": ["--used"]}, {"arguments": ["--added"]}),
    "argparse_flags": ({"arguments": ["--learning-rate=1"]}, {"arguments": ["--size=2"]}),
    "omegaconf_settings": ({"arguments": ["rate=1"]}, {"arguments": ["length=2"]}),
    "pydantic_models": (
        {"environment": {"LEARNING_RATE": "1"}},
        {"environment": {"MAX_LENGTH": "2"}},
    ),
}


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    top = tmp_path_factory.mktemp("caches")
    caches = {"SNAPREG_CACHE_DIR": str(top), "HF_DATASETS_CACHE": str(top / "datasets")}
    with Server() as server, Runner(LIBRARIES, SNAPREG_ADDRESS=server.address, **caches) as runner:
        yield runner


def write_inputs(number):
    Path("corpus.txt").write_text(f"To be or not\nto be {number}\nthat is\nthe question\n")
    sales = pd.DataFrame({"id": [1, 2], "price": [3, number], "day": pd.Timestamp("2024-02-01")})
    sales.to_csv("sales.csv")
    for directory in ("tables", "images"):
        Path(directory).mkdir(exist_ok=True)
    sales.to_parquet("tables/0.parquet")
    for name in "abc":
        Image.new("RGB", (8, 8), (number, 0, 0)).save(f"images/{name}.png")


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("*.py")), ids=lambda path: path.stem)
def test_a_script_hits_until_what_it_reads_changes(script, runner):
    harmless, decisive = VARIATIONS.get(script.stem, ({}, None))
    write_inputs(1)
    first = runner.run(0, script, Path.cwd())
    assert any(Path(first.strip()).iterdir())
    assert runner.run(1, script, Path.cwd(), **harmless) == first
    if decisive is None:
        write_inputs(200)
    assert runner.run(0, script, Path.cwd(), **decisive or {}) != first
