"""Rows among real processes, and short runs of the two campaigns."""

from tests.support import needs

needs.package("pyarrow")
from tests.rows import kills, limits


def test_readers_get_every_row_in_order_while_writers_are_killed(server, tmp_path):
    kills.one_round(server, str(tmp_path / "root"), seed=0)


def test_memory_stays_flat_when_the_rows_grow_tenfold(registry, tmp_path):
    limits.check_memory(registry, tmp_path / "root", 60_000)


def test_there_may_be_more_parts_than_open_files(registry, tmp_path):
    limits.in_new_process(limits.many_inputs, registry, tmp_path / "root", 100, 64)


def test_ranks_that_hold_different_rows_for_one_key_are_told(server, job, tmp_path):
    program = """
        import os, sys, snapreg
        try:
            snapreg.rows(lambda n: {"x": os.urandom(n)}, [int(sys.argv[2])], sys.argv[1])
            print("agreed")
        except snapreg.Diverged:
            print("diverged")
        input()
    """

    def rank(root, random_bytes, port="1234"):
        cluster = {"MASTER_ADDR": "localhost", "MASTER_PORT": port, "WORLD_SIZE": "2"}
        return job(
            program, tmp_path / root, random_bytes, SNAPREG_ADDRESS=server.address, **cluster
        )

    assert [rank(root, 8).hear() for root in "ab"] == ["agreed", "diverged"]
    assert rank("c", 8, port="4321").hear() == "agreed"  # another run
    assert [rank(root, 0).hear() for root in "ab"] == ["agreed", "agreed"]
