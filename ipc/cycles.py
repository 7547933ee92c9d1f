"""Collects reference cycles by the clock, for processes that have raised the collector's threshold.

Rare cycles, such as an error's traceback or a removed worker, would take days to reach that threshold. Those that have
survived one collection need a full one.
"""

import asyncio
import gc
import time

_MIN_PAUSE_SECONDS = 60.0
# A full collection walks all live objects. With thousands of streams or workers it takes longer, and so comes rarely.
_TIME_SHARE = 0.0001


def collect_regularly() -> None:
    asyncio.get_running_loop().call_later(_MIN_PAUSE_SECONDS, _collect)


def _collect() -> None:
    started = time.thread_time()
    gc.collect()
    pause = max((time.thread_time() - started) / _TIME_SHARE, _MIN_PAUSE_SECONDS)
    asyncio.get_running_loop().call_later(pause, _collect)
