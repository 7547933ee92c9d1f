"""The store's promises. `TestStore` also runs on PostgreSQL; the other tests are about the SQLite file."""

import asyncio
import contextlib
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from frontends.api.errors import ApiError
from frontends.store.database import StoreError
from frontends.store.store import LEASE_SECONDS, Record, open_store
from ipc.database import schema, thread
from ipc.settings.store import StoreSettings
from tests.support.fleet import FLEETCTL

pytestmark = pytest.mark.anyio
DAY = 86400


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Stores:
    """Opens one store as often as there would be frontends, on a clock that the test moves."""

    def __init__(self, url, directory):
        self.url, self.directory, self.now, self.opened = url, directory, 1_800_000_000.0, []
        self.file = directory / "store.sqlite"

    def open(self, **settings):
        self.opened.append(open_store(StoreSettings(url=self.url, **settings), str(self.directory), lambda: self.now))
        return self.opened[-1]

    async def close(self):
        for store in self.opened:
            await store.close()

    async def sql(self, statement):
        return await self.open(retention_days=36500)._database.transact(lambda sql: sql(statement), write=True)

    async def rows(self):
        return [name for (name,) in await self.sql("SELECT id FROM fleet_records ORDER BY serial")]


@pytest.fixture
async def stores(new_store_url, tmp_path):
    stores = Stores(new_store_url(), tmp_path / "state")
    yield stores
    await stores.close()


def response(name, parent=None, size=0, tenant="a"):
    return Record("response", tenant, name, b'{"v":1}', input=b"[]" + b" " * size, parent=parent and parent.serial)


async def conversation(store, *names, size=0):
    turns = []
    for name in names:
        turns.append(await store.add(response(name, turns[-1] if turns else None, size)))
    return turns


WRITER = """
import asyncio, itertools, sys
from frontends.store.store import Record, open_store
from ipc.settings.store import StoreSettings
from tests.support.fleet import FLEETCTL

async def main():
    store = open_store(StoreSettings(url=sys.argv[1] or None), sys.argv[2])
    print("waiting", flush=True)
    sys.stdin.readline()
    for number in itertools.count():
        await store.add(Record("response", "a", f"{sys.argv[3]}-{number}", b"{}", input=bytes(5000)))
        print(f"{sys.argv[3]}-{number}", flush=True)

asyncio.run(main())
"""


