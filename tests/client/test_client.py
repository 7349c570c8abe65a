"""The blocking client: types, errors, threads and claims."""

import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import snapreg
from snapreg.files import collection
from tests.support.calls import done, record
from tests.support.processes import eventually, free_port

pytestmark = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def test_a_message_of_the_wrong_type_is_a_type_error(registry):
    handle = snapreg.ResourceHandleProto(name="w")
    for call in (
        lambda: registry.register(handle),
        lambda: registry.register({"graph_hash": "h"}),
        lambda: registry.register(record("h"), metadata=handle),
        lambda: registry.register(record("h"), features={"f": handle}),
        lambda: registry.register(record("h"), url="misspelt"),
        lambda: registry.put_handles([record("h")]),
        lambda: registry.report_memory([handle]),
        lambda: registry.report_memory(handle),
        lambda: registry.lookup_many("one"),
    ):
        with pytest.raises(TypeError):
            call()
    assert list(registry.list_runs()) == []


def test_with_no_server_the_error_says_where_and_what_to_do(database):
    address = f"127.0.0.1:{free_port()}"
    with (
        snapreg.Client(address, timeout=0.2) as client,
        pytest.raises(snapreg.Unavailable) as error,
    ):
        client.lookup("h")
    assert address in str(error.value) and "snapreg-server serve" in str(error.value)


@pytest.mark.parametrize(
    "address", ["host", "host:port", "http://host:1", "host:99999", "a:1,,b:2"]
)
def test_a_malformed_address_is_refused_at_once(database, address):
    with pytest.raises(snapreg.InvalidArgument, match="HOST:PORT"):
        snapreg.Client(address)


def test_settings_come_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("SNAPREG_ADDRESS", f" 127.0.0.1:{free_port()}, {server.address}\r\n")
    monkeypatch.setenv("SNAPREG_RUN_ID", "from/env\r\n")
    with snapreg.Client() as client:
        assert client.register(record("h")).run_id == "from/env"


def test_a_proxy_in_the_environment_does_not_catch_loopback(server, job):
    proxy = f"http://127.0.0.1:{free_port()}"
    code = "import snapreg, sys; print(snapreg.Client(sys.argv[1], timeout=5).lookup('h'))"
    variables = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], proxy)
    assert job(code, server.address, no_proxy="", **variables).finish() == ["None"]


def test_importing_it_loads_nothing_heavy(database):
    heavy = "{'tensorflow', 'sqlalchemy', 'snapreg_server', 'fsspec', 'rich', 'click', 'tqdm'}"
    code = f"import snapreg, snapreg.aio, sys; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_keys_and_datasets_are_loaded_at_first_use(database):
    code = """
import snapreg, sys
print([name in sys.modules for name in ("snapreg._keys.walk", "snapreg._datasets.getting")])
print("rows" in dir(snapreg), snapreg.rows.__name__, hasattr(snapreg, "rowz"))
"""
    said = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert said.splitlines() == ["[False, False]", "True rows False"]


def test_leaving_a_claim_without_finalizing_aborts_it(registry):
    with pytest.raises(ZeroDivisionError), registry.claim("h"):
        raise ZeroDivisionError("NUL \0, a lone \udc80, and too much: " + "é" * 2000)
    with registry.claim("h", timeout=0) as claim:
        assert claim.granted
    left, failed = registry.list_snapshots(state=snapreg.ABANDONED)
    assert left.reason == "left without finalizing"
    assert failed.reason.startswith("ZeroDivisionError: NUL")


def test_an_error_with_no_message_gives_its_name_as_the_reason(registry):
    with pytest.raises(KeyboardInterrupt), registry.claim("h"):
        raise KeyboardInterrupt
    assert [snapshot.reason for snapshot in registry.list_snapshots()] == ["KeyboardInterrupt"]


def test_a_wait_that_runs_out_names_the_holder(server, registry):
    with server.client(run_id="writer").claim("h") as held:
        held.report_progress(3, total=9)
        eventually(
            lambda: registry.get_snapshot(held.snapshot.id).snapshot.writer.progress.elements
        )
        seen = []
        with pytest.raises(snapreg.Busy, match="run 'writer'") as error:
            registry.claim("h", timeout=0.2, on_wait=seen.append)
    assert pickle.loads(pickle.dumps(error.value)).holder.id == held.snapshot.id
    assert seen[0].writer.progress.total_elements == 9


def test_a_nested_claim_raises_but_another_thread_waits(server, registry):
    with ThreadPoolExecutor() as pool, registry.claim("h") as claim:
        with pytest.raises(snapreg.Misuse, match="itself"):
            registry.claim("h")
        other = pool.submit(registry.claim, "h")
        eventually(server.running.registry.signals.waiters)
        claim.finalize(num_elements=1)
    assert (other.result().granted, other.result().snapshot.id) == (False, claim.snapshot.id)
    assert len(registry.get_run().executions) == 1


def test_a_claim_that_ends_a_duplicate_gets_the_winner(registry):
    with registry.claim("h") as claim:
        winner = registry.register(done("h"))
        assert claim.finalize().id == claim.snapshot.id == winner.id


def test_a_writer_learns_that_its_claim_is_gone(server):
    registry = server.client(lease_ttl=1)
    with registry.claim("h") as claim:
        registry.abort(claim.snapshot.id, "wrong settings")
        eventually(lambda: claim.lost)
        with pytest.raises(snapreg.LeaseLost):
            claim.report_progress(1)
        with pytest.raises(snapreg.LeaseLost, match="wrong settings"):
            claim.finalize()


def test_an_abort_that_misses_the_server_is_carried_by_heartbeats(server, registry):
    with registry.claim("h"):
        server.stop()
    server.start()
    assert server.client().claim("h", timeout=20).granted  # well inside the 30 s lease


