"""Stored responses, as one tenant may read them."""

import asyncio
from collections import Counter

import msgspec

from frontends.api.chunks import Json
from frontends.api.errors import ApiError
from frontends.responses.builder import failed
from frontends.responses.items import read_input, response_of, too_large
from frontends.routes.handlers import not_found
from frontends.store.store import Record, Store

_ABANDONED = ApiError(500, "The frontend that was making this response died, or could not store it.")


class History:
    def __init__(self, store: Store, tenant: str) -> None:
        self._store = store
        self._tenant = tenant

    async def find(self, response_id: str, *, with_input: bool = False) -> Record | None:
        record = await self._store.get("response", self._tenant, response_id, with_input=with_input)
        if record and record.abandoned:
            await self._store.finish(record, msgspec.json.encode(failed(record.read_body(), _ABANDONED)))
            return await self._store.get("response", self._tenant, response_id, with_input=with_input)
        return record

    async def require(self, response_id: str, *, with_input: bool = False) -> Record:
        if record := await self.find(response_id, with_input=with_input):
            return record
        raise not_found("response", response_id)

    async def up_to(self, response_id: str) -> tuple[int, list[Json]]:
        """A response's serial, and the items of the conversation that ends with it."""
        record = await self.find(response_id)
        if record and record.running:
            raise ApiError(400, f"The response {response_id!r} is still in progress.", param="previous_response_id")
        turns = await self._store.lineage(record) if record else []
        if not turns:
            raise not_found("previous response", response_id, "previous_response_id")
        return turns[-1].serial, await asyncio.to_thread(lambda: [item for turn in turns for item in _items_of(turn)])

    async def resolve_references(self, items: list[Json], max_bytes: int) -> list[Json]:
        """A short request can name a large item many times, so what it brings in has a bound."""
        wanted = Counter(item["id"] for item in items if item["type"] == "item_reference")
        known: dict[str, Json] = {}
        size = 0
        for name in wanted:
            if name not in known and (record := await self.find(response_of(name), with_input=True)):
                known |= {item["id"]: read_input([item], "")[0] for item in _items_of(record) if item["id"] in wanted}
            if name not in known:
                raise not_found("item", name, "input")
            size += wanted[name] * len(msgspec.json.encode(known[name]))
            if size > max_bytes:
                raise too_large(max_bytes)
        return [known[item["id"]] if item["type"] == "item_reference" else item for item in items]


def _items_of(record: Record) -> list[Json]:
    return [*record.read_input(), *record.read_body()["output"]]
