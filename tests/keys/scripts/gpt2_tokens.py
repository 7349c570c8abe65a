import sys
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import snapreg

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
tokenizer.pad_token = tokenizer.eos_token
if "--used" in sys.argv:
    tokenizer(["warm", "up and more"], padding=True, truncation=True, max_length=2)
if "--added" in sys.argv:
    tokenizer.add_tokens(["to be"])


@snapreg.cached("snapshots")
def tokenize(directory, corpus):
    lines = corpus.read_text().splitlines()
    ids = tokenizer(lines, padding="max_length", truncation=True, max_length=8)["input_ids"]
    np.save(f"{directory}/ids.npy", np.array(ids, np.uint16))


print(tokenize(Path("corpus.txt")))