def test_finalize_outlasts_an_outage_longer_than_the_timeout(server):
    with server.client(timeout=0.5).claim("h") as claim:
        server.stop()
        restart = threading.Timer(1.5, server.start)
        restart.start()
        assert claim.finalize().state == snapreg.FINALIZED
        restart.join()


def test_an_ended_execution_is_replaced_and_pins_again(server, registry, calls):
    snapshot = registry.register(done("h"))
    registry.reuse("h")
    (first,) = registry.get_run().executions
    calls.EndExecution(execution_id=first.id)
    assert registry.claim("other").granted
    (pinner,) = eventually(lambda: registry.get_snapshot(snapshot.id).pinned_by)
    assert pinner.id != first.id


def test_closing_releases_everything_and_ends_waits(server, registry):
    server.client().claim("taken")
    registry.claim("h")
    with ThreadPoolExecutor() as pool:
        wait = pool.submit(registry.claim, "taken")
        eventually(server.running.registry.signals.waiters)
        registry.close()
    with pytest.raises(snapreg.Misuse, match="closed"):
        wait.result()
    assert server.client().claim("h", timeout=0).granted


def test_copies_share_the_run_and_one_execution_of_their_own(registry):
    def writing():
        return [s.record.graph_hash for s in registry.list_snapshots(state="writing")]

    registry.claim("mine")
    copies = [pickle.loads(pickle.dumps(registry)) for _ in range(3)]
    for index, copy in enumerate(copies):
        copy.claim(f"copy{index}")
    assert len(registry.get_run("job").executions) == 2
    copies[0].close()
    assert writing() == ["copy2", "copy1", "mine"]
    copies[1].close(), copies[2].close()
    assert writing() == ["mine"]
    assert (
        registry.get_run("job").executions[0].state == snapreg.ExecutionState.EXECUTION_STATE_ENDED
    )


def test_each_copy_keeps_its_own_pins(registry, tmp_path):
    first, second = (pickle.loads(pickle.dumps(registry)) for _ in range(2))
    directories = [copy.materialize("both", tmp_path, write_part) for copy in (first, second)]
    gone = first.materialize("first alone", tmp_path, write_part)
    first.close()
    collection.collect(registry, collection.plan(registry, tmp_path, max_size=0))
    assert Path(directories[1], "part").exists() and not Path(gone).exists()
    assert second.lookup("both")
    with pytest.raises(snapreg.Misuse, match="closed"):
        first.lookup("both")
    second.close()


def write_part(directory):
    Path(directory, "part").write_text("data")


def test_a_directory_is_a_string_that_knows_its_snapshot_and_drops_its_pin(registry, tmp_path):
    def pinned():
        return [snapshot.id for snapshot in registry.list_snapshots(pinned=True)]

    built, reused = (registry.materialize("key", tmp_path, write_part) for _ in range(2))
    assert isinstance(built, str) and built == reused == built.snapshot.uri
    assert reused.snapshot.state == snapreg.FINALIZED
    copy = pickle.loads(pickle.dumps(built))
    assert (copy, copy.snapshot) == (built, built.snapshot)
    copy.release(), built.release(), built.release()
    assert pinned() == [built.snapshot.id]
    reused.release()
    assert pinned() == []
    assert registry.materialize("key", tmp_path, write_part) == built and pinned()


def test_a_release_that_missed_the_server_does_not_undo_a_later_pin(server, tmp_path):
    registry = server.client(lease_ttl=600)
    directory = registry.materialize("key", tmp_path, write_part)
    server.stop()
    directory.release()
    server.start()
    registry.materialize("key", tmp_path, write_part)
    with registry.claim("other"):
        pass  # leaving it sends all that is still to be sent
    assert registry.get_snapshot(directory.snapshot.id).pinned_by


@pytest.mark.parametrize("finalizes", [True, False])
def test_a_lost_key_can_be_claimed_again(server, finalizes):
    registry = server.client(lease_ttl=600)
    claim = registry.claim("h")
    registry.abort(claim.snapshot.id)
    if finalizes:
        with pytest.raises(snapreg.LeaseLost, match="again"):
            claim.finalize()
    assert registry.claim("h").granted and claim.lost


def test_clients_share_one_thread_and_dropped_ones_keep_only_what_is_held(server, registry, job):
    code = """
        import sys, threading, time, snapreg
        for number in range(20):
            with snapreg.Client(sys.argv[1], run_id="many", lease_ttl=3).claim(f"k{number}") as c:
                if number == 0:
                    c.finalize()
        del c
        print("dropped"), input()
        print(min(time.sleep(0.05) or threading.active_count() for _ in range(20)))
    """

    def live():
        states = [execution.state for execution in registry.get_run("many").executions]
        return states.count(snapreg.ExecutionState.EXECUTION_STATE_LIVE)

    many = job(code, server.address)
    assert many.hear() == "dropped"
    eventually(lambda: live() == 1)
    assert len(list(registry.list_snapshots(pinned=True))) == 1
    many.say()
    assert many.finish() == ["2"]


def test_errors_fall_under_four_bases(database):
    bases = snapreg.UsageError, snapreg.RegistryError, snapreg.TransientError, snapreg.DataError
    kinds = [kind for kind in vars(snapreg.errors).values() if isinstance(kind, type)]
    kinds = {kind for kind in kinds if issubclass(kind, snapreg.Error)} - {snapreg.Error, *bases}
    for kind in kinds:
        assert sum(issubclass(kind, base) for base in bases) == 1
        assert snapreg.errors.for_reason(kind.reason) is kind
    assert snapreg.Overloaded in kinds and snapreg.errors.for_reason("NEW") is snapreg.Error
