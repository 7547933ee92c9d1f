"""The coordinator's own stalls are not blamed on engines."""

import asyncio
import time

import pytest

from coordinator.workers import client
from coordinator.workers.client import EngineClient, ProbeError, open_session
from coordinator.workers.health import Miss
from tests.support.coordinator_process import upstream
from tests.support.scripted_engine import HANG, Scripted


def probe_while_starved(url, timeout, seconds_per_turn):
    async def starve():
        while True:
            time.sleep(seconds_per_turn)  # noqa: ASYNC251
            await asyncio.sleep(0)

    async def run():
        async with open_session() as session:
            starving = asyncio.create_task(starve())
            try:
                return await EngineClient(session, upstream(url)).get("/health", timeout)
            finally:
                starving.cancel()

    return asyncio.run(run())


def test_an_engine_that_answers_passes_although_the_timeout_has_gone_by():
    with Scripted() as server:
        assert probe_while_starved(server.url, 0.2, 0.15)[0] == 200


def test_a_hung_engine_is_still_found():
    with Scripted({"/health": HANG}) as server, pytest.raises(ProbeError) as raised:
        probe_while_starved(server.url, 0.1, 0.02)
    assert raised.value.miss is Miss.SILENT


def test_a_connection_that_timed_out_during_a_stall_says_nothing_of_the_engine(monkeypatch):
    monkeypatch.setattr(client, "_CONNECT_SECONDS", 0.01)
    monkeypatch.setattr(client, "_CONNECT_TIMEOUT", client.aiohttp.ClientTimeout(sock_connect=0.01))
    with Scripted() as server, pytest.raises(ProbeError) as raised:
        probe_while_starved(server.url, 0.2, 0.05)
    assert raised.value.miss is Miss.UNSENT
