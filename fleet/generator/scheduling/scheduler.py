"""Continuous batching for any engine.

A step decodes every running sequence whose client keeps up, and prefills one chunk's worth of prompt.
A sequence takes memory as it grows. When memory or batch slots run out, a sequence is preempted, a paused one
first. It goes back to the queue, and later reloads its KV from the prefix cache or computes it again. One step is
in flight at a time, and `add`, `remove` and `deliver` may be called during that step.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass
from operator import attrgetter

from fleet.generator.engine import EngineInfo, Page
from fleet.generator.scheduling.prefix_cache import BLOCK_OVERHEAD_BYTES, PrefixCache
from fleet.generator.scheduling.sequence import Sequence
from fleet.generator.scheduling.step import Prefill, Save, Step, StepResult
from ipc.generation.messages import End
from ipc.settings.generator import BLOCK_TOKENS, BatchingSettings

_MIN_PREFILL_COST = 8  # in tokens; even the shortest prefill reads all the weights
_queue_order = attrgetter("queue_order")


@dataclass(frozen=True, kw_only=True)
class SchedulerLimits:
    """The engine's limits combined with the `batching` settings."""

    vocab_size: int
    max_context: int
    max_sequences: int
    prefill_chunk: int
    running_tokens: int
    cache_blocks: int
    queued_sequences: int = 8192
    queued_tokens: int = 2**24

    @classmethod
    def of(cls, info: EngineInfo, batching: BatchingSettings, max_context: int | None = None) -> "SchedulerLimits":
        block_bytes = info.kv_bytes_per_token * BLOCK_TOKENS + BLOCK_OVERHEAD_BYTES
        return cls(
            vocab_size=info.vocab_size,
            max_context=min(max_context or info.max_context, info.max_context),
            max_sequences=min(batching.max_sequences or info.max_sequences, info.max_sequences),
            prefill_chunk=batching.prefill_chunk or info.prefill_chunk,
            running_tokens=batching.running_bytes // info.kv_bytes_per_token,
            cache_blocks=batching.cache_bytes // block_bytes if info.kv_format else 0,
        )


