"""The fleet's `/v1/models` entries."""

from collections.abc import Collection, Mapping

import msgspec

from coordinator.workers.registry import WorkerRecord


def model_cards(records: Collection[WorkerRecord], previous: Mapping[str, bytes], unix_time: int) -> dict[str, bytes]:
    """An engine's own entry where there is one, else a plain one that keeps its date."""
    listed: dict[str, bytes] = {}
    for record in records:
        for model in record.worker.models:
            listed[model] = listed.get(model) or (record.host.cards.get(model, b"") if record.host else b"")
    return {
        model: card
        or previous.get(model)
        or msgspec.json.encode({"id": model, "object": "model", "created": unix_time, "owned_by": "fleet"})
        for model, card in listed.items()
    }
