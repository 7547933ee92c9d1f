"""What a new router takes over from the last one's file, and what it must not."""

import asyncio
import os
import time

import pytest

from coordinator.core.routing_store import RoutingStore
from coordinator.routing.index.prefix_index import ANNOUNCED
from ipc.routing_key import RoutingKey
from ipc.rundir import ROUTING_FILE, RunDir
from tests.support.router import Rig, prompt, text, worker, workers


def save(rig, directory):
    asyncio.run(RoutingStore(rig.router, RunDir(directory)).save())
    return directory / ROUTING_FILE


def successor(members, directory):
    rig = Rig(members)
    RoutingStore(rig.router, RunDir(directory)).restore()
    return rig


@pytest.mark.parametrize("count", [4, 64])
def test_conversations_find_their_workers_after_a_restart(tmp_path, count):
    rig = Rig(count)
    homes = {name: rig.serve(prompt(text(name, 3000))).worker for name in range(300)}
    save(rig, tmp_path)
    rig = successor(count, tmp_path)
    for name in reversed(homes):
        answer = rig.serve(prompt(text(name, 3000), text("more", 500)))
        assert (answer.worker, answer.cached_tokens) == (homes[name], 3001)


def test_speeds_and_cache_sizes_carry_over(tmp_path):
    rig = Rig(2)
    for number in range(80):
        answer = rig.select(prompt(text(number % 20, 1000)), exclude=(f"w{number % 2}",))
        rig.wait(1 + 2 * (answer.worker == "w0"))
        rig.first_token(answer)
        rig.finish(answer, prompt_tokens=1000, cached_tokens=0)
    save(rig, tmp_path)
    after = successor(2, tmp_path)
    for name in ("w0", "w1"):
        learnt = rig.router.worker_stats(name, rig.now)
        assert learnt["cache_tokens"] and learnt["prefill_tokens_per_second"]
        assert after.router.worker_stats(name, rig.now) == learnt


@pytest.mark.parametrize("change", [{"incarnation": 1}, {"spawn_serial": 1}, {"url": "http://elsewhere"}])
def test_the_index_of_a_worker_that_has_restarted_is_left_out(tmp_path, change):
    rig = Rig(2)
    for name in range(2):
        rig.serve(prompt(text(name, 1000)))
    save(rig, tmp_path)
    rig = successor([worker("w0", **change), worker("w1")], tmp_path)
    assert (rig.stat("index_entries", "w0"), rig.stat("index_entries", "w1") > 0) == (0, True)


def test_announced_blocks_come_back_as_blocks_that_age(tmp_path):
    rig, key = Rig(1), RoutingKey(32, [1, 2], None, 16)
    rig.router.prefix_index("w0").add(key.block_hashes, ANNOUNCED)
    save(rig, tmp_path)
    rig = successor(1, tmp_path)
    index = rig.router.prefix_index("w0")
    assert index.depth(key.block_hashes, index.tokens_written + 1) == 0
    assert rig.serve(key).cached_tokens == 32


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


def from_another_fleet(path):
    (other := path.parent / "other").mkdir()
    rig = Rig(1)
    rig.serve(prompt(text("a", 1000)))
    save(rig, other).replace(path)


FAULTS = {
    "empty": (lambda path: path.write_bytes(b""), "damaged"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:-1]), "damaged"),
    "one bit": (flip_a_bit, "damaged"),
    "another fleet's": (from_another_fleet, "another fleet"),
    "old": (lambda path: os.utime(path, (0, time.time() - 100)), "engines may have restarted"),
    "a folder": (lambda path: (path.unlink(), path.mkdir()), "directory"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_unusable_file_is_ignored_with_one_line(tmp_path, caplog, fault):
    spoil, cause = FAULTS[fault]
    rig = Rig(1)
    rig.serve(prompt(text("a", 1000)))
    spoil(save(rig, tmp_path))
    assert successor(1, tmp_path).stat("index_entries") == 0
    (line,) = caplog.messages
    assert cause in line


def test_an_idle_coordinator_keeps_its_file_current_without_writing_it(tmp_path):
    rig = Rig(1)
    rig.serve(prompt(text("a", 1000)))
    store, path = RoutingStore(rig.router, RunDir(tmp_path)), tmp_path / ROUTING_FILE
    asyncio.run(store.save())
    inode = path.stat().st_ino
    os.utime(path, (0, 0))
    asyncio.run(store.save())
    assert path.stat().st_ino == inode and successor(1, tmp_path).stat("index_entries")


def test_selections_and_changes_of_workers_go_on_during_a_save(tmp_path):
    rig = Rig(2)
    for number in range(400):
        rig.serve(RoutingKey(1024, list(range(64 * number, 64 * number + 64))))

    async def serve_meanwhile():
        saving = asyncio.create_task(RoutingStore(rig.router, RunDir(tmp_path)).save())
        for number in range(10):
            await asyncio.sleep(0)
            rig.serve(prompt(text(number, 1000)))
            rig.set_workers(*workers(2 + number % 2))
        assert not (tmp_path / ROUTING_FILE).exists()
        await saving

    asyncio.run(serve_meanwhile())
    after = successor(2, tmp_path)
    assert after.stat("index_entries", "w0") + after.stat("index_entries", "w1") >= 400 * 64


def test_saves_that_fail_are_tried_ever_more_rarely_and_logged_once(tmp_path, monkeypatch, caplog):
    pauses = []

    async def sleep(seconds):
        if seconds:
            pauses.append(seconds)
        if len(pauses) == 6:
            raise asyncio.CancelledError

    monkeypatch.setattr(asyncio, "sleep", sleep)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(RoutingStore(Rig(1).router, RunDir(tmp_path / "missing"))._save_forever())
    assert (pauses, len(caplog.messages)) == ([1, 2, 4, 8, 15, 15], 1)
