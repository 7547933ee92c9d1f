"""Stored responses, as one tenant may read them."""

from functools import partial

import msgspec

from frontends.api.errors import ApiError
from frontends.memory.budget import Claim
from frontends.memory.offload import offload_bytes
from frontends.responses.builder import failed
from frontends.responses.translation import Needs, Stored, items_named, read_new_response
from frontends.routes.handlers import not_found
from frontends.store.store import Record, Store

_ABANDONED = ApiError(500, "The frontend that was making this response died, or could not store it.")


class History:
    """`claim` covers whatever it returns. Every call can raise `ApiError`."""

    def __init__(self, store: Store, tenant: str, claim: Claim) -> None:
        self._store = store
        self._tenant = tenant
        self._claim = claim

    async def find(self, response_id: str, *, with_input: bool = False) -> Record | None:
        get = partial(self._store.get, "response", self._tenant, response_id, claim=self._claim)
        record = await get(with_input=with_input)
        if record and record.abandoned:
            await self._store.finish(record, msgspec.json.encode(failed(read_new_response(record.body), _ABANDONED)))
            return await get(with_input=with_input)
        return record

    async def require(self, response_id: str, *, with_input: bool = False) -> Record:
        if record := await self.find(response_id, with_input=with_input):
            return record
        raise not_found("response", response_id)

    async def read(self, needs: Needs) -> Stored:
        referenced = [await self._items(response_id, names) for response_id, names in needs.references.items()]
        turns = await self._up_to(needs.previous_response_id) if needs.previous_response_id else []
        return Stored(turns, referenced)

    async def _up_to(self, response_id: str) -> list[Record]:
        """The conversation that ends with this response."""
        record = await self.find(response_id)
        if record and record.running:
            raise ApiError(400, f"The response {response_id!r} is still in progress.", param="previous_response_id")
        turns = await self._store.lineage(record, self._claim) if record else []
        if not turns:
            raise not_found("previous response", response_id, "previous_response_id")
        return turns

    async def _items(self, response_id: str, names: list[str]) -> bytes:
        """Keeps only the items, since a request may refer to many responses that each hold a long conversation."""
        before = self._claim.size
        record = await self.find(response_id, with_input=True)
        if record is None:
            raise not_found("item", names[0], "input")
        items = await offload_bytes(partial(items_named, record, names), self._claim, record.input, record.body)
        self._claim.resize(before + len(items))
        return items
