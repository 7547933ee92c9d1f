"""Embeddings and reranking: the inputs of all waiting requests are batched into the encoder's steps."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

import msgspec
import numpy as np

from fleet.generator.task_engine import Encoder, Floats, Integers, Refusal
from fleet.generator.tasks.core import Report, Step, TaskRunner
from fleet.generator.tasks.heads import Head
from ipc.generation.messages import End
from ipc.generation.server import ServerStream
from ipc.generation.tasks import Encoded, EncodeRequest, EncoderInput

_MAX_QUEUED_REQUESTS = 8192
_MAX_QUEUED_TOKENS = 2**23
_INPUT_OVERHEAD_TOKENS = 32  # An input's own memory, counted as this many tokens.
_FREE_PADDING_TOKENS = 256  # Padding up to this size costs less than another call of the engine.

_decode = msgspec.msgpack.Decoder(EncodeRequest).decode
_encode = msgspec.msgpack.Encoder().encode


class _Input(NamedTuple):
    tokens: Integers
    second_segment: int


class _Job:
    """One request's inputs that have not yet been put into a step."""

    def __init__(self, stream: ServerStream, inputs: list[_Input], dimensions: int | None) -> None:
        self.stream = stream
        self.waiting = deque(inputs)
        self.dimensions = dimensions
        self.queue_tokens = sum(len(each.tokens) + _INPUT_OVERHEAD_TOKENS for each in inputs)


_Batch = list[tuple[_Job, _Input]]


class EncodeRunner(TaskRunner):
    """Requests of one priority fill a step by turns, an input at a time, so that a long one delays no short one."""

    def __init__(self, encoder: Encoder, head: Head, step_tokens: int) -> None:
        self._encoder = encoder
        self._head = head
        self._step_tokens = step_tokens
        self._jobs: dict[ServerStream, _Job] = {}  # the least recently served first
        self._queued_tokens = 0

    @property
    def idle(self) -> bool:
        return not self._jobs

    def add(self, stream: ServerStream) -> None:
        request = _decode(stream.submit.payload)
        if not request.inputs:
            raise Refusal("The request has no input.")
        if request.dimensions is not None and not 1 <= request.dimensions <= self._head.width:
            raise Refusal(f"`dimensions` must be from 1 to {self._head.width} for this model.")
        job = _Job(stream, [self._checked(each) for each in request.inputs], request.dimensions)
        if len(self._jobs) >= _MAX_QUEUED_REQUESTS or self._queued_tokens + job.queue_tokens > _MAX_QUEUED_TOKENS:
            raise Refusal("The generator's queue is full.", End.BUSY)
        self._jobs[stream] = job
        self._queued_tokens += job.queue_tokens

    def remove(self, stream: ServerStream) -> None:
        if job := self._jobs.pop(stream, None):
            self._queued_tokens -= job.queue_tokens

    def plan(self) -> Step | None:
        batch: _Batch = []
        room = self._step_tokens
        for job in self._turns():
            room -= len(job.waiting[0].tokens)
            if room < 0 and batch:
                break
            batch.append((job, job.waiting.popleft()))
            self._jobs[job.stream] = self._jobs.pop(job.stream)
        if not batch:
            return None
        return Step({job.stream for job, _ in batch}, len(batch), partial(self._compute, batch))

    def _checked(self, given: EncoderInput) -> _Input:
        info = self._encoder.info
        if not 1 <= len(given.tokens) <= info.max_context:
            raise Refusal(f"An input has {len(given.tokens)} tokens, and the model takes 1 to {info.max_context}.")
        if min(given.tokens) < 0 or max(given.tokens) >= info.vocab_size:
            raise Refusal(f"A token id is outside the model's vocabulary of {info.vocab_size}.")
        return _Input(np.array(given.tokens, np.int64), given.second_segment)

    def _turns(self) -> Iterator[_Job]:
        """Yields a job for each input that may be taken next, until the caller has taken them all."""
        ready = sorted((job for job in self._jobs.values() if job.stream.writable), key=_priority)
        for _, same_priority in groupby(ready, _priority):
            turns = deque(same_priority)
            while turns:
                job = turns.popleft()
                if job.waiting:
                    yield job
                    turns.append(job)

    def _compute(self, batch: _Batch, report: Report) -> Callable[[], None]:
        lengths = [len(each.tokens) for _, each in batch]
        rows = [b""] * len(batch)
        for group in _similar_lengths(lengths):
            results = self._encode_padded([batch[place][1] for place in group])
            for place, result in zip(group, results, strict=True):
                rows[place] = self._head.shorten(result, batch[place][0].dimensions).astype("<f4").tobytes()
        return partial(self._deliver, batch, rows)

    def _encode_padded(self, inputs: list[_Input]) -> Floats:
        lengths = np.array([len(each.tokens) for each in inputs], np.int64)
        tokens = np.zeros((len(inputs), lengths.max()), np.int64)
        token_types = np.zeros_like(tokens)
        for row, each in enumerate(inputs):
            length = len(each.tokens)
            tokens[row, :length] = each.tokens
            token_types[row, length - each.second_segment : length] = 1
        return self._head.apply(self._encoder.encode(tokens, token_types, lengths), lengths)

    def _deliver(self, batch: _Batch, rows: list[bytes]) -> None:
        results: dict[_Job, list[bytes]] = {}
        for (job, _), row in zip(batch, rows, strict=True):
            results.setdefault(job, []).append(row)
        for job, own_rows in results.items():
            job.stream.emit_data(_encode(Encoded(own_rows)))
            if not job.waiting:
                job.stream.finish(End.STOP)
                self.remove(job.stream)


def _priority(job: _Job) -> int:
    return job.stream.submit.priority


def _similar_lengths(lengths: list[int]) -> Iterator[list[int]]:
    """Groups the places of the inputs, so that padding at most doubles a group's size."""
    group: list[int] = []
    tokens = 0
    for place in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if group:
            padding = lengths[group[0]] * (len(group) + 1) - tokens - lengths[place]
            if padding > max(tokens, _FREE_PADDING_TOKENS):
                yield group
                group = []
                tokens = 0
        group.append(place)
        tokens += lengths[place]
    yield group
