"""The forked process that does the work on a heavy body."""

import asyncio
import os
import socket
import time

import psutil
import pytest

from frontends.api.errors import ApiError
from frontends.memory.budget import Claim, MemoryBudget
from frontends.memory.subprocess import is_heavy, run_forked
from frontends.proxy.topology import ModelNotListedYet

MIB = 2**20


@pytest.fixture
def claim():
    children = psutil.Process().children()
    claim = Claim(MemoryBudget(64 * MIB))
    yield claim
    assert claim.budget.held == claim.size
    assert psutil.Process().children() == children


def test_a_body_is_heavy_by_its_size_or_by_its_strings():
    assert [is_heavy(body) for body in (b"a" * MIB, b"a" * 3 * MIB, b'"",' * 1000, b'"",' * 100_000)] == [0, 1, 0, 1]


async def test_results_come_back_and_are_claimed(claim):
    large = os.urandom(5 * MIB)
    pid, empty, copy = await run_forked(lambda: [b"%d" % os.getpid(), b"", large], claim, MIB)
    assert (int(pid) != os.getpid(), empty, copy == large) == (True, b"", True)
    assert claim.size == len(pid) + len(large)


@pytest.mark.parametrize(
    "error", [ApiError(429, "no", code="a", param="b", retry_after=3), ModelNotListedYet("soon")], ids=type
)
async def test_a_refusal_keeps_its_class_and_its_reply(claim, error):
    def refuse():
        raise error

    with pytest.raises(type(error)) as raised:
        await run_forked(refuse, claim, MIB)
    assert raised.value.reply() == error.reply()


async def test_a_bug_is_logged_by_the_frontend(claim, caplog):
    with pytest.raises(ApiError) as raised:
        await run_forked(lambda: [1 // 0], claim, MIB)
    assert (raised.value.status, "ZeroDivisionError" in caplog.text) == (500, True)


@pytest.mark.parametrize(("held_by_others", "status"), [(0, 413), (40 * MIB, 503)])
async def test_work_that_outgrows_the_budget_is_refused(claim, held_by_others, status):
    others = Claim(claim.budget)
    others.require(held_by_others)
    with pytest.raises(ApiError, match="body_budget_bytes") as raised:
        await run_forked(lambda: [b"%d" % len(b"a" * 900 * MIB)], claim, MIB)
    others.release()
    assert raised.value.status == status


async def test_the_process_holds_no_connection_open_and_ends_with_its_request(claim):
    ours, theirs = socket.socketpair()
    children = len(psutil.Process().children())
    with ours:
        task = asyncio.create_task(run_forked(lambda: time.sleep(60), claim, MIB))
        await asyncio.sleep(0)
        assert len(psutil.Process().children()) == children + 1
        theirs.close()
        ours.settimeout(30)
        assert ours.recv(1) == b""
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
