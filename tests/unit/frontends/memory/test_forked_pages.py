"""What a forked process, or the error that it leaves, keeps of the frontend's memory."""

import asyncio
import contextlib
import gc
import io
import time
import weakref

from frontends.api.errors import ApiError
from frontends.memory.budget import Claim, MemoryBudget
from frontends.memory.subprocess import run_forked

MIB = 2**20


async def test_memory_that_is_freed_beside_a_forked_process_counts_until_that_ends():
    budget = MemoryBudget(64 * MIB)
    other = Claim(budget)
    other.require(30 * MIB)
    task = asyncio.create_task(run_forked(lambda: time.sleep(60), Claim(budget), 0))
    await asyncio.sleep(0)
    other.release()
    assert budget.held == 30 * MIB
    task.cancel()
    await asyncio.wait([task])
    assert budget.held == 0


async def test_a_refusal_leaves_no_cycle_that_holds_the_work():
    def refuse():
        raise ApiError(400, "no")

    work = weakref.ref(refuse)
    gc.disable()
    try:
        with contextlib.suppress(ApiError):
            await run_forked(refuse, Claim(MemoryBudget(64 * MIB)), 0)
        del refuse
        assert work() is None
    finally:
        gc.enable()


async def test_a_body_that_is_refused_as_it_arrives_makes_room_at_once_since_the_process_has_freed_it():
    budget = MemoryBudget(64 * MIB)
    other = Claim(budget)
    other.require(30 * MIB)
    body = io.BytesIO()
    budget.arriving.add(body)
    task = asyncio.create_task(run_forked(lambda: [b"closed" * body.closed], Claim(budget), 0))
    await asyncio.sleep(0)
    other.drop_arriving(30 * MIB)
    assert (budget.held, await task, body.closed) == (0, [b"closed"], False)
