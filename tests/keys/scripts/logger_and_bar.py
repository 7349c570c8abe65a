import gzip
import logging
import os
import re
import time

from tqdm import tqdm

import snapreg

logging.basicConfig(filename=f"job-{os.getpid()}.log", level=logging.INFO)
log = logging.getLogger(__name__)
bar = tqdm(desc=time.ctime(), unit="line")


class Cleaner:
    SPACES = re.compile(r"\s+")

    def __init__(self):
        self.log = log.getChild("cleaner")

    def __call__(self, line):
        self.log.debug("cleaning %r", line)
        return self.SPACES.sub(" ", line).strip()


@snapreg.cached("snapshots")
def cleaned(directory, clean):
    log.info("writing to %s", directory)
    with open("corpus.txt") as lines, gzip.open(f"{directory}/clean.gz", "wt") as output:
        for line in tqdm(lines):
            print(clean(line), file=output)
            bar.update()


print(cleaned(Cleaner()))
