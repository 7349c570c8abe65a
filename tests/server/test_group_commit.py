"""Which mutations share a commit. Calls trickle in here as they do from gRPC."""

import asyncio

import pytest

from snapreg_server.store import runs, writer
from snapreg_server.store.dialects import dialect_for
from snapreg_server.store.session import Clock
from tests.support.maintenance import succeeds


@pytest.fixture
def commits(tmp_path, monkeypatch):
    """Gives the size of each commit after a first of `together`, as ten more arrive one by one."""
    monkeypatch.setattr(writer, "_GATHER_SECONDS", 60)
    succeeds("migrate", tmp_path / "snapreg.db")

    async def run(together, urgent):
        queue = writer.Writer(dialect_for(str(tmp_path / "snapreg.db")), Clock(), lambda _: None)
        statuses = []  # each transaction reads its own

        def mutation(tx):
            runs.add(tx, [f"run{len(statuses)}"])
            statuses.append(tx.status)

        def submit(urgent=False):
            return queue.submit(mutation, urgent=urgent, heavy=False)

        await asyncio.gather(*(submit() for _ in range(together)))
        later = []
        for number in range(10):
            later.append(submit(urgent=number == urgent))
            for _ in range(3):
                await asyncio.sleep(0)
        await asyncio.gather(*later)
        await queue.close()
        transactions = [id(status) for status in statuses[together:]]
        return [transactions.count(each) for each in dict.fromkeys(transactions)]

    return lambda together, urgent=None: asyncio.run(run(together, urgent))


def test_calls_that_keep_arriving_share_a_commit(commits):
    assert commits(together=2) == [10]


def test_a_lone_writer_does_not_wait_for_others(commits):
    assert commits(together=1)[0] == 1


def test_a_heartbeat_does_not_wait_for_others(commits):
    assert commits(together=2, urgent=3)[0] == 4
