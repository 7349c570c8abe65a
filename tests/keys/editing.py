"""Runs a program before and after its edit, through snapreg or another cache.

Each run is a new process that has never seen the program. It is forked from one of two that have
imported the libraries, and that have different hash seeds.
"""

import contextlib
import functools
import io
import json
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import time
import traceback
import uuid
from importlib.machinery import SourceFileLoader
from pathlib import Path

ENDING = "\nfrom tests.keys.editing import report\nreport(make, globals().get('ARGS', []))\n"


def edited(text, side):
    return re.sub("«(.*?)¦(.*?)»", rf"\{side + 1}", text, flags=re.S)


class Runner(contextlib.AbstractContextManager):
    def __init__(self, libraries, **environment):
        """The first of `libraries` is the cache under test."""
        path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
        environment = os.environ | environment | {"PYTHONPATH": path}
        self._sides = [
            subprocess.Popen(
                [sys.executable, "-Bc", f"import {__name__} as m; m.serve({libraries!r})"],
                env=environment | {"PYTHONHASHSEED": seed, "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for seed in "12"
        ]

    def __exit__(self, *error):
        for process in self._sides:
            process.communicate()

    def outcome(self, case, top, sets=1):
        """What the cache did after the edit, and whether the edit changes the data.

        snapreg sweeps over that many parameter sets. `reasons` then has those that it logged.
        """
        before, after = (self._run(case, top, side, sets) for side in (0, 1))
        self.reasons = re.findall(r"cannot reuse .*? \(\w{8}\)\. (.*)", after["log"])
        changes = before["truth"] != after["truth"]
        if "refusal" in after:
            return "refused", changes
        if after["build"] != before["build"]:
            assert after["data"] == after["truth"]
            return "rebuilt", changes
        return "reused", changes

    def _run(self, case, top, side, sets):
        checkout = top / f"checkout{side * case.moved}"
        for name, text in {"main.py": case.main + ENDING, **case.files}.items():
            path = checkout / edited(name, side)
            if not path.exists() or "«" in text:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(edited(text, side))
                if not case.touched and path.suffix != ".py":
                    os.utime(path, (10**9, 10**9))
        time.sleep(0.025)  # so that digests are remembered, as those of older files are
        environment = {name: edited(text, side) for name, text in case.environment.items()}
        environment |= {"CACHE": str(top / "cache"), "SETS": str(sets)}
        arguments = edited(case.arguments, side).split()
        return json.loads(self.run(side, checkout / "main.py", checkout, arguments, environment))

    def run(self, side, script, directory, arguments=(), environment=()):
        """What the script prints."""
        request = [str(script), str(directory), list(arguments), dict(environment)]
        print(json.dumps(request), file=self._sides[side].stdin, flush=True)
        output, error = json.loads(self._sides[side].stdout.readline())
        assert not error, error
        return output


def serve(libraries):
    # Each run imports snapreg, which would take most of its time if it had to compile it too.
    compiled = functools.cache(lambda source, path: compile(source, path, "exec"))
    SourceFileLoader.source_to_code = staticmethod(compiled)
    for name in [*libraries, "importlib.metadata", "multiprocessing.util", "tempfile"]:
        __import__(name)
    # Each run imports snapreg anew, or it would take itself for a job's fork and start a relay.
    for name in [name for name in sys.modules if name.partition(".")[0] == "snapreg"]:
        del sys.modules[name]
    for line in sys.stdin:
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        output, error = io.StringIO(), None
        try:
            script, directory, sys.argv[1:], environment = json.loads(line)
            os.chdir(directory)
            os.environ.update(environment, SYSTEM=libraries[0])
            sys.path[0] = os.path.dirname(script)
            with contextlib.redirect_stdout(output):
                runpy.run_path(script, run_name="__main__")
        except BaseException:
            error = traceback.format_exc()
        print(json.dumps([output.getvalue(), error]), flush=True)
        for worker in multiprocessing.active_children():  # it would hold the pipes open
            worker.kill()
        os._exit(0)


def report(make, args):
    system, cache = os.environ["SYSTEM"], os.environ["CACHE"]
    log = io.StringIO()
    try:
        with contextlib.redirect_stderr(log):
            build, data = globals()[f"with_{system}"](make, args, cache)
        answer = {"build": build, "data": data}
    except Refusal as error:
        answer = {"build": None, "refusal": str(error)}
    # A generator can be run only once, so a build has the truth of that case.
    truth = make(*args)
    answer["truth"] = answer.get("data") if truth is None and "data" in answer else repr(truth)
    print(json.dumps(answer | {"log": log.getvalue()}))


class Refusal(Exception):
    pass


def write(directory, make, args, variant):
    Path(directory, "data").write_text(repr(make(*args)))


def with_snapreg(make, args, cache):
    import snapreg

    try:
        for variant in range(int(os.environ["SETS"])):
            directory = snapreg.cached(cache, name=cache[-200:])(write)(make, args, variant)
    except snapreg.Unhashable as error:
        raise Refusal(error) from None
    return directory.snapshot.id, Path(directory, "data").read_text()


def with_joblib(make, args, cache):
    import joblib

    function, last = joblib.Memory(cache, verbose=0).cache(make), Path(f"{cache}.build")
    if not function.check_call_in_cache(*args):
        last.write_text(uuid.uuid4().hex)
    return last.read_text(), repr(function(*args))


def with_datasets(make, args, cache):
    import datasets

    datasets.disable_progress_bars()
    if not os.path.exists(cache):
        datasets.Dataset.from_dict({"n": [0]}).save_to_disk(cache)
    mapped = datasets.load_from_disk(cache).map(lambda _: {"data": repr(make(*args))})
    return mapped.cache_files[0]["filename"], mapped[0]["data"]
