"""A model as Anthropic's API describes it."""

from datetime import UTC, datetime

from frontends.http import json_body
from frontends.http.json_body import value_of


def anthropic_card(card: bytes) -> bytes:
    """An entry of OpenAI's model list, with Anthropic's fields added."""
    fields = json_body.fields_of(card)
    created = value_of(fields, "created")
    seconds = created if type(created) is int and 0 <= created < 2**35 else 0
    created_at = datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return json_body.edit(card, {"type": "model", "display_name": value_of(fields, "id"), "created_at": created_at})
