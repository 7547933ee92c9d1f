import asyncio
import gc
import weakref

from ipc import cycles


class Node:
    pass


async def test_a_cycle_that_outlived_one_collection_is_freed_by_the_next(monkeypatch):
    timers = []
    monkeypatch.setattr(asyncio.get_running_loop(), "call_later", lambda _, callback: timers.append(callback))
    node = Node()
    node.itself = node
    alive = weakref.ref(node)
    cycles.collect_regularly()
    timers.pop()()
    del node
    gc.collect(1)
    assert alive()
    timers.pop()()
    assert not alive()
