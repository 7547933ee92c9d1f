"""Derives one version of a request from another without holding the event loop up, whatever the body's size."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import fields, replace

from frontends.memory.budget import Claim
from frontends.memory.subprocess import is_heavy, run_forked
from frontends.proxy.request import ProxyRequest

# It may change the body, and any field that holds plain data. Raises `ApiError`.
Edit = Callable[[ProxyRequest], ProxyRequest]

_TYPES = {field.name: field.type for field in fields(ProxyRequest) if field.name != "body"}


async def edit_request(request: ProxyRequest, edit: Edit, claim: Claim | None = None) -> ProxyRequest:
    """`claim`, or else the request's own, covers a new body. Raises `ApiError`."""
    if is_heavy(request.body):
        return await edit_forked(request, edit, claim)
    edited = edit(request)
    if edited.body is not request.body:
        (claim or request.claim).grow(len(edited.body))
    return edited


async def edit_forked(request: ProxyRequest, edit: Edit, claim: Claim | None = None) -> ProxyRequest:
    """Like `edit_request`, but always in a forked process."""

    def work() -> list[bytes]:
        edited = edit(request)
        values = {name: getattr(edited, name) for name in _TYPES}
        changed = {name: value for name, value in values.items() if value is not getattr(request, name)}
        return [msgspec.msgpack.encode(changed), *([] if edited.body is request.body else [edited.body])]

    encoded, *body = await run_forked(work, claim or request.claim, len(request.body))
    changed = msgspec.msgpack.decode(encoded, type=dict[str, msgspec.Raw])
    changes: dict[str, Any] = {name: msgspec.msgpack.decode(raw, type=_TYPES[name]) for name, raw in changed.items()}
    return replace(request, body=body[0] if body else request.body, **changes)
