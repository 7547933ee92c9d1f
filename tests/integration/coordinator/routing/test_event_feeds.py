"""The service that reads cache events, over real sockets, from stand-ins for the engines' publishers."""

import asyncio
import contextlib
import socket

import aiohttp
import pytest
import uvloop
import zmq
import zmq.asyncio
from aiohttp import web

from coordinator.cache_events.service import CacheEvents
from ipc.rundir import RunDir
from ipc.workers import KvEventSource
from tests.support.router import MODEL, worker
from tests.unit.coordinator.routing.test_cache_events import (
    TOKENS,
    Tracked,
    batch,
    removed,
    stored,
    trtllm_removed,
    trtllm_stored,
)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


class Publisher:
    """vLLM's sockets. An `old` one replays with no topic frame."""

    def __init__(self, old=False):
        self.context, self.batches, self._topic = zmq.asyncio.Context(), [], [] if old else [b"kv"]
        self._live, self._replay = self.context.socket(zmq.XPUB), self.context.socket(zmq.ROUTER)
        live, replay = (
            f"tcp://127.0.0.1:{s.bind_to_random_port('tcp://127.0.0.1')}" for s in (self._live, self._replay)
        )
        self.source = {"endpoint": live, "replay_endpoint": replay, "topic": "kv"}
        self.task = asyncio.create_task(self._serve())

    async def subscribed(self):
        await asyncio.wait_for(self._live.recv(), 30)

    async def publish(self, *events, lost=False, payload=None):
        self.batches.append([len(self.batches).to_bytes(8, "big"), payload or batch(*events)])
        if not lost:
            await self._live.send_multipart([b"kv", *self.batches[-1]])

    async def _serve(self):
        while True:
            peer, _, start = await self._replay.recv_multipart()
            for frames in [*self.batches[int.from_bytes(start, "big") :], [b"\xff" * 8, b""]]:
                await self._replay.send_multipart([peer, b"", *self._topic, *frames])


@contextlib.asynccontextmanager
async def following(tmp_path, members, *publishers, tokenized=(MODEL,)):
    rig = Tracked()
    rig.set_workers(*members)
    async with aiohttp.ClientSession() as session:
        service = CacheEvents(rig.router, RunDir(tmp_path), lambda: rig.delivered.append("changed"), session)
        service.set_workers(members, tokenized)
        try:
            yield rig, service
        finally:
            service.close()
            for publisher in publishers:
                publisher.task.cancel()
                publisher.context.destroy(linger=0)


@pytest.mark.parametrize("old", [False, True])
def test_history_and_a_lost_batch_are_replayed(tmp_path, old):
    async def scenario():
        engine = Publisher(old)
        await engine.publish(stored([1], tokens=TOKENS[:16]), lost=True)
        members = [worker("w0", kv_events=KvEventSource(**engine.source))]
        async with following(tmp_path, members, engine) as (rig, service):
            await until(lambda: rig.cached() == 16)
            assert (service.token_blocks(), rig.delivered) == ({MODEL: 16}, ["changed"])
            await engine.subscribed()
            await engine.publish(stored([2, 3, 4], 1, TOKENS[16:]), lost=True)
            await engine.publish(removed([4]))
            await until(lambda: rig.cached() == 48)
            assert service.warnings() == []
            await engine.publish(payload=b"\xc1")
            await engine.publish(removed([3]))
            await until(lambda: rig.cached() == 32)
            assert "unreadable" in service.warnings()[0]

    uvloop.run(scenario())


def test_block_sizes_that_disagree_are_reported(tmp_path, caplog):
    async def scenario():
        engine = Publisher()
        await engine.publish(stored([1, 2], size=32), lost=True)
        silent = KvEventSource(endpoint=f"ipc://{tmp_path}/none", block_size=16)
        members = [
            worker("w0", kv_events=silent),
            worker("w1", kv_events=KvEventSource(**engine.source, block_size=16)),
        ]
        async with following(tmp_path, members, engine) as (_, service):
            await until(service.warnings)
            assert [warning[:23] for warning in service.warnings()] == ["w1: block size mismatch"] * 2

    uvloop.run(scenario())
    assert "block size mismatch" in caplog.text


@pytest.mark.parametrize(("tokenized", "cause"), [((), "no entry in `tokenizers`"), ((MODEL,), "cannot follow")])
def test_events_that_cannot_be_used_are_reported(tmp_path, tokenized, cause):
    async def scenario():
        members = [worker("w0", kv_events=KvEventSource(endpoint="no address"))]
        async with following(tmp_path, members, tokenized=tokenized) as (_, service):
            await until(service.warnings)
            assert (cause in service.warnings()[0], service.token_blocks()) == (True, {})

    uvloop.run(scenario())


def test_trtllm_is_polled_with_its_key(tmp_path):
    replies = [
        [trtllm_stored(0, None, (1, TOKENS[:16]), (2, TOKENS[16:32]), (3, TOKENS[32:48]), (4, TOKENS[48:63]))],
        [trtllm_removed(1, [3])],
    ]

    async def events(request):
        assert request.headers["authorization"] == "Bearer k"
        return web.json_response(replies.pop(0) if replies else [])

    async def scenario():
        app = web.Application()
        app.router.add_post("/kv_cache_events", events)
        runner, listener = web.AppRunner(app), socket.create_server(("127.0.0.1", 0))
        await runner.setup()
        await web.SockSite(runner, listener).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        members = [worker("w0", url=url, api_key="k", kv_events=KvEventSource(transport="trtllm"))]
        async with following(tmp_path, members) as (rig, service):
            await until(lambda: rig.cached() == 32)
            assert (service.token_blocks(), service.warnings()) == ({MODEL: 16}, [])
        await runner.cleanup()

    uvloop.run(scenario())
