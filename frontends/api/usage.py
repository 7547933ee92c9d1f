"""Token counts, in the spellings of the APIs that we relay."""

import msgspec
from msgspec import Struct

from frontends.http import json_body


class _Details(Struct, gc=False):
    cached_tokens: int | None = None


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    cached_tokens: int | None = None  # SGLang's /generate
    input_tokens: int | None = None  # /v1/messages, which counts cached tokens apart
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None

    def counts(self) -> tuple[int, int, int]:
        """Prompt, cached and completion tokens; -1 for one that was not reported."""
        if self.prompt_tokens is None:
            cached = self.cache_read_input_tokens
            prompt = None if self.input_tokens is None else self.input_tokens + (cached or 0)
            return _count(prompt), _count(cached), _count(self.completion_tokens or self.output_tokens)
        details = self.prompt_tokens_details
        cached = details.cached_tokens if details else self.cached_tokens
        return _count(self.prompt_tokens), _count(cached), _count(self.completion_tokens)


Counts = tuple[int, int, int]
UNREPORTED: Counts = (-1, -1, -1)


def _count(value: int | None) -> int:
    return value if value is not None and 0 <= value < 2**40 else -1


class _Reply(Struct, gc=False):
    usage: Usage | None = None
    meta_info: Usage | None = None


_reply_decoder = msgspec.json.Decoder(_Reply)


def counts_in_reply(body: bytes) -> Counts | None:
    """The usage of a whole JSON reply; None if the JSON stops short."""
    try:
        reply = json_body.decode(_reply_decoder, body)
    except (ValueError, RecursionError) as error:
        return None if "truncated" in str(error) else UNREPORTED
    usage = reply.usage or reply.meta_info
    return usage.counts() if usage else UNREPORTED
