"""A job without TensorFlow. Start `snapreg-server serve`, then run it as often as you like.

    python examples/word_counts.py ROOT FILE...

The words are counted once, and again only if a file or a parameter changes.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import snapreg

root, *files = sys.argv[1:]
parameters = {"task": "word counts", "shortest": 4}


def build(directory):
    counts = Counter()
    for done, file in enumerate(files, 1):
        words = Path(file).read_text("utf-8-sig").lower().split()
        counts.update(word for word in words if len(word) >= parameters["shortest"])
        snapreg.report_progress(done, total=len(files))
    Path(directory, "counts.json").write_text(json.dumps(counts))


with snapreg.Client() as registry:
    key = snapreg.make_key(parameters, sources=files)
    directory = registry.materialize(key, root, build, name="word-counts")
    counts = Counter(json.loads(Path(directory, "counts.json").read_text()))
    print(counts.most_common(3))
