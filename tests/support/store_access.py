"""A fleet's store, opened by the test as one more frontend would."""

import asyncio
import time

import yaml

from frontends.store.store import open_store
from ipc.settings.store import StoreSettings


def on_store(fleet, call, clock_offset=0):
    async def run():
        settings = StoreSettings(**yaml.safe_load(fleet.config_path.read_text()).get("store", {}))
        store = open_store(settings, str(fleet.directory / "state"), lambda: time.time() + clock_offset)
        try:
            return await call(store)
        finally:
            await store.close()

    return asyncio.run(run())
