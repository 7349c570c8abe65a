import argparse
import json
from collections import Counter
from pathlib import Path

import snapreg


@snapreg.cached("snapshots")
def vocabulary(directory, args):
    counts = Counter(args.corpus.read_text().split())
    Path(directory, "vocabulary.json").write_text(json.dumps(counts.most_common(args.size)))


parser = argparse.ArgumentParser()
parser.add_argument("--corpus", type=Path, default="corpus.txt")
parser.add_argument("--size", type=int, default=100)
parser.add_argument("--learning-rate", type=float, default=0.1)
parser.add_argument("--output", type=Path, default=".")
print(vocabulary(parser.parse_args()))