class TestStore:
    async def test_a_file_is_read_from_any_frontend_and_goes_with_its_record(self, stores):
        first, second, file = stores.open(), stores.open(), random.Random(0).randbytes(2**21 + 5)
        video = await first.add(Record("video", "a", "v", b"{}"), running=True)
        assert await second.open_file(video) is None
        assert await first.finish(video, b"{}", file)
        await second.sweep()
        size, parts = await second.open_file(video)
        assert (size, b"".join([part async for part in parts])) == (len(file), file)
        _, parts = await second.open_file(video)
        await anext(parts)
        await first.delete(video)
        with pytest.raises(ApiError, match="deleted"):
            await anext(parts)
        assert await stores.rows() == []

    async def test_a_file_counts_towards_the_size_bound(self, stores):
        store = stores.open(max_bytes=10_000)
        for name in ("old", "new"):
            stores.now += 1
            await store.finish(await store.add(Record("video", "a", name, b"{}"), running=True), b"{}", bytes(6000))
        await store.sweep()
        assert [video.id for video in await store.page("video", "a", None, 10, True)] == ["new"]
        assert len(await stores.rows()) == 2
        with pytest.raises(ApiError, match="in a store that holds 10000"):
            await store.finish(await store.add(Record("video", "a", "big", b"{}"), running=True), b"{}", bytes(10_000))

    async def test_no_late_write_changes_a_job_that_has_ended_or_brings_back_a_deleted_one(self, stores):
        store = stores.open()
        ended, deleted = [await store.add(Record("video", "a", name, b"{}"), running=True) for name in ("e", "d")]
        assert await store.update_running(ended, b"1") and await store.finish(ended, b"2")
        await store.delete(deleted)
        for job in (ended, deleted):
            await store.abandon(job)
            assert not await store.take_over(job)
            assert not await store.update_running(job, b"3")
            assert not await store.finish(job, b"4", b"file")
        assert await stores.rows() == ["e"] and (await store.get("video", "a", "e")).body == b"2"

    async def test_one_frontend_takes_over_a_job_whose_lease_has_run_out(self, stores):
        frontends = [stores.open() for _ in range(3)]
        job = await frontends[0].add(Record("video", "a", "v", b"{}"), running=True)
        assert not await frontends[1].take_over(job)
        stores.now += LEASE_SECONDS + 1
        assert sorted(await asyncio.gather(*(each.take_over(job) for each in frontends))) == [False, False, True]

    async def test_a_record_is_seen_by_every_frontend_and_only_by_its_tenant(self, stores):
        job = Record("video", "it's 100% ?", "v1", "é\0".encode(), worker="w", worker_job="x/y", input=b"\xff")
        added = await stores.open().add(job)
        other = stores.open()
        assert await other.get("video", job.tenant, "v1", with_input=True) == added == replace(job, serial=added.serial)
        assert await other.get("video", "b", "v1") is None
        assert await other.get("response", job.tenant, "v1") is None
        assert await other.get("video", job.tenant, "v1\0' OR 1=1") is None

    async def test_an_id_is_taken_only_within_its_tenant(self, stores):
        store = stores.open()
        assert await store.add(response("r"))
        assert await store.add(response("r")) is None
        assert await store.add(response("r", tenant="b"))

    async def test_a_job_whose_id_its_worker_gives_out_again_is_forgotten(self, stores):
        store = stores.open()
        for tenant, worker in [("a", "w1"), ("b", "w2"), ("c", "w1")]:
            await store.add(Record("video", tenant, "v1", b"{}", worker, "v1"))
        assert [tenant for tenant in "abc" if await store.get("video", tenant, "v1")] == ["b", "c"]

    async def test_pages_go_both_ways(self, stores):
        store = stores.open()
        records = [await store.add(response(name)) for name in "abcd"]
        await store.add(response("e", tenant="b"))
        assert [r.id for r in await store.page("response", "a", None, 3, False)] == ["d", "c", "b"]
        assert [r.id for r in await store.page("response", "a", records[1], 3, False)] == ["a"]
        assert [r.id for r in await store.page("response", "a", records[1], 3, True)] == ["c", "d"]

    async def test_exactly_one_frontend_ends_a_running_record(self, stores):
        frontends = [stores.open() for _ in range(4)]
        for number in range(10):
            record = await frontends[0].add(response(f"r{number}"), running=True)
            won = await asyncio.gather(*(store.finish(record, b"%d" % n) for n, store in enumerate(frontends)))
            stored = await frontends[0].get("response", "a", record.id)
            assert (won.count(True), stored.body, stored.running) == (1, b"%d" % won.index(True), False)

    async def test_late_writes_bring_nothing_back_and_miss_a_newer_record_of_the_same_id(self, stores):
        store = stores.open()
        old = await store.add(response("r"), running=True)
        await stores.open().delete(old)
        assert not await store.finish(old, b"late")
        assert await store.get("response", "a", "r") is None
        await store.add(response("r"), running=True)
        assert not await store.update(old, b"late")
        assert not await store.finish(old, b"late")
        assert await store.still_running([old.serial], renew=True) == set()

    async def test_a_lease_runs_out_unless_it_is_renewed(self, stores):
        store = stores.open()
        kept, dropped = [await store.add(response(name), running=True) for name in ("kept", "dropped")]
        stores.now += LEASE_SECONDS - 1
        assert await store.still_running([kept.serial], renew=True) == {kept.serial}
        assert await store.still_running([dropped.serial], renew=False) == {dropped.serial}
        stores.now += 2
        assert not (await store.get("response", "a", "kept")).abandoned
        assert (await store.get("response", "a", "dropped")).abandoned

    async def test_a_deleted_turn_lasts_only_as_context_of_later_ones(self, stores):
        store = stores.open()
        first, second, third = await conversation(store, "r1", "r2", "r3")
        branch = await store.add(response("branch", first))
        await store.delete(first)
        await store.delete(second)
        assert await store.get("response", "a", "r1") is None
        assert await store.lineage(second) == []
        assert await store.add(response("late", second)) is None
        assert not await store.update(first, b"late")
        assert [turn.id for turn in await store.lineage(third)] == ["r1", "r2", "r3"]
        await store.delete(third)
        assert await stores.rows() == ["r1", "branch"]
        await store.delete(branch)
        assert await stores.rows() == []

    async def test_continuing_and_deleting_side_by_side_leaves_whole_conversations(self, stores):
        writer, deleter = stores.open(), stores.open()
        for number in range(40):
            parent = await writer.add(response(f"p{number}"))
            child, _ = await asyncio.gather(writer.add(response(f"c{number}", parent)), deleter.delete(parent))
            assert await writer.get("response", "a", parent.id) is None
            if child:
                assert [turn.id for turn in await writer.lineage(child)] == [parent.id, child.id]
                await writer.delete(child)
        await writer.sweep()
        assert await stores.rows() == []

    async def test_old_records_expire_but_a_live_conversation_keeps_its_start(self, stores):
        store = stores.open(retention_days=2)
        first, _ = await store.add(response("r1")), await store.add(response("alone"))
        stores.now += 1.5 * DAY
        second = await store.add(response("r2", first))
        stores.now += DAY
        assert await store.get("response", "a", "r1") is None
        await store.sweep()
        assert await stores.rows() == ["r1", "r2"]
        assert len(await store.lineage(second)) == 2
        stores.now += 2 * DAY
        await store.sweep()
        assert await stores.rows() == []

    async def test_the_size_bound_holds_by_itself_and_spares_running_records(self, stores):
        store = stores.open(max_bytes=100_000)
        running = await store.add(response("running"), running=True)
        for number in range(15):
            stores.now += 0.01
            await conversation(store, f"r{number}a", f"r{number}b", size=10_000)
        async with asyncio.timeout(20):
            while (await stores.sql("SELECT SUM(size) FROM fleet_records"))[0][0] > 100_000:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        rows = await stores.rows()
        assert rows[0] == "running"
        assert rows[-6:] == ["r12a", "r12b", "r13a", "r13b", "r14a", "r14b"]
        assert await store.finish(running, b"{}")
        with pytest.raises(ApiError, match="holds 100000"):
            await store.add(response("huge", size=100_000))

    async def test_frontends_that_open_it_at_once_and_are_killed_lose_no_acknowledged_write(self, stores):
        def write_and_kill():
            command = [sys.executable, "-c", WRITER, stores.url or "", str(stores.directory)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            with contextlib.ExitStack() as stack:
                writers = [stack.enter_context(subprocess.Popen([*command, f"w{n}"], **pipes)) for n in range(4)]
                for writer in writers:
                    stack.callback(writer.kill)
                    assert writer.stdout.readline() == "waiting\n"
                for writer in writers:
                    print(file=writer.stdin, flush=True)
                acknowledged = []
                for writer in writers:
                    acknowledged += [writer.stdout.readline().strip() for _ in range(10)]
                    writer.kill()
                    acknowledged += writer.stdout.read().split()
                return acknowledged

        assert set(await asyncio.to_thread(write_and_kill)) <= set(await stores.rows())

    async def test_a_migration_runs_once_and_an_older_release_then_refuses_the_store(self, stores, monkeypatch):
        await stores.open().add(response("r"))
        with monkeypatch.context() as patch:
            patch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, ["ALTER TABLE fleet_records ADD note {bytes}"]))
            assert all(await asyncio.gather(*(stores.open().get("response", "a", "r") for _ in range(6))))
            assert await stores.sql("SELECT note FROM fleet_records") == [(None,)]
        with pytest.raises(StoreError, match="from a newer release"):
            await stores.open().get("response", "a", "r")

    async def test_a_failed_migration_changes_nothing(self, stores, monkeypatch):
        await stores.open().add(response("r"))
        with monkeypatch.context() as patch:
            patch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, ["DELETE FROM fleet_records", "NOT SQL"]))
            with pytest.raises(StoreError):
                await stores.open().get("response", "a", "r")
        assert await stores.rows() == ["r"]


