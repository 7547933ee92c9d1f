"""Turns a broken stream of an HTTP engine into a request for its remainder, where that is sound. No I/O."""

import json
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from frontends.api.completions import CHAT
from frontends.api.transcript import TextTranscript
from frontends.http import json_body
from frontends.http.json_body import Fields, value_of
from frontends.http.sse import DONE, data_of, event_of
from frontends.proxy.request import ProxyRequest
from ipc.engines import EngineProfile

_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
# With these fields, the rest of the answer is not simply what follows the text so far.
_UNSOUND = (
    *("echo", "suffix", "use_beam_search", "prompt_logprobs", "return_token_ids", "truncate_prompt_tokens"),
    *("functions", "prompt_embeds", "grammar", "json_schema", "regex", "ebnf", "structured_outputs", "structural_tag"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)


class CannotResume(Exception):
    """Its text is the reason, for the client."""


def check(request: ProxyRequest, transcript: TextTranscript) -> None:
    """Raises `CannotResume` if no engine could continue this stream."""
    if not request.body:
        raise CannotResume("the memory for resumption was used up")
    if not transcript.is_plain:
        raise CannotResume("it holds tool calls, reasoning or other output that is not plain text")
    if request.endpoint.expected_choices(request.body) != 1:
        raise CannotResume("it has several choices")
    if transcript.text and (field := _unsound_field(json_body.fields_or_none(request.body) or {})):
        raise CannotResume(f"the request has `{field}`")


def _unsound_field(fields: Fields) -> str | None:
    if value_of(fields, "tools") and value_of(fields, "tool_choice") != "none":
        return "tools"
    if value_of(fields, "response_format", {}) not in ({}, {"type": "text"}):
        return "response_format"
    if value_of(fields, "best_of", 1) != 1:
        return "best_of"
    return next((name for name in _UNSOUND if value_of(fields, name)), None)


@dataclass(frozen=True)
class Continuation:
    """The output that the client already has."""

    identity: dict[str, Any]
    text: str
    tokens: int  # how many `text` counts as
    token_ids: list[int] | None

    def request(self, original: ProxyRequest, profile: EngineProfile) -> ProxyRequest | None:
        """None when the token limit is already reached. Raises `CannotResume` if the prompt cannot be extended."""
        if not self.text:
            return original
        fields = json_body.fields_of(original.body)
        is_chat = original.endpoint is CHAT
        changes = self._chat(fields) if is_chat else self._completion(fields)
        limits = {name: value_of(fields, name) for name in _TOKEN_LIMITS}
        if not is_chat and "max_tokens" not in fields:
            limits["max_tokens"] = profile.default_completion_tokens
        for name, limit in limits.items():
            if type(limit) is int and limit > 0:
                if limit <= self.tokens:
                    return None
                changes[name] = limit - self.tokens
        if type(least := value_of(fields, "min_tokens")) is int:
            changes["min_tokens"] = max(least - self.tokens, 0)
        return replace(original, body=json_body.edit(original.body, changes))

    def rewrite(self, event: bytes) -> bytes:
        """Makes an event of the new attempt look like one of the first."""
        try:
            chunk = json.loads(data_of(event) or b"")
            if not isinstance(chunk.get("choices"), list):
                return event
            chunk.update(self.identity)
            for choice in chunk["choices"]:
                (choice.get("delta") or {}).pop("role", None)
            if chunk.get("usage"):
                self._carry_over(chunk["usage"])
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
            return event
        return event_of(bytes(json_body.raw(chunk)))

    def closing_events(self, original: ProxyRequest, prompt_tokens: int) -> bytes:
        """The end of a stream that broke after its last permitted token."""
        choice: dict[str, object] = {"index": 0, "finish_reason": "length"}
        if original.endpoint is CHAT:
            envelope = {**self.identity, "object": "chat.completion.chunk"}
            choice["delta"] = {}
        else:
            envelope = {**self.identity, "object": "text_completion"}
            choice["text"] = ""
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": self.tokens}
        usage["total_tokens"] = prompt_tokens + self.tokens
        chunks = ({**envelope, "choices": [choice]}, {**envelope, "choices": [], "usage": usage})
        return b"".join(event_of(bytes(json_body.raw(chunk))) for chunk in chunks) + event_of(DONE)

    def _carry_over(self, usage: dict[str, Any]) -> None:
        """Counts the text so far as output, though the new worker read it as prompt."""
        prompt = max(usage["prompt_tokens"] - self.tokens, 0)
        completion = usage["completion_tokens"] + self.tokens
        usage.update(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion)
        details = usage.get("prompt_tokens_details") or {}
        if details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], prompt)

    def _completion(self, fields: Fields) -> dict[str, object]:
        prompt = value_of(fields, "prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
            prompt = prompt[0]
        if isinstance(prompt, str):
            return {"prompt": prompt + self.text}
        if not isinstance(prompt, list) or self.token_ids is None:
            raise CannotResume("its prompt is token ids, and the engine has no /tokenize for the text so far")
        return {"prompt": prompt + self.token_ids}

    def _chat(self, fields: Fields) -> dict[str, object]:
        messages = value_of(fields, "messages")
        if not (isinstance(messages, list) and messages and isinstance(last := messages[-1], dict)):
            raise CannotResume("its messages cannot be extended")
        if last.get("role") != "assistant":
            messages.append({"role": "assistant", "content": self.text})
        elif value_of(fields, "continue_final_message") and isinstance(last.get("content"), str):
            last["content"] += self.text
        else:
            raise CannotResume("it ends in an assistant message, which engines treat differently")
        return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
