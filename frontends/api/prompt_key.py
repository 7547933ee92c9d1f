"""A prompt's routing key, from its text. The key needs no tokenizer."""

import re

from msgspec import Raw

from frontends.api.media import PROBE_BYTES, find_base64, linked_tokens, with_stand_ins
from frontends.api.request_fields import RequestFields
from frontends.api.turns import stable_text
from ipc.routing_key import RoutingKey, text_key

# Unless it is in the last message's text, a bracket this near the end of `messages` closes a list of parts.
_TAIL_BYTES = 64
_find_bracket = re.compile(rb"\]").search


def plain_key(seed: int, prompt: Raw) -> RoutingKey:
    """Hashes the prompt's JSON as it is, but for any media."""
    size = len(prompt)
    if not _find_bracket(prompt, size - _TAIL_BYTES, size - 1) and (size < PROBE_BYTES or not find_base64(prompt)):
        return text_key(seed, prompt)
    text = with_stand_ins(bytes(prompt))
    key = text_key(seed, text)
    key.num_tokens += linked_tokens(text)
    return key


def agent_key(seed: int, fields: RequestFields) -> RoutingKey:
    """Hashes the tools, the system text and the turns as one text, in a form that the next request will repeat."""
    messages = with_stand_ins(bytes(fields.messages))
    system = stable_text(bytes(fields.system)) if fields.system else b""
    key = text_key(seed, b"".join((fields.tools, system, stable_text(messages))))
    key.num_tokens += linked_tokens(messages)
    return key