@pytest.mark.parametrize("url", ["mysql://u:hunter2@host/db", "postgresql://u:a@hunter2@host/db"])
def test_a_url_that_cannot_work_is_refused_at_start_without_its_password(url):
    result = subprocess.run([FLEETCTL, "check", "--store", url], capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "the URL" in result.stderr
    assert "hunter2" not in result.stdout + result.stderr


async def test_an_unused_store_costs_no_file_and_no_thread(stores):
    threads = set(threading.enumerate())
    await stores.open().close()
    assert not stores.directory.exists()
    assert set(threading.enumerate()) <= threads


async def test_its_files_are_private_and_keep_no_deleted_text(stores):
    store = stores.open()
    record = await store.add(Record("response", "a", "r", b"a secret" * 1000))
    assert {path.stat().st_mode & 0o777 for path in stores.directory.iterdir()} == {0o600}
    assert stores.directory.stat().st_mode & 0o777 == 0o700
    await store.delete(record)
    await store.close()
    assert not any(b"a secret" in path.read_bytes() for path in stores.directory.iterdir())


async def test_a_store_of_format_1_still_opens(stores):
    stores.directory.mkdir()
    with contextlib.closing(sqlite3.connect(stores.file)) as database:
        database.executescript((Path(__file__).parent / "data/store-v1.sql").read_text())
    store = stores.open()
    turns = await store.lineage(await store.get("response", "alice", "resp_2"))
    assert [turn.read_input()[0]["content"][0]["text"] for turn in turns] == ["Hello", "And again"]
    assert await store.get("response", "alice", "resp_1") is None
    assert (await store.get("video", "alice", "video_1")).worker == "videos-0"
    assert (await store.add(response("resp_3", turns[-1], tenant="alice"))).serial == 4


@pytest.mark.parametrize("start", [0, 4096], ids=["header", "pages"])
async def test_a_damaged_file_gives_a_clear_error_until_it_is_moved_away(stores, start):
    store = stores.open()
    await conversation(store, "r1", "r2", size=20_000)
    await store.close()
    with stores.file.open("r+b") as file:
        file.seek(start)
        file.write(random.Random(1).randbytes(stores.file.stat().st_size - start))
    store = stores.open()
    with pytest.raises(StoreError, match="is damaged"):
        await store.get("response", "a", "r2")
    shutil.rmtree(stores.directory)
    assert await store.add(response("r3"))


async def test_frontends_follow_when_the_files_are_removed_under_them(stores):
    first, second = stores.open(), stores.open()
    await first.add(response("old"))
    await second.sweep()
    await first.sweep()
    shutil.rmtree(stores.directory)
    await first.add(response("r1"))
    await second.add(response("r2"))
    assert await stores.rows() == ["r1", "r2"]


async def test_a_full_database_refuses_writes_and_keeps_what_it_has(stores):
    store = stores.open()
    await store.add(response("kept"))
    await store._database.transact(lambda sql: sql("PRAGMA max_page_count = 20"), write=False)
    with pytest.raises(StoreError, match="disk is full") as raised:
        await store.add(response("lost", size=200_000))
    assert raised.value.status == 507
    assert await stores.rows() == ["kept"]


async def test_a_state_directory_that_cannot_be_made_gives_a_clear_error(stores, caplog):
    stores.directory.write_text("a file")
    with pytest.raises(StoreError, match="cannot be opened"):
        await stores.open().add(response("r"))
    assert str(stores.file) in caplog.text


async def test_a_locked_store_neither_blocks_the_loop_nor_queues_without_bound(stores, monkeypatch):
    store = stores.open()
    await store.add(response("r"))
    await store.sweep()
    monkeypatch.setattr(thread, "DEADLINE_SECONDS", 0.3)
    monkeypatch.setattr(thread, "MAX_WAITING", 3)
    with contextlib.closing(sqlite3.connect(stores.file)) as other:
        other.execute("BEGIN IMMEDIATE")
        writes = asyncio.gather(*(store.add(response(f"r{n}")) for n in range(8)), return_exceptions=True)
        causes = {str(error).removeprefix("The store of responses and jobs ") for error in await writes}
    assert causes == {"did not answer in time.", "is too busy."}
    monkeypatch.undo()
    assert len(await stores.rows()) <= 2  # Only a write that had begun can still land.
