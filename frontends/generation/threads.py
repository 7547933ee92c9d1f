"""The threads that run tokenizers, which release the GIL, and take hundreds of bytes for each byte of a text."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from frontends.generation.footprint import LISTED_TOKEN_BYTES, tokenizing_bytes
from frontends.generation.prompts import Prompt, PromptDraft, most_tokens, tokenized
from frontends.generation.text.model import TextModel
from frontends.memory.budget import Claim
from frontends.memory.offload import INLINE_BYTES

T = TypeVar("T")

_THREADS = 2


class TokenizerThreads:
    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(_THREADS, "tokenizer")
        # Work claims its memory only once a thread is free, so that waiting work takes none.
        self._turns = asyncio.Semaphore(_THREADS)

    async def run(self, work: Callable[[], T], claim: Claim, input_bytes: int, working_bytes: int = 0) -> T:
        """Raises `ApiError` if the budget has no room for `working_bytes`."""
        if input_bytes <= INLINE_BYTES:
            return work()
        async with self._turns:
            claim.require(working_bytes)
            try:
                return await asyncio.get_running_loop().run_in_executor(self.executor, work)
            finally:
                claim.shrink(working_bytes)

    async def tokenize(self, drafts: Sequence[PromptDraft], model: TextModel, claim: Claim) -> list[Prompt]:
        """`claim` then covers the prompts. Raises `ApiError`."""
        size = sum(draft.size for draft in drafts)
        claim.require(size)
        prompts = []
        for draft in drafts:
            working_bytes = 0
            if draft.text is not None and size > INLINE_BYTES:
                # Count first, so that a prompt which is far too long gets that error, and not one about memory.
                tokens = await self.run(partial(most_tokens, draft, model), claim, draft.size)
                working_bytes = tokenizing_bytes(len(draft.text.encode(errors="replace")), tokens)
            prompts.append(await self.run(partial(tokenized, draft, model), claim, size, working_bytes))
            claim.require(LISTED_TOKEN_BYTES * len(prompts[-1].tokens))
        return prompts
