import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from click.testing import CliRunner

import snapreg
from snapreg._cli import main
from snapreg._datasets import inspection
from snapreg_server.testing import Server
from tests.support import needs
from tests.support.calls import Calls, done
from tests.support.processes import free_port
from tests.support.storage import contents, copy_tree, make, write
from tests.web.dashboard import scenes

HOSTILE = "[red]x[/]\x1b[2J\x9b\n\u202e"
SPELLED = r"[red]x[/]\x1b[2J\x9b\n\u202e"


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
def run(server):
    def run(*arguments, code=0):
        result = CliRunner().invoke(
            main,
            list(map(str, arguments)),
            env={"SNAPREG_ADDRESS": server.address},
            catch_exceptions=False,
            color=True,  # or Click would strip the escapes that the tests look for
        )
        assert result.exit_code == code, result.output
        if "--json" in arguments:
            return json.loads(result.stdout)
        return re.sub("\x1b\\[[0-9]+m", "", result.output)

    return run


def start(address, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    command = [sys.executable, "-m", "snapreg", *arguments, "--address", address]
    return subprocess.Popen(command, **options)


def test_ls_shows_a_first_screen_and_says_that_there_is_more(run, registry):
    assert run("ls", "--json") == {"snapshots": [], "more": False}
    for batch in range(2):
        registry.register_many(done(f"h{batch}.{n}") for n in range(600))
    text = run("ls")
    assert (text.count("finalized"), "h1.599" in text, "--limit 0" in text) == (20, True, True)
    assert run("ls", "--json", "-n", 1)["more"]
    everything = run("ls", "--json", "--limit", 0)
    assert (len(everything["snapshots"]), everything["more"]) == (1200, False)


def test_ls_has_every_filter(run, server, registry):
    features = {"tags": snapreg.VarLenFeatureProto()}
    server.client(run_id="w").register(
        done("wanted"), name="n", volume="v", labels={"a": "b=c"}, features=features
    )
    registry.reuse("wanted", volume="v")
    registry.register(snapreg.SnapshotMetadataRecord(graph_hash="other"))

    def found(options):
        return [
            s["record"]["graph_hash"] for s in run("ls", "--json", *options.split())["snapshots"]
        ]

    for options in ["--name n", "--hash wanted", "--run-id w", "--volume v", "--state FINALIZED"]:
        assert found(options) == ["wanted"]
    for options in ["--label a=b=c", "--read-by job", "--feature tags", "--pinned"]:
        assert found(options) == ["wanted"]
    assert (found("--since 1h"), found("--before yesterday")) == (["other", "wanted"], [])
    assert "two values" in run("ls", "--label", "a=1", "--label", "a=2", code=2)


def test_ls_and_show_tell_whether_a_writer_is_alive(run, server):
    calls = Calls(server.address)
    with calls.channel:
        claim = calls.claim(calls.start("writer", lease=100), "h")
    assert "writing" in run("ls")
    server.advance(200)
    assert "lapsed" in run("ls") and "lapsed, last heard" in run("show", claim.snapshot.id)


def test_lookup_answers_with_its_exit_code(run, registry):
    stored = registry.register(done("h"), uri="/data/h", volume="v")
    assert run("lookup", "h") == "/data/h\n"
    assert run("lookup", "h", "--json")["id"] == stored.id
    assert run("lookup", "h", "--volume", "w", "--json", code=1) is None


def test_show_says_why_a_job_missed(run, server, registry, tmp_path):
    def version(graph_hash, **changed):
        ingredients = {"graph": "1", "element_spec": "1", "input_files": "1", **changed}
        with registry.claim(graph_hash, name="images", ingredients=ingredients) as claim:
            return claim.finalize(files={"part": 1500})

    first, second, third = (
        version("a"),
        version("b", graph="2"),
        version("c", graph="2", input_files="2"),
    )
    server.client(run_id="reader").reuse("c")
    text = run("show", third.id[:8].upper(), "--files")
    assert f"Why {second.id[:8]} was not reused\nThe input files changed." in text
    assert "differs: input_files" in text and "differs: graph" not in text
    assert re.search(r"Readers\n.*\nreader ", text) and re.search(r"1.5 kB .* part", text)
    assert run("show", third.id, first.id, "--json")["miss"]["differences"] == [
        "graph",
        "input_files",
    ]
    assert run("show", first.id, "--json")["miss"] is None


def test_abort_and_invalidate_take_prefixes(run, registry):
    finished, claim = registry.register(done("a")), registry.claim("b")
    assert "invalidate it instead" in run("abort", finished.id[:8], code=4)
    assert "invalid" in run("invalidate", finished.id[:8], "--reason", "bad labels")
    assert run("abort", claim.snapshot.id[:8], "--json")["state"] == "SNAPSHOT_STATE_ABANDONED"
    assert registry.get_snapshot(finished.id).snapshot.reason == "bad labels"
    assert "no snapshot has the id" in run("show", "0" * 32, code=1)
    assert "4 to 32" in run("show", "abc", code=2)


def test_runs_and_handles(run, registry):
    tensor = {"dtype": "DT_FLOAT", "shape": {"dim": [{"size": 3}]}}
    registry.put_handles([snapreg.ResourceHandleProto(name="w/0", dtypes_and_shapes=[tensor])])
    registry.report_memory([snapreg.SnapShot(action_count=7, size=2 * 10**9)])
    assert [each["id"] for each in run("runs", "--json")["runs"]] == ["job"]
    assert "peak of 2.0 GB at step 7" in run("runs", "job")
    assert re.search(r"w/0 +live +float32\[3\]", run("handles", "--run-id", "job"))
    assert run("handles", "--run-id", "other", "--json")["handles"] == []


def test_gc_deletes_only_with_yes(run, server, tmp_path):
    make(server, tmp_path, "old", size=2000)
    make(server, tmp_path, "kept", size=2000, labels={"keep": "yes"})
    before = contents(tmp_path)
    text = run("gc", tmp_path, "--max-size", "1 kB")
    assert "1 to delete (2.0 kB), 1 spared" in text and "--yes" in text and "over --max" in text
    assert "1 kept" in run("gc", tmp_path, "--unused-for", "2 weeks", "--yes")
    assert contents(tmp_path) == before
    assert (
        run("gc", tmp_path, "--max-size", "0", "--yes", "--json")["totals"]["deleted"]["count"] == 1
    )
    assert "not a snapreg root" in run("gc", tmp_path / "typo", code=1)


def test_import_and_verify_exit_by_what_they_find(run, tmp_path):
    tree = copy_tree("save_twice", tmp_path / "saved")
    assert "1 imported (138 B), 1 orphan (300 B)" in run("import", tmp_path)
    assert "1 whole" in run("verify", tmp_path)
    write(tree / "snapshot.metadata", b"\xff")
    assert run("verify", tmp_path, "--json", code=1)["findings"][0]["outcome"] == "damaged"
    assert "not a SnapshotMetadataRecord" in run("import", tmp_path, code=1)
    assert "is not there" in run("import", tmp_path / "typo", code=5)


def test_users_text_stays_text(run, server, tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "SAME_HOST_GRACE_SECONDS", 0)
    job, root = server.client(run_id=HOSTILE), tmp_path / HOSTILE.replace("/", "")
    data = job.materialize(
        "h", root, lambda into: write(f"{into}/\x1b[2J"), name=HOSTILE, labels={HOSTILE: HOSTILE}
    )
    job.put_handles([snapreg.ResourceHandleProto(name=HOSTILE, device=HOSTILE)])
    snapshot_id = job.lookup("h").id
    os.truncate(f"{data}/\x1b[2J", 0)
    job.claim("open")
    texts = [
        run("ls"),
        run("show", snapshot_id, "--files"),
        run("runs"),
        run("runs", HOSTILE),
        run("handles"),
        run("verify", root, code=1),
        run("gc", root),
        run("invalidate", snapshot_id),
        run("abort", job.claim("g").snapshot.id, "--reason", HOSTILE),
        run("status"),
        run("lookup", HOSTILE, code=1),
        run("gc", tmp_path / HOSTILE, code=1),
        run("ls", HOSTILE, code=2),
    ]
    for text in texts:
        assert SPELLED in text and text.replace("\n", "").isprintable(), text
    assert run("show", snapshot_id, "--json")["snapshot"]["name"] == HOSTILE
    assert "not valid" in run("ls", "--name", os.fsdecode(b"\xe9"), code=2)


def test_a_table_fits_its_terminal(server, registry):
    server.client(run_id="r" * 200).register(done("h"), name="画像" * 30)
    ours, theirs = pty.openpty()
    with start(server.address, "ls", stdout=theirs, env={**os.environ, "COLUMNS": "80"}):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux says that a terminal has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    _, row = re.sub("\x1b\\[[0-9]+m", "", shown.decode()).splitlines()
    assert 76 <= len(row) + row.count("画") + row.count("像") <= 80


def test_watch_prints_json_lines_until_ctrl_c(server, registry):
    seen = registry.register(done("before"))
    missed = registry.register(done("missed"))
    with start(server.address, "watch", "--json", "--after", str(seen.revision)) as watch:
        assert json.loads(watch.stdout.readline())["id"] == missed.id
        registry.invalidate(seen.id)
        assert json.loads(watch.stdout.readline())["state"] == "SNAPSHOT_STATE_INVALID"
        watch.send_signal(signal.SIGINT)
        assert (watch.wait(), "Traceback" in watch.stderr.read()) == (130, False)


def test_a_closed_pipe_is_quiet(server, registry):
    registry.register(done("h"))
    with start(server.address, "ls") as ls:
        ls.stdout.close()
        assert (ls.wait(), ls.stderr.read()) == (141, "")


def test_no_server_names_the_address_and_the_remedy(run):
    address = f"127.0.0.1:{free_port()}"
    text = run("ls", "--address", address, code=3)
    assert address in text and "snapreg-server serve" in text


def test_lookup_imports_no_slow_library(server):
    with start(
        server.address, "lookup", "h", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    ) as p:
        imported = set(re.findall(r"\| +(\w+)", p.stderr.read()))
    assert "grpc" in imported
    assert not imported & {"rich", "fsspec", "tqdm", "sqlalchemy", "tensorflow"}


def test_the_shell_can_complete_commands():
    words = {"_SNAPREG_COMPLETE": "bash_complete", "COMP_WORDS": "snapreg ver", "COMP_CWORD": "1"}
    assert "verify" in CliRunner().invoke(main, prog_name="snapreg", env=words).output


def test_a_dataset_in_parts_is_one_line_with_the_size_of_all(run, registry, tmp_path):
    needs.package("pyarrow")
    rows = snapreg.rows(
        lambda n: {"x": bytes(n)}, [10**6, 2 * 10**6], tmp_path, registry=registry, name="zeros"
    )
    assert re.search(r"\n\w+ +finalized +zeros +3.0 MB[^\n]*\n$", run("ls"))
    assert "zeros (part)" not in run("ls") and run("ls", "--parts").count("zeros (part)") == 2
    assert "3.0 MB in 2 parts" in run("show", rows.snapshot.id)


@pytest.fixture
def team(server):
    calls = Calls(server.address)
    with calls.channel:
        yield scenes.Team(server, calls)


def test_status_says_who_writes_who_waits_and_how_full_a_volume_is(run, server, team, tmp_path):
    assert re.search(rf"{server.address}, snapreg \S+ on sqlite\nWriters +0 live", run("status"))
    make(server, tmp_path, "here", size=2000)
    scenes.pipeline(team)
    claim = team.claim(team.start("stuck"), "images")
    team.report("stuck", "images", 2, 3)
    team.claim(team.start("patient", "gpu-09"), "images", wait=0.001)
    team.build(team.start("far"), "away", 7200, volume=scenes.DISK)
    text = run("status")
    for expected in [
        r"Writers +3 live, 0 lapsed\nWaiting +1\n",
        r"web-tokens  \[#{11}>##>\.{9}\]  13 of 24 parts done, 2 being built, 9 free",
        r"images +stuck +live +2 hours ago +2 of 3 elements \(67%\)",
        r"web-tokens part 14 +lm/helper +live",
        r"patient +pid \d+ on gpu-09 +images +2 h",
        r"scan-crops .* ValueError: bad image\n",
        rf"{re.escape(str(tmp_path))} +2.0 kB +1 +\d+% full, .* free",
        r"/scratch/snapshots +1.0 GB +1 +-",
    ]:
        assert re.search(expected, text), text
    assert len(text.splitlines()) <= 30
    assert run("status", "--json")["builds"][0]["waiters"][0]["execution"]["run_id"] == "patient"
    assert re.search(r"(?s)Last progress .*\nWaiting\n.*patient", run("show", claim.id))
    assert "13 of 24 parts done" in run("ls") and "(part)" not in run("ls")


def test_show_and_runs_draw_lineage(run, team):
    def drawn(*arguments):
        return re.sub(r"[0-9a-f]{8}  |  \(finalized\)", "", run(*arguments))

    vocabulary = scenes.pipeline(team)
    assert (
        "Made from\n└─ corpus\n   ├─ crawl\n   └─ blocklist\n\n"
        "Used to make\n├─ embeddings\n└─ tokens\n   └─ packed\n"
    ) in drawn("show", vocabulary.id)
    assert "packed\n└─ tokens\n   └─ vocabulary\n      └─ corpus\n" in drawn("runs", "lm/train ")
    (packed,) = run("runs", "lm/train", "--json")["snapshots"]
    assert packed["branches"][0]["branches"][0]["id"] == vocabulary.id
    assert "--limit 0" in run("runs", "lm/prepare", "-n", 2)
    made = run("ls", "--made-from", vocabulary.id[:8], "--json")["snapshots"]
    assert [snapshot["name"] for snapshot in made] == ["embeddings", "tokens"]
    failed = run("status", "--json")["failures"][0]["id"]
    assert "Why its build failed\nValueError: bad image\n  in 0413.png\n" in run("show", failed)
