"""Dynamo's KV router, its `SelectionService`, as a gateway to simulated engines.

In production the engines tell Dynamo exactly what their caches hold. The simulated engines publish nothing, so the
gateway follows each engine's cache and publishes the changes in vLLM's format. Only the choice of an engine is
Dynamo's, so the gateway's CPU time says nothing about Dynamo. Dynamo reads its settings from `DYN_ROUTER_*`.

This script runs in the peers' virtual environment, and so imports nothing of Fleet.
"""

import asyncio
import itertools
import json
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
import click
import msgpack
import uvloop
import zmq
import zmq.asyncio
from aiohttp import web
from dynamo.llm import SelectionService  # type: ignore[import-not-found]

# Dynamo weighs costs in blocks. So one id can stand for many tokens, which keeps the lists of ids short.
_IDS_PER_BLOCK = 32
# Dynamo's optional queue holds requests back by a share of this. It is vLLM's default, 8,192, in blocks of 512.
_BATCH_BLOCKS = 16
_SUBSCRIBE_SECONDS = 30


@dataclass(frozen=True)
class Prompt:
    """A prompt in the engines' blocks. The last block may be partly filled, and then no event names it."""

    block_hashes: list[int]
    token_ids: list[int]

    @classmethod
    def split(cls, text: str, block_bytes: int) -> "Prompt":
        block_hashes = []
        token_ids = []
        prefix_hash = 0
        for start in range(0, len(text), block_bytes):
            block = text[start : start + block_bytes]
            prefix_hash = hash((prefix_hash, block)) % 2**63
            block_hashes.append(prefix_hash)
            token_ids += [prefix_hash % 2**32] * max(1, _IDS_PER_BLOCK * len(block) // block_bytes)
        return cls(block_hashes, token_ids)


class CacheEvents:
    """A copy of one engine's LRU cache, which publishes the blocks that it stores and evicts."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._is_published: OrderedDict[int, bool] = OrderedDict()  # by block hash, the next to be evicted first
        self._batch_numbers = itertools.count()
        self._socket = zmq.asyncio.Context.instance().socket(zmq.XPUB)
        self._socket.bind("tcp://127.0.0.1:*")
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    async def wait_for_subscriber(self) -> None:
        await asyncio.wait_for(self._socket.recv(), _SUBSCRIBE_SECONDS)

    async def add(self, prompt: Prompt) -> None:
        events = [event for event in (self._store(prompt), self._evict()) if event]
        if events:
            number = next(self._batch_numbers).to_bytes(8, "big")
            await self._socket.send_multipart([b"", number, msgpack.packb([time.time(), events, 0])])

    def _store(self, prompt: Prompt) -> list[object] | None:
        hashes = prompt.block_hashes
        first = len(list(itertools.takewhile(self._is_published.__contains__, hashes)))
        end = len(prompt.token_ids) // _IDS_PER_BLOCK
        for depth in reversed(range(len(hashes))):  # A prompt's tail is evicted before its head.
            self._is_published[hashes[depth]] = depth < end
            self._is_published.move_to_end(hashes[depth])
        if first >= end:
            return None
        parent = hashes[first - 1] if first else None
        token_ids = prompt.token_ids[first * _IDS_PER_BLOCK : end * _IDS_PER_BLOCK]
        return ["BlockStored", hashes[first:end], parent, token_ids, _IDS_PER_BLOCK, None]

    def _evict(self) -> list[object] | None:
        removed = []
        while len(self._is_published) > self._capacity:
            block_hash, was_published = self._is_published.popitem(last=False)
            if was_published:
                removed.append(block_hash)
        return ["BlockRemoved", removed] if removed else None


class DynamoGateway:
    """Relays each completion to the engine that Dynamo selects, and tells Dynamo of its first token and its end."""

    def __init__(self, session: aiohttp.ClientSession, model: str, block_bytes: int) -> None:
        self._session = session
        self._model = model
        self._block_bytes = block_bytes
        self._router = SelectionService(indexer_threads=1)
        self._engines: list[tuple[str, CacheEvents]] = []
        self._request_numbers = itertools.count()

    async def add_engine(self, url: str, cache_blocks: int) -> None:
        events = CacheEvents(cache_blocks)
        worker = {
            "worker_id": len(self._engines),
            "model_name": self._model,
            "endpoint": url,
            "kv_events_endpoint": events.endpoint,
            "block_size": _IDS_PER_BLOCK,
            "max_num_batched_tokens": _BATCH_BLOCKS * _IDS_PER_BLOCK,
        }
        self._engines.append((url, events))
        await self._router.upsert_worker(worker)
        await events.wait_for_subscriber()

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        prompt = Prompt.split(json.loads(body)["prompt"], self._block_bytes)
        selection_id = str(next(self._request_numbers))
        selection = await self._router.select_and_reserve(
            {"selection_id": selection_id, "model_name": self._model, "token_ids": prompt.token_ids}
        )
        url, events = self._engines[selection["worker_id"]]
        try:
            await events.add(prompt)
            async with self._session.post(url + request.path, data=aiohttp.BytesPayload(body)) as upstream:
                reply = web.StreamResponse(status=upstream.status, headers={"content-type": upstream.content_type})
                await reply.prepare(request)
                await reply.write(await upstream.content.readany())
                await self._router.prefill_complete(selection_id)
                async for data in upstream.content.iter_any():
                    await reply.write(data)
        finally:
            await self._router.free_reservation(selection_id)
        return reply


async def _serve(urls: Sequence[str], port: int, model: str, block_bytes: int, cache_blocks: int) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        gateway = DynamoGateway(session, model, block_bytes)
        for url in urls:
            await gateway.add_engine(url, cache_blocks)
        app = web.Application(client_max_size=2**27)
        app.router.add_post("/v1/completions", gateway.complete)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        await asyncio.Future()  # until SIGTERM


@click.command()
@click.argument("urls", nargs=-1, required=True)
@click.option("--port", type=int, required=True)
@click.option("--model", required=True)
@click.option("--block-bytes", type=int, required=True, help="The text in one block of an engine's cache.")
@click.option("--cache-blocks", type=int, required=True, help="The size of an engine's cache.")
def main(urls: Sequence[str], port: int, model: str, block_bytes: int, cache_blocks: int) -> None:
    uvloop.run(_serve(urls, port, model, block_bytes, cache_blocks))


if __name__ == "__main__":
    main()
