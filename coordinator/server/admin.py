"""`/workers`: list, add, drain, resume and remove."""

import os
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import asdict, replace
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.core.coordinator import Coordinator
from coordinator.net.server import json_reply, read_body
from coordinator.workers.declaration import ROLE_ALIASES, WorkerDeclaration
from coordinator.workers.overrides import OverrideError
from ipc.addresses import AddressError, parse_addresses
from ipc.workers import WorkerSpec

# Printable ASCII only, because the key goes into a header.
_Token = Annotated[str, Meta(pattern=r"\A[!-~]+\Z", max_length=8192)]


class NewWorker(WorkerDeclaration, kw_only=True, forbid_unknown_fields=True):
    id: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._:@-]{0,127}\Z")] | None = None
    api_key: _Token | None = None
    forward_client_key: bool = False
    ca_file: str | None = None
    internal_auth_key: str | None = None


class AdminRoutes:
    """Changes the workers through the coordinator's `OverrideStore`."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._overrides = coordinator.overrides

    def routes(self) -> list[Route]:
        # An id holds slashes when its engine's URL has a path prefix.
        return [
            Route("/workers", self._list),
            Route("/workers", self._add, methods=["POST"]),
            Route("/workers/{id:path}/drain", self._drain, methods=["POST"]),
            Route("/workers/{id:path}/resume", self._resume, methods=["POST"]),
            Route("/workers/{id:path}", self._remove, methods=["DELETE"]),
        ]

    async def _list(self, request: Request) -> Response:
        return json_reply({"workers": self._coordinator.authority.worker_entries()})

    async def _add(self, request: Request) -> Response:
        try:
            specs = self._specs(msgspec.json.decode(await read_body(request), type=NewWorker))
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, str(error)[:500]) from None
        return self._change(lambda: self._overrides.add(specs), 201)

    async def _drain(self, request: Request) -> Response:
        return self._change(lambda: self._overrides.drain(request.path_params["id"], True))

    async def _resume(self, request: Request) -> Response:
        return self._change(lambda: self._overrides.drain(request.path_params["id"], False))

    async def _remove(self, request: Request) -> Response:
        return self._change(lambda: self._overrides.remove(request.path_params["id"]))

    def _change(self, change: Callable[[], list[str]], status: int = 200) -> Response:
        """Answers with the workers that it touched; a removed one as it last was."""
        before = self._coordinator.authority.worker_entries()
        try:
            ids = change()
        except OverrideError as error:
            raise HTTPException(error.status, str(error)) from None
        self._coordinator.publish()
        entries = {entry["id"]: entry for entry in (*before, *self._coordinator.authority.worker_entries())}
        return json_reply({"workers": [entries[name] for name in ids if name in entries]}, status)

    def _specs(self, new: NewWorker) -> list[WorkerSpec]:
        addresses = parse_addresses(new.url)
        settings = self._coordinator.settings
        if new.id and len(addresses) > 1:
            raise AddressError(f"`url` names {len(addresses)} workers, which cannot share one `id`")
        if new.ca_file and not (os.path.isabs(new.ca_file) and os.path.isfile(new.ca_file)):
            raise ValueError(f"`ca_file` must be the absolute path of a file, and {new.ca_file!r} is not")
        if new.kv_events and not 0 <= new.kv_events.block_size < 2**31:
            raise ValueError("`kv_events.block_size` is negative or too large")
        fields: dict[str, Any] = asdict(new) | {
            "role": ROLE_ALIASES.get(new.role, new.role),
            "dialect": new.dialect or settings.dialect,
            "dp_aware": settings.dp_aware if new.dp_aware is None else new.dp_aware,
        }
        spec = WorkerSpec(**fields)
        return [replace(spec, id=new.id or one.name, url=one.url, dp_rank=one.dp_rank) for one in addresses]
