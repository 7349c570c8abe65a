"""The files that belong to the system or to libraries, and so are no input of a build."""

import functools
import os
import re
import sys
from pathlib import Path

from snapreg._keys.libraries import SITE_DIRECTORIES, standard_directory

_SYSTEM = (
    *("/proc", "/sys", "/etc", "/lib", "/lib64", "/bin", "/usr/bin", "/usr/lib", "/usr/lib64"),
    *("/usr/share", "/usr/local/lib", "/usr/local/share", "/usr/local/cuda", "/var/run/secrets"),
)
_PYTHON = ("lib", "share", "pyvenv.cfg")
# Downloads, settings and credentials: under the home directory, or its .cache or .config.
_LIBRARIES = (
    *("huggingface", "torch", "triton", "keras", "matplotlib", "fontconfig", "wandb", "ipython"),
    *("aws", "azure", "gcloud", "ssh", "netrc", "fsspec"),
)
_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "KERAS_HOME", "MPLCONFIGDIR"),
    *("TIKTOKEN_CACHE_DIR", "GOOGLE_APPLICATION_CREDENTIALS", "AWS_SHARED_CREDENTIALS_FILE"),
    *("AWS_WEB_IDENTITY_TOKEN_FILE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"),
)


class NotInputs:
    def __init__(self) -> None:
        home = os.path.expanduser("~")
        cache = os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache"
        named = tuple(filter(None, map(os.environ.get, _VARIABLES)))
        self._pattern = _pattern(home, cache, named, os.getcwd() + "/")

    def __contains__(self, location: str) -> bool:
        return bool(self._pattern.match(location))


@functools.lru_cache(maxsize=4)  # each part of a dataset asks again
def _pattern(home: str, cache: str, named: tuple[str, ...], here: str) -> re.Pattern[str]:
    bases = (f"{home}/.", f"{cache}/", f"{home}/.config/")
    places = [
        *_SYSTEM,
        *(base + library for base in bases for library in _LIBRARIES),
        *map(os.path.abspath, named),
        *(f"{prefix}/{name}" for prefix in {sys.prefix, sys.base_prefix} for name in _PYTHON),
        standard_directory().rstrip("/"),
        str(Path(__file__).parents[1]),
    ]
    # A variable may point at a directory that holds the job's own files too.
    places = [place for place in places if not here.startswith(f"{place}/")]
    return re.compile(
        f"({'|'.join(map(re.escape, places))}|.*/({'|'.join(SITE_DIRECTORIES)}))(/|$)|/dev/(?!shm/)"
    )
