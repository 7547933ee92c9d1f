"""Resumes a stream by asking for all of it again, and passing on only what is new. No I/O.

It needs nothing of the engine but the same answer twice, which a temperature of 0 or a seed makes likely.
"""

from xxhash import xxh32_intdigest

from frontends.api.chunks import Json
from frontends.http import json_body
from frontends.http.json_body import value_of
from frontends.proxy.splice import REASONING_FIELDS, CannotResume, Splice

_DIFFERS = "the next worker's answer begins differently"


class _Expected:
    """Text that the client has, and that the new attempt must repeat."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    @property
    def is_repeated(self) -> bool:
        return self._position == len(self._text)

    def skip(self, output: str) -> str:
        """The part of `output` that is new."""
        known = self._text[self._position : self._position + len(output)]
        if not output.startswith(known):
            raise CannotResume(_DIFFERS)
        self._position += len(known)
        return output[len(known) :]


class Replay(Splice):
    def __init__(self, identity: Json, reasoning: str, text: str) -> None:
        super().__init__(identity)
        self._reasoning = _Expected(reasoning)
        self._text = _Expected(text)
        self._has_text = bool(text)

    def _fit(self, chunk: Json) -> bool:
        if self._has_caught_up or not chunk["choices"]:
            return True
        choice = chunk["choices"][0]
        delta = choice.get("delta") or {}
        names = [name for name in REASONING_FIELDS if delta.get(name)]
        reasoning = self._reasoning.skip(delta[names[0]]) if names else ""
        delta.update(dict.fromkeys(names, reasoning))
        holder, name = (delta, "content") if "delta" in choice else (choice, "text")
        text = holder.get(name)
        if (reasoning and self._has_text) or (text and not self._reasoning.is_repeated):
            raise CannotResume(_DIFFERS)
        if text:
            text = holder[name] = self._text.skip(text)
        is_new = bool(reasoning or text or delta.get("tool_calls") or choice.get("finish_reason"))
        if is_new and not self._has_caught_up:
            raise CannotResume(_DIFFERS)
        return is_new

    @property
    def _has_caught_up(self) -> bool:
        return self._reasoning.is_repeated and self._text.is_repeated


def with_seed(body: bytes, request_id: int) -> bytes:
    """The body with a seed that each of the request's attempts gets, if its one choice is sampled without a seed."""
    fields = json_body.fields_of(body)
    if value_of(fields, "seed") is not None or value_of(fields, "temperature") == 0 or value_of(fields, "n", 1) != 1:
        return body
    seed = xxh32_intdigest(b"%d" % request_id) % (2**31 - 1) + 1  # Some engines take 0 for no seed.
    return json_body.encode(fields | {"seed": json_body.raw(seed)})
