"""Token counts, in the spellings of the APIs that Fleet relays."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from frontends.http import json_body

# Prompt, cached and completion tokens; -1 for a count that was not reported.
Counts = tuple[int, int, int]
UNREPORTED: Counts = (-1, -1, -1)

_USAGE_FIELD = re.compile(rb'"usage"\s*:\s*\{(?:[^{}]++|\{[^{}]*+\})*+\}')
_MAX_USAGE_BYTES = 2048
_MAX_COUNT = 2**40


class UsageDetails(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: UsageDetails | None = None
    completion_tokens_details: UsageDetails | None = None
    reasoning_tokens: int | None = None  # for engines that give no `completion_tokens_details`
    # The `meta_info` of /generate has the counts above, and these two.
    cached_tokens: int | None = None
    finish_reason: Any = None
    # /v1/messages, whose `input_tokens` leaves out what was read from the cache or written to it.
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    def counts(self) -> Counts:
        if self.prompt_tokens is None:
            cached = self.cache_read_input_tokens
            prompt = self.input_tokens
            if prompt is not None:
                prompt += (cached or 0) + (self.cache_creation_input_tokens or 0)
            return _count(prompt), _count(cached), _count(self.completion_tokens or self.output_tokens)
        details = self.prompt_tokens_details
        cached = details.cached_tokens if details else self.cached_tokens
        prompt = self.prompt_tokens
        completion = self.completion_tokens
        if completion is not None and 0 <= prompt | completion | (cached or 0) < _MAX_COUNT:  # the ordinary case
            return prompt, -1 if cached is None else cached, completion
        return _count(prompt), _count(cached), _count(completion)


def _count(value: int | None) -> int:
    return value if value is not None and 0 <= value < _MAX_COUNT else -1


class UsageHolder(Struct, gc=False):
    usage: Usage | None = None
    meta_info: Usage | None = None


_holder_decoder = msgspec.json.Decoder(UsageHolder)


def counts_in_reply(body: bytes) -> Counts | None:
    """The usage of a whole JSON reply; None if the JSON stops short."""
    try:
        reply = json_body.decode(_holder_decoder, body)
    except (ValueError, RecursionError) as error:
        return None if "truncated" in str(error) else UNREPORTED
    usage = reply.usage or reply.meta_info
    return usage.counts() if usage else UNREPORTED


class UsageScanner:
    """Finds the usage in a JSON reply that passes in pieces, and is never held whole."""

    def __init__(self) -> None:
        self.counts = UNREPORTED
        self._tail = b""

    def feed(self, data: bytes) -> None:
        data = self._tail + data
        for field in _USAGE_FIELD.findall(data):
            self.counts = counts_in_reply(b"{%b}" % field) or UNREPORTED
        self._tail = data[-_MAX_USAGE_BYTES:]
