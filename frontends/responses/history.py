"""Stored responses, as one tenant may read them."""

import msgspec

from frontends.errors import ApiError
from frontends.handlers import not_found
from frontends.responses.builder import failed
from frontends.responses.items import Json, read_input, response_of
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
        return turns[-1].serial, [item for turn in turns for item in _items_of(turn)]

    async def resolve_references(self, items: list[Json]) -> list[Json]:
        wanted = [item["id"] for item in items if item["type"] == "item_reference"]
        known: Json = {}
        for name in wanted:
            if name not in known and (record := await self.find(response_of(name), with_input=True)):
                known |= {item["id"]: item for item in _items_of(record)}
            if name not in known:
                raise not_found("item", name, "input")
        return [read_input([known[i["id"]]], "")[0] if i["type"] == "item_reference" else i for i in items]


def _items_of(record: Record) -> list[Json]:
    return [*record.read_input(), *record.read_body()["output"]]
