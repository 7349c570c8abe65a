"""Trains a tiny language model on text files. Start `snapreg-server serve`, then:

    torchrun --standalone --nproc-per-node 2 examples/torchrun_tokens.py ROOT CORPUS CHECKPOINT

The ranks divide the tokenizing among themselves, and with any other job on the same corpus. Stop
it, or pass --steps, and start it again with another number of ranks: it goes on within the epoch.
It needs torch and tokenizers, and downloads GPT-2's tokenizer.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from tokenizers import Tokenizer

import snapreg

LENGTH, BATCH, CHECKPOINT_STEPS = 16, 4, 50

parser = argparse.ArgumentParser()
for name in ("root", "corpus", "checkpoint"):
    parser.add_argument(name, type=Path)
parser.add_argument("--steps", type=int, help="stop after so many; by default, when the epoch ends")
options = parser.parse_args()

tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")


def tokenize(path):
    ids = tokenizer.encode(path.read_text("utf-8-sig")).ids
    for start in range(0, len(ids) - LENGTH, LENGTH):
        yield {"tokens": np.array(ids[start : start + LENGTH + 1], np.int32)}


files = sorted(path for path in options.corpus.rglob("*") if path.suffix in (".txt", ".md"))
rows = snapreg.rows(tokenize, files, options.root)

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
words = tokenizer.get_vocab_size()
model = torch.nn.Sequential(torch.nn.Embedding(words, 8), torch.nn.Linear(8, words))
optimizer = torch.optim.Adam(model.parameters(), 0.05)

# A position means something only in the same rows, so the checkpoint names them.
state = {"rows": rows.snapshot.content_digest, "epoch": 0, "taken": 0}
if options.checkpoint.exists():
    saved = torch.load(options.checkpoint)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    if saved["state"]["rows"] == state["rows"]:
        state = saved["state"]


def save():
    if rank == 0:
        draft = f"{options.checkpoint}.draft"
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "state": state},
            draft,
        )
        os.replace(draft, options.checkpoint)


parallel = torch.nn.parallel.DistributedDataParallel(model)
batches = rows.batches(
    BATCH, seed=0, epoch=state["epoch"], rank=rank, world_size=world_size, start=state["taken"]
)
for step, batch in enumerate(batches, 1):
    tokens = torch.from_numpy(batch["tokens"]).long()
    logits = parallel(tokens[:, :-1])
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    state["taken"] = min(len(rows), state["taken"] + BATCH * world_size)
    if rank == 0:
        print(
            f"epoch {state['epoch']}, row {state['taken']} of {len(rows)}: loss {loss.item():.2f}"
        )
    if step == options.steps:
        break
    if step % CHECKPOINT_STEPS == 0:
        save()
else:
    state |= {"epoch": state["epoch"] + 1, "taken": 0}
save()
dist.destroy_process_group()
