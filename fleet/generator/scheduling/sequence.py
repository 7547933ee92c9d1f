"""One stream's tokens, and how far the engine has got with them."""

from collections.abc import Callable
from itertools import count
from typing import Protocol

import msgspec

from fleet.generator.engine import Page
from fleet.generator.sampling import Sampler
from ipc.generation.messages import GENERATE_CONSTRAINED, Constraints, End, Logprobs, Submit
from ipc.routing_key import namespace, token_hashes
from ipc.settings.generator import BLOCK_TOKENS

_numbers = count()
_decode_constraints = msgspec.msgpack.Decoder(Constraints).decode


class OutputStream(Protocol):
    """Where a sequence's tokens go; `ipc.generation.server.ServerStream` is one."""

    submit: Submit
    cached_tokens: int
    ended: bool

    @property
    def writable(self) -> bool: ...

    def emit(self, token: int, logprobs: Logprobs | None = None) -> None: ...

    def finish(self, end: End, error: str = "") -> None: ...


class Sequence:
    """A submitted stream, as the scheduler sees it."""

    def __init__(self, stream: OutputStream, model: str) -> None:
        """Raises `msgspec.DecodeError` for constraints that this release cannot read."""
        submit = stream.submit
        constraints = _decode_constraints(submit.payload) if submit.task == GENERATE_CONSTRAINED else Constraints()
        self.stream = stream
        self.number = next(_numbers)
        self.queue_order = (submit.priority, self.number)
        self.tokens = submit.prompt + submit.output
        self.prompt_length = len(submit.prompt)
        self.sampler = Sampler(submit.sampling, submit.prompt, submit.output, constraints.min_tokens)
        self.grammar = constraints.grammar
        self.stop_tokens = frozenset(submit.sampling.stop_token_ids)
        self.max_length = len(submit.prompt) + submit.sampling.max_tokens
        self.computed = 0  # leading tokens whose KV the engine has, or will have after the step in flight
        self.saved = 0  # leading tokens whose pages have been offered to the cache and to `send_page`
        self.pages_to_load: list[Page] = []  # for the engine to load in the next step
        self.emitted = False
        self.removed = False
        # Set on the decode side of a transfer. It is called on admission, with the number of cached tokens.
        self.start_fetch: Callable[[int], None] | None = None
        self.fetching = False
        # Set on the prefill side, which samples nothing. It is called with each page's first position and the page.
        self.send_page: Callable[[int, Page], None] | None = None
        self._namespace = namespace(model, "", submit.cache_salt)
        self._hashes: list[int] = []

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def transferring(self) -> bool:
        return self.fetching or self.send_page is not None

    def block(self, start: int) -> tuple[int, int | None, list[int]]:
        """The hash, the parent's hash and the tokens of the whole block that begins at `start`."""
        index = start // BLOCK_TOKENS
        hashes = self._hashes
        if index >= len(hashes):
            unhashed = self.tokens[len(hashes) * BLOCK_TOKENS :]
            hashes += token_hashes(hashes[-1] if hashes else self._namespace, unhashed, BLOCK_TOKENS)
        return hashes[index], hashes[index - 1] if index else None, self.tokens[start : start + BLOCK_TOKENS]