class Scheduler:
    """Plans each step from the waiting and running sequences, and applies its result."""

    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.cache = PrefixCache(limits.cache_blocks)
        self.batch_size = 0
        self._waiting: list[Sequence] = []
        self._waiting_tokens = 0
        self._running: dict[Sequence, None] = {}
        self._running_tokens = 0
        self._to_close: list[Sequence] = []
        self._shortest_first = False

    def early_end(self, sequence: Sequence) -> tuple[End, str] | None:
        """The end and message for a new sequence that cannot or need not run; None if it can be added."""
        limits = self.limits
        tokens = sequence.tokens
        sampling = sequence.stream.submit.sampling
        length = len(tokens)
        if not length:
            return End.REJECTED, "The prompt is empty."
        for name, ids in (("prompt", tokens), ("logit_bias", sampling.logit_bias)):
            if ids and not 0 <= min(ids) <= max(ids) < limits.vocab_size:
                return End.REJECTED, f"The {name} has a token id outside the model's 0 to {limits.vocab_size - 1}."
        prompt = sequence.prompt_length
        if prompt >= limits.max_context:
            return End.REJECTED, f"The prompt has {prompt} tokens, and the context length is {limits.max_context}."
        if prompt >= limits.running_tokens:
            return End.REJECTED, (
                f"The prompt has {prompt} tokens, and the generator's KV memory holds {limits.running_tokens}. "
                "The setting batching.running_bytes raises that."
            )
        if length >= self._max_length(sequence):
            return End.LENGTH, ""
        if self._waiting and (
            len(self._waiting) >= limits.queued_sequences or self._waiting_tokens + length > limits.queued_tokens
        ):
            return End.BUSY, "The generator's queue is full."
        return None

    def add(self, sequence: Sequence) -> None:
        sequence.max_length = self._max_length(sequence)
        insort(self._waiting, sequence, key=_queue_order)
        self._waiting_tokens += len(sequence.tokens)

    def remove(self, sequence: Sequence) -> None:
        if sequence.removed:
            return
        sequence.removed = True
        if sequence in self._running:
            self._close(sequence)
        else:
            self._dequeue(sequence)

    def deliver(self, sequence: Sequence, page: Page) -> None:
        """Adds the next transferred page to a sequence. The pages cover all of its tokens but the last."""
        if not sequence.removed:
            self._append_page(sequence, page, min(BLOCK_TOKENS, sequence.remaining - 1))

    def plan(self) -> Step:
        step = Step()
        self._make_room_to_grow()
        self._admit(step)
        prefilling = []
        for sequence in self._running:
            if sequence.fetching:
                continue
            remaining = len(sequence.tokens) - sequence.computed
            # Decode only after the prompt. Its last token is always prefilled, so a cache hit changes no rounding.
            if remaining == 1 and sequence.computed >= sequence.prompt_length and sequence.send_page is None:
                if sequence.stream.writable:
                    step.decode.append(sequence)
                    sequence.computed += 1
                    if not sequence.computed % BLOCK_TOKENS:
                        self._plan_saves(sequence, step)
            elif remaining and sequence.stream.writable:
                prefilling.append(sequence)
        if prefilling:
            self._plan_prefills(prefilling, step)
        for sequence in self._running:
            if sequence.pages_to_load:
                step.load.append((sequence, sequence.pages_to_load))
                sequence.pages_to_load = []
        step.close = self._to_close
        self._to_close = []
        self.batch_size = len(step.decode) + len(step.prefill)
        return step

    def complete(self, result: StepResult) -> list[Sequence]:
        """Returns the sequences that ended."""
        ended = [self._finish(sequence, End.FAILED, error) for sequence, error in result.failed.items()]
        ended += [self._finish(sequence, End.REJECTED, error) for sequence, error in result.rejected.items()]
        for (sequence, start, end), page in result.saved:
            self._publish_page(sequence, start, end, page)
        for sequence, (token, logprobs) in result.sampled:
            if sequence.removed:
                continue
            sequence.tokens.append(token)
            self._running_tokens += 1
            sequence.emitted = True
            sequence.stream.emit(token, logprobs)
            if token in sequence.stop_tokens:
                ended.append(self._finish(sequence, End.STOP))
            elif len(sequence.tokens) >= sequence.max_length:
                ended.append(self._finish(sequence, End.LENGTH))
        return ended

    def _max_length(self, sequence: Sequence) -> int:
        return min(sequence.max_length, self.limits.max_context, self.limits.running_tokens)

    def _finish(self, sequence: Sequence, end: End, error: str = "") -> Sequence:
        sequence.stream.finish(end, error)
        self.remove(sequence)
        return sequence

    def _dequeue(self, sequence: Sequence) -> None:
        index = bisect_left(self._waiting, sequence.queue_order, key=_queue_order)
        if self._waiting[index : index + 1] == [sequence]:  # A sequence that awaits its pull was never added.
            del self._waiting[index]
            self._waiting_tokens -= len(sequence.tokens)

    def _close(self, sequence: Sequence) -> None:
        del self._running[sequence]
        self._running_tokens -= len(sequence.tokens)
        self._to_close.append(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._close(sequence)
        sequence.computed = sequence.saved = 0
        sequence.pages_to_load = []
        self.add(sequence)

    def _make_room_to_grow(self) -> None:
        # Preempt until the KV fits. Only decoding sequences grow, so there is always one that is not transferring.
        while self._running_tokens > self.limits.running_tokens:
            movable = (sequence for sequence in self._running if not sequence.transferring)
            self._preempt(max(movable, key=lambda sequence: (not sequence.stream.writable, sequence.queue_order)))

    def _fits(self, sequence: Sequence) -> bool:
        # Keep a spare block for each running sequence, so that the new one is not preempted a step later.
        needed = self._running_tokens + len(sequence.tokens) + len(self._running) * BLOCK_TOKENS
        return len(self._running) < self.limits.max_sequences and needed <= self.limits.running_tokens

    def _admit(self, step: Step) -> None:
        while sequence := next((waiting for waiting in self._waiting if waiting.stream.writable), None):
            while not self._fits(sequence):
                paused = [other for other in self._running if not other.stream.writable and not other.transferring]
                if not paused:
                    return
                self._preempt(max(paused, key=_queue_order))
            self._dequeue(sequence)
            self._running[sequence] = None
            self._running_tokens += len(sequence.tokens)
            step.open.append(sequence)
            self._reuse_cached(sequence)
            if start_fetch := sequence.start_fetch:
                sequence.start_fetch = None
                sequence.fetching = True
                start_fetch(sequence.computed)

    def _reuse_cached(self, sequence: Sequence) -> None:
        # Leave out the last token of a sequence that samples. The engine has to compute that token for the logits.
        reserved = 0 if sequence.send_page else 1
        while sequence.computed == sequence.saved and sequence.remaining - reserved >= BLOCK_TOKENS:
            page = self.cache.find(*sequence.block(sequence.computed))
            if page is None:
                return
            self._append_page(sequence, page, BLOCK_TOKENS)
            if not sequence.emitted:
                stream = sequence.stream
                stream.cached_tokens = min(stream.cached_tokens + BLOCK_TOKENS, sequence.prompt_length)

    def _append_page(self, sequence: Sequence, page: Page, tokens: int) -> None:
        start = sequence.computed
        sequence.pages_to_load.append(page)
        sequence.computed += tokens
        if tokens == BLOCK_TOKENS:
            sequence.saved = sequence.computed
        self._publish_page(sequence, start, sequence.computed, page)

    def _publish_page(self, sequence: Sequence, start: int, end: int, page: Page) -> None:
        if end - start == BLOCK_TOKENS:
            self.cache.insert(*sequence.block(start), page)
        if sequence.send_page and not sequence.removed:
            sequence.send_page(start, page)

    def _plan_prefills(self, prefilling: list[Sequence], step: Step) -> None:
        # Alternate between shortest first and oldest first, so that neither short nor long prompts starve.
        self._shortest_first = not self._shortest_first
        if self._shortest_first:
            prefilling.sort(key=lambda sequence: (sequence.queue_order[0], sequence.remaining))
        else:
            prefilling.sort(key=_queue_order)
        budget = self.limits.prefill_chunk
        for sequence in prefilling:
            self._reuse_cached(sequence)  # Another sequence may have computed the same prefix since.
            start = sequence.computed
            end = min(sequence.computed + budget, len(sequence.tokens))
            finishes = end == len(sequence.tokens)
            if not finishes and step.prefill:
                return
            if start < end:
                step.prefill.append(Prefill(sequence, sequence.tokens[start:end], finishes and not sequence.send_page))
                sequence.computed = end
                budget -= max(end - start, _MIN_PREFILL_COST)
                self._plan_saves(sequence, step)

    def _plan_saves(self, sequence: Sequence, step: Step) -> None:
        chained = False
        while sequence.computed - sequence.saved >= BLOCK_TOKENS:
            start = sequence.saved
            sequence.saved += BLOCK_TOKENS
            block_hash, parent, _ = sequence.block(start)
            reachable = chained or parent is None or parent in self.cache
            chained = bool(self.cache.capacity) and reachable and block_hash not in self.cache
            if chained or sequence.send_page:
                step.save.append(Save(sequence, start, sequence.saved))
        if sequence.send_page and not sequence.remaining and sequence.saved < sequence.computed:
            step.save.append(Save(sequence, sequence.saved, sequence.computed))
