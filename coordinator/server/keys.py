"""`/keys` and `/usage`."""

import secrets
import time
from collections.abc import Awaitable
from datetime import date
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.core.coordinator import Coordinator
from coordinator.keys import key_table, ledger
from coordinator.net.server import json_reply, read_body
from ipc.database.interface import DatabaseError
from ipc.keys import ApiKey, KeyName, KeyRules, digest_of

T = TypeVar("T")


class NewKey(KeyRules, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: KeyName


class KeyRoutes:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._service = coordinator.keys

    def routes(self) -> list[Route]:
        return [
            Route("/keys", self._list),
            Route("/keys", self._add, methods=["POST"]),
            Route("/keys", self._clear, methods=["DELETE"]),
            Route("/keys/{name:path}", self._revoke, methods=["DELETE"]),
            Route("/usage", self._usage),
        ]

    async def _list(self, request: Request) -> Response:
        configured = self._coordinator.settings.key_rules
        entries = [_entry(name, rules, None) for name, rules in configured.items()]
        entries += (_entry(key.name, key.rules, key.created_at) for key in self._service.store.keys.keys)
        return json_reply({"keys": entries})

    async def _add(self, request: Request) -> Response:
        settings = self._coordinator.settings
        try:
            fields = asdict(msgspec.json.decode(await read_body(request), type=NewKey))
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, str(error)[:500]) from None
        name = fields.pop("name")
        rules = KeyRules(**fields)
        if not name.isprintable() or name != name.strip():
            raise HTTPException(400, "a key's name must be printable, with no space at either end")
        if rules.expires_at <= time.time():
            raise HTTPException(400, f"`expires` is {rules.expires}, which has passed")
        if settings.node and settings.store.url is None:
            raise HTTPException(409, "the nodes of a cluster share added keys through one store; set `store.url`")
        if name in settings.key_rules:
            raise HTTPException(409, f"the settings have a key named {name}; choose another name")
        secret = f"fk-{secrets.token_urlsafe(32)}"
        key = ApiKey(name=name, digest=digest_of(secret.encode()), rules=rules, created_at=time.time())
        if not await self._change(self._service.store.change(partial(key_table.add, key=key))):
            raise HTTPException(409, f"there is a key named {name}; revoke it first, or choose another name")
        return json_reply({**_entry(name, rules, key.created_at), "key": secret}, 201, {"cache-control": "no-store"})

    async def _revoke(self, request: Request) -> Response:
        name = request.path_params["name"]
        if "\0" not in name and await self._change(self._service.store.change(partial(key_table.revoke, name=name))):
            return json_reply({})
        if name in self._coordinator.settings.key_rules:
            raise HTTPException(409, f"{name} is in the settings; remove it there, and reload")
        raise HTTPException(404, f"no key is named {name[:200]!r}")

    async def _clear(self, request: Request) -> Response:
        await self._change(self._service.store.change(key_table.clear))
        return json_reply({})

    async def _change(self, change: Awaitable[T]) -> T:
        """Frontends are sent the new keys before the caller has its answer."""
        result = await _from_store(change)
        self._coordinator.publish()
        return result

    async def _usage(self, request: Request) -> Response:
        first = _day(request, "from", date.min)
        last = _day(request, "to", date.max)
        if first > last:
            raise HTTPException(400, f"`from`, {first}, is after `to`, {last}")
        usage = self._service.usage
        await usage.flush()
        if not (self._service.has_store or usage.problem):
            return json_reply({"usage": []})
        rows = await _from_store(usage.database.transact(partial(ledger.read, first=first, last=last), write=False))
        return json_reply({"usage": rows, "warnings": list(self._service.warnings())})


async def _from_store(work: Awaitable[T]) -> T:
    try:
        return await work
    except DatabaseError as error:
        raise HTTPException(503, f"the store {error.cause}") from None


def _day(request: Request, name: str, default: date) -> date:
    text = request.query_params.get(name)
    try:
        return date.fromisoformat(text) if text else default
    except ValueError:
        raise HTTPException(400, f"write `{name}` as a date such as 2027-06-30, not {str(text)[:40]!r}") from None


def _entry(name: str, rules: KeyRules, created_at: float | None) -> dict[str, Any]:
    source = "settings" if created_at is None else "added"
    return {"name": name, "source": source, "created_at": created_at, **asdict(rules)}
