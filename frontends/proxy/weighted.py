"""Picks one model of a weighted alias.

The pick follows from the conversation alone, so every frontend makes the same one. The coordinator overrules it only
for a conversation that began under other weights.
"""

from collections.abc import Mapping
from math import log

from xxhash import xxh3_64_intdigest

from frontends.api.request_fields import RequestFields
from frontends.api.turns import opening
from ipc.link import Split


def pick(
    alias: str, weights: Mapping[str, float], fields: RequestFields, conversation_id: str | None, request_id: int
) -> tuple[str, Split | None]:
    """`weights` holds at least one above 0. A request that is part of no conversation gets no `Split`."""
    if conversation_id:
        identity, is_ongoing = conversation_id.encode(errors="replace"), True
    elif fields.messages:
        identity, is_ongoing = opening(bytes(fields.messages))
    else:
        return _draw(weights, request_id), None
    conversation = xxh3_64_intdigest(identity, xxh3_64_intdigest(alias.encode()))
    return _draw(weights, conversation), Split(conversation, is_ongoing, tuple(weights))


def _draw(weights: Mapping[str, float], seed: int) -> str:
    """Weighted rendezvous hashing: a change of weights moves no more seeds than it must."""

    def score(model: str) -> float:
        uniform = ((xxh3_64_intdigest(model.encode(), seed) >> 12) + 0.5) / 2**52
        return -weights[model] / log(uniform)

    return max(weights, key=score)
