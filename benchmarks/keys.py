"""Which edits a key notices, beside `datasets` and joblib, and what making one costs."""

import os
import resource
import subprocess
import sys
import time
from collections import Counter

import snapreg
from benchmarks.measuring import compare, duration, megabytes, row, table, timed
from snapreg._keys import bytecode, contents
from snapreg_server.testing import Server
from tests.keys.editing import Runner
from tests.keys.edits import CHANGES, LIBRARIES, NO_CHANGES

SYSTEMS = ("snapreg", "datasets", "joblib")
WRONG = {(True, "reused"): "**old data**", (False, "rebuilt"): "needless rebuild"}


def edits(directory):
    outcomes = {}
    with Server() as server:
        for system in SYSTEMS:
            with Runner([system, *LIBRARIES], SNAPREG_ADDRESS=server.address) as runner:
                for number, (name, case) in enumerate((CHANGES | NO_CHANGES).items()):
                    outcome, _ = runner.outcome(case, directory / system / str(number))
                    outcomes[system, name] = WRONG.get((name in CHANGES, outcome), outcome)
    for title, cases in (("change", CHANGES), ("do not change", NO_CHANGES)):
        table(f"{len(cases)} edits that {title} the data", "Edit", *SYSTEMS)
        for name in cases:
            row(name, *(outcomes[system, name] for system in SYSTEMS))
        counts = [Counter(outcomes[system, name] for name in cases) for system in SYSTEMS]
        row(
            "**In all**", *(", ".join(f"{n} {word}" for word, n in c.most_common()) for c in counts)
        )


def code(directory):
    import numpy as np
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    helper = """
def step{0}(text, limit={0}):
    words = [word.strip(".,") for word in text.lower().split() if len(word) > limit % 3]
    if not words:
        raise ValueError(f"step {0} left nothing of {{text!r}}")
    return step{1}(" ".join(words))
"""
    space = {"tokenizer": tokenizer}
    exec("".join(helper.format(n, n + 1) for n in range(100)), space)
    exec("def step100(text): return tokenizer(text)", space)

    def key():
        bytecode.summarize.cache_clear()
        snapreg.make_key(space["step0"])

    table("Keys of code and values", "Work", "Time")
    row("100 helpers and GPT-2's tokenizer: a process's first key", duration(timed(key)))
    later, alone = compare([key, tokenizer.backend_tokenizer.to_str], rounds=3)
    row("The same again, with the bytecode read anew", duration(later))
    row("The tokenizer's own serializing", duration(alone))
    array = np.ones(10**9 // 8)
    row("An array of 1 GB", duration(timed(lambda: snapreg.make_key(array))))


def files(directory):
    def in_new_process(path):
        contents._memos.clear()
        return duration(timed(lambda: snapreg.make_key(path)))

    def read(path):
        with path.open("rb", buffering=0) as file:
            while file.read(2**20):
                pass

    table("Keys of page-cached files", "Input", "Only reading", "First key", "Later keys")
    large = directory / "large"
    with large.open("wb") as file:
        file.writelines(os.urandom(10**6) * 10 for _ in range(100))
    time.sleep(0.1)
    alone = duration(timed(lambda: read(large)))
    row("One file of 1 GB", alone, in_new_process(large), in_new_process(large))
    large.unlink()

    count = int(os.environ.get("FILES", 1_000_000))
    many = directory / "many"
    for number in range(count):
        if not number % 1000:
            (part := many / str(number)).mkdir(parents=True)
        (part / str(number)).touch()
    time.sleep(0.1)
    alone = duration(
        timed(lambda: [read(path) for part in many.iterdir() for path in part.iterdir()])
    )
    row(f"{count:,} empty files", alone, in_new_process(many), in_new_process(many))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"\nThe process peaked at {megabytes(peak)}.")


def main(directory, names):
    os.environ |= {"SNAPREG_CACHE_DIR": str(directory / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    if names:
        for name in names:
            {"edits": edits, "code": code, "files": files}[name](directory)
    else:  # each in a process of its own, for its memory
        for name in ("edits", "code", "files"):
            subprocess.run([sys.executable, "-m", "benchmarks", "keys", name], check=True)
