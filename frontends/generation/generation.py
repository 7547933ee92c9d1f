"""A request's progress: tokens in, reply bytes out, with no I/O.

It outlives the attempts that feed it. A choice keeps its tokens, its half-built character, its held-back text and its
parser, so after a failure the next attempt submits the tokens so far and the reply goes on with no gap or repeat.
"""

from array import array
from collections.abc import Iterator
from typing import Any

import msgspec

from frontends.generation.footprint import output_token_bytes
from frontends.generation.replies import ChatFormat, CompletionFormat, Format
from frontends.generation.request import GenerationRequest
from frontends.generation.scores import Scored, Scores
from frontends.generation.text.detokenizer import Detokenizer, Pieces
from frontends.generation.text.parser import ReplyParser, ReplyParts
from frontends.generation.text.stops import StopFilter
from ipc.generation.messages import GENERATE, GENERATE_CONSTRAINED, Delta, End, Logprobs, Submit

_encode = msgspec.json.Encoder().encode
_FINISH_REASONS = {End.STOP: "stop", End.LENGTH: "length"}


class Choice:
    """One sequence."""

    def __init__(self, index: int, request: GenerationRequest, pieces: Pieces, form: Format) -> None:
        prompt = request.prompts[index // request.n]
        self.index = index
        self.prompt = prompt.tokens
        self.sampling = request.samplings[index]
        self.tokens = array("I")
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.finish_reason: str | None = None
        self._format = form
        self._stream = request.stream
        self._before_text, self._after_text = form.plain_event(index)
        self._stop_tokens = frozenset(self.sampling.stop_token_ids)
        self._min_tokens = request.min_tokens
        self._stops = StopFilter(request.stops, request.keep_stop) if request.stops else None
        echoes_tokens = request.echo and prompt.text is None
        self._detokenizer = Detokenizer(
            pieces,
            skip_special=request.skip_special_tokens,
            kept=request.syntax.markers,
            starts_text=request.starts_text or echoes_tokens,
        )
        # A prompt of token ids can end inside a character, which the reply then completes.
        given = "" if request.chat else self._detokenizer.add_all(self.prompt if echoes_tokens else self.prompt[-3:])
        # What has not been sent yet. Without streaming, that is everything.
        self._parts = ReplyParts(request.syntax)
        if request.echo:
            self._parts.add_content(given if prompt.text is None else prompt.text)
        self._parser = ReplyParser(request.syntax, self._parts) if any(request.syntax) else None
        self.scores = None if self.sampling.logprobs is None else Scores()
        self._offset = 0
        self._started = False

    def take(self, delta: Delta) -> bytes:
        """Returns the events for it, one a token, if the reply is streamed."""
        events = b""
        if not self._started:
            self._started = True
            self.cached_tokens = min(delta.cached_tokens, len(self.prompt))
            if self._stream:
                events = self._format.opening_event(self.index)
        for position, token in enumerate(delta.tokens):
            text = self._advance(token, delta.logprobs[position] if delta.logprobs else None)
            if self._stream and self.scores is None and not (self.finish_reason or self._parser or self._parts.content):
                events += self._before_text + _encode(text) + self._after_text
                continue
            events += self._emit(text)
            if self.finish_reason:
                return events
        if delta.end is not None and delta.end in _FINISH_REASONS:  # by a limit of the engine's own
            self.finish_reason = _FINISH_REASONS[delta.end]
            events += self._emit("")
        return events

    def whole(self) -> dict[str, Any]:
        return self._unsent(whole=True)

    def _unsent(self, *, whole: bool) -> dict[str, Any]:
        choice = self._format.choice(self.index, self._parts, self.finish_reason, whole=whole)
        if self._stops and self._stops.stopped:
            choice["stop_reason"] = self._stops.stopped
        return choice

    def _advance(self, token: int, logprobs: Logprobs | None) -> str:
        # The end is found here rather than awaited, so that no failure can fall between it and the last token.
        self.tokens.append(token)
        if token in self._stop_tokens:
            text = ""
            self.finish_reason = "stop"
        else:
            text = self._detokenizer.add(token)
            if len(self.tokens) >= self.sampling.max_tokens:
                self.finish_reason = "length"
        if logprobs is not None and self.scores is not None:
            self.scores.add(Scored(token, logprobs, self._offset))
            self._offset += len(text)
        if self._stops:
            text = self._stops.add(text, may_stop=len(self.tokens) > self._min_tokens)
            if self._stops.stopped:
                self.finish_reason = "stop"
        return text

    def _emit(self, text: str) -> bytes:
        if self.finish_reason and self._stops:
            text += self._stops.held
        if self._parser:
            self._parse(self._parser, text)
        else:
            self._parts.add_content(text)
        if not self._stream:
            return b""
        event = self._format.event(self._unsent(whole=False), self.scores.take() if self.scores else None)
        self._parts.mark_sent()
        return event

    def _parse(self, parser: ReplyParser, text: str) -> None:
        parts = self._parts
        was_reasoning = parts.is_reasoning
        parser.feed(text, is_last=self.finish_reason is not None)
        if was_reasoning or parts.is_reasoning:
            self.reasoning_tokens = len(self.tokens)  # Reasoning comes first.
        if parts.has_extra_call or (self.finish_reason == "stop" and parts.last_call_is_whole):
            self.finish_reason = "tool_calls"


class Generation:
    """All the choices of one request."""

    def __init__(self, request_id: int, model: str, request: GenerationRequest, pieces: Pieces) -> None:
        self.stream = request.stream
        self.corrupted = False  # A bug lost some of its output, so that going on would leave a gap.
        self.token_bytes = output_token_bytes(request)
        self._id = request_id
        self._n = request.n
        self._cache_salt = request.cache_salt
        self._constraints = request.constraints
        self._may_reason = request.syntax.reasoning is not None
        self._format = (ChatFormat if request.chat else CompletionFormat)(request_id, model, pieces)
        self._choices = [Choice(index, request, pieces, self._format) for index in range(len(request.samplings))]

    @property
    def output_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self._choices)

    def unfinished(self) -> list[Choice]:
        return [choice for choice in self._choices if choice.finish_reason is None]

    def submit(self, choice: Choice, priority: int) -> Submit:
        return Submit(
            stream=0,
            request_id=self._id,
            prompt=choice.prompt,
            output=choice.tokens.tolist(),
            sampling=choice.sampling,
            cache_salt=self._cache_salt,
            priority=max(-(2**63), min(priority, 2**63 - 1)),
            task=GENERATE_CONSTRAINED if self._constraints else GENERATE,
            payload=self._constraints,
        )

    def ending(self) -> Iterator[bytes]:
        """Once every choice has finished: a stream's last events, or else the whole reply in pieces."""
        once_per_prompt = self._choices[:: self._n]
        prompt_tokens = sum(len(choice.prompt) for choice in once_per_prompt)
        completion_tokens = self.output_tokens
        usage: dict[str, Any] = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in once_per_prompt)},
        }
        if self._may_reason:
            reasoning_tokens = sum(choice.reasoning_tokens for choice in self._choices)
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        if self.stream:
            return iter([self._format.closing_events(usage)])
        return self._format.whole(((choice.whole(), choice.scores) for choice in self._choices), usage)
