"""The fleet's `/v1/models` entries."""

from collections.abc import Collection, Mapping

import msgspec

from coordinator.workers.registry import Member


def model_cards(members: Collection[Member], previous: Mapping[str, bytes], unix_time: int) -> dict[str, bytes]:
    """An engine's own entry where there is one, else a plain one that keeps its date."""
    listed: dict[str, bytes] = {}
    for member in members:
        for model in member.worker.models:
            listed[model] = listed.get(model) or (member.engine.cards.get(model, b"") if member.engine else b"")
    return {
        model: card
        or previous.get(model)
        or msgspec.json.encode({"id": model, "object": "model", "created": unix_time, "owned_by": "fleet"})
        for model, card in listed.items()
    }
