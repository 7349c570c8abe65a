from pathlib import Path

from omegaconf import OmegaConf

import snapreg

DEFAULTS = {"length": 3, "data": {"path": "corpus.txt", "length": "${length}"}, "rate": 0.1}


def cut(settings):
    with open(settings.path) as lines:
        return [line.split()[: settings.length] for line in lines]


@snapreg.cached("snapshots")
def truncated(directory, config):
    Path(directory, "lines.txt").write_text("\n".join(map(" ".join, cut(config.data))))


print(truncated(OmegaConf.merge(DEFAULTS, OmegaConf.from_cli())))
