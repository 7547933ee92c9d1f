"""Model cards: the entries of an engine's `/v1/models`."""

from collections.abc import Mapping
from typing import Any

import msgspec

from coordinator.workers.client import EngineClient, ProbeError

# Model names become metric labels, so their number and length are bounded.
MAX_MODELS = 512
MAX_MODEL_NAME = 512
_TIMEOUT = 5.0
_SPARE_DEPTH = 200  # A frontend reads a card from deeper in its stack.


class _Listing(msgspec.Struct):
    data: list[msgspec.Raw]


class _Card(msgspec.Struct):
    id: str
    owned_by: Any = None
    parent: Any = None


async def list_models(client: EngineClient) -> dict[str, bytes]:
    """Each model's card as the engine wrote it. Raises `ProbeError` if there is none."""
    status, body = await client.get("/v1/models", _TIMEOUT)
    if status in (401, 403):
        raise ProbeError(f"GET /v1/models answered {status}; check this worker's `api_key`, or list its `models`")
    if status >= 500 or status == 429:
        raise ProbeError(f"GET /v1/models answered {status}")
    try:
        entries = msgspec.json.decode(body, type=_Listing).data[:MAX_MODELS] if status == 200 else []
        named = dict(map(_read_card, entries))
    except (ValueError, RecursionError):
        named = {}
    if cards := {name: card for name, card in named.items() if 0 < len(name) <= MAX_MODEL_NAME}:
        return cards
    raise ProbeError(f"GET /v1/models answered {status} and named no model; check the URL, or list its `models`")


def _read_card(entry: msgspec.Raw) -> tuple[str, bytes]:
    """The model's name and its card. Frontends edit cards, so a card with a field that cannot be read is replaced."""
    name = msgspec.json.decode(entry, type=_Card).id
    try:
        msgspec.json.decode(b"[" * _SPARE_DEPTH + entry + b"]" * _SPARE_DEPTH)
    except (ValueError, RecursionError):
        return name, plain_card(name, 0)
    return name, bytes(entry)


def owner_of(card: bytes) -> str:
    return str(msgspec.json.decode(card, type=_Card).owned_by)


def adapters_in(cards: Mapping[str, bytes]) -> dict[str, str]:
    """Each LoRA adapter's base model. An adapter's card names it as `parent`."""
    adapters = {}
    for name, card in cards.items():
        base = msgspec.json.decode(card, type=_Card).parent
        if isinstance(base, str) and 0 < len(base) <= MAX_MODEL_NAME and base != name:
            adapters[name] = base
    return adapters


def plain_card(model: str, unix_time: int) -> bytes:
    """For a model whose workers have no card of their own."""
    return msgspec.json.encode({"id": model, "object": "model", "created": unix_time, "owned_by": "fleet"})
