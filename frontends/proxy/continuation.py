"""Turns a broken stream of an HTTP engine into a request for its remainder, where that is sound. No I/O."""

from collections.abc import Callable
from typing import Any, NamedTuple

from frontends.api.chunks import Json
from frontends.api.completions import CHAT
from frontends.api.request_fields import CONSTRAINT_FIELDS, forces_call, is_constraint
from frontends.http import json_body
from frontends.http.json_body import Fields, value_of
from frontends.http.sse import DONE, event_of
from frontends.proxy.request import ProxyRequest
from frontends.proxy.splice import REASONING_FIELDS, CannotResume, Splice
from ipc.engines import EngineProfile

CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
# With these fields, the rest of the answer is not simply what follows the output so far.
_UNSOUND = (
    *("echo", "suffix", "use_beam_search", "prompt_logprobs", "truncate_prompt_tokens", "functions", "stop_regex"),
    *("input_ids", "prompt_embeds", "session_params"),
    *("return_token_ids", "return_prompt_text", "return_output_ids_in_sglext"),
)


class Prefill(NamedTuple):
    """What puts the output so far at the end of a request's prompt."""

    changes: Callable[[Fields], Json | None]  # of the request's fields; None if they allow none
    tokens: int  # the length of that output


def can_continue(fields: Fields, *, has_text: bool) -> bool:
    """Whether an engine that reads the output so far as prompt would write the rest of the same answer."""
    if value_of(fields, "best_of", 1) != 1 or any(value_of(fields, name) for name in _UNSOUND):
        return False
    if value_of(fields, "include_reasoning") is False:  # The output so far lacks the hidden reasoning.
        return False
    # A grammar starts where reasoning ends, and cannot start in the middle of its own output.
    is_constrained = any(is_constraint(value_of(fields, name)) for name in CONSTRAINT_FIELDS)
    return not (has_text and (is_constrained or forces_call(value_of(fields, "tool_choice"))))


class Continuation(Splice):
    """A request whose prompt ends in the output that the client already has."""

    def __init__(self, identity: Json, prefill: Prefill, *, has_text: bool) -> None:
        super().__init__(identity)
        self._changes, self._tokens = prefill
        self._has_text = has_text

    def body(self, original: ProxyRequest, profile: EngineProfile) -> bytes | None:
        """None for a request that cannot be continued. Empty when the token limit is already reached."""
        fields = json_body.fields_or_none(original.body)
        changes = self._changes(fields) if fields and can_continue(fields, has_text=self._has_text) else None
        if not (fields and changes):
            return None
        limits = {name: value_of(fields, name) for name in _TOKEN_LIMITS}
        if original.endpoint is not CHAT and "max_tokens" not in fields:
            limits["max_tokens"] = profile.default_completion_tokens
        for name, limit in limits.items():
            if type(limit) is int and limit > 0:
                if limit <= self._tokens:
                    return b""
                changes[name] = limit - self._tokens
        if type(least := value_of(fields, "min_tokens")) is int:
            changes["min_tokens"] = max(least - self._tokens, 0)
        return json_body.edit(original.body, changes)

    def closing_events(self, original: ProxyRequest, prompt_tokens: int) -> bytes:
        """The end of a stream that broke after its last permitted token."""
        choice: dict[str, object] = {"index": 0, "finish_reason": "length"}
        if original.endpoint is CHAT:
            envelope = {**self._identity, "object": "chat.completion.chunk"}
            choice["delta"] = {}
        else:
            envelope = {**self._identity, "object": "text_completion"}
            choice["text"] = ""
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": self._tokens}
        usage["total_tokens"] = prompt_tokens + self._tokens
        chunks = ({**envelope, "choices": [choice]}, {**envelope, "choices": [], "usage": usage})
        return b"".join(event_of(bytes(json_body.raw(chunk))) for chunk in chunks) + event_of(DONE)

    def _fit(self, chunk: Json) -> bool:
        for choice in chunk["choices"]:
            if self._has_text and any(map((choice.get("delta") or {}).get, REASONING_FIELDS)):
                raise CannotResume("the next worker took the rest of the answer for reasoning")
        if chunk.get("usage"):
            self._carry_over(chunk["usage"])
        return True

    def _carry_over(self, usage: dict[str, Any]) -> None:
        """Counts the text so far as output, though the new worker read it as prompt."""
        prompt = max(usage["prompt_tokens"] - self._tokens, 0)
        completion = usage["completion_tokens"] + self._tokens
        usage.update(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion)
        details = usage.get("prompt_tokens_details") or {}
        if details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], prompt)


def extend_prompt(fields: Fields, text: str, ids: list[int] | None) -> Json | None:
    prompt = value_of(fields, "prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        prompt = prompt[0]
    if isinstance(prompt, str):
        return {"prompt": prompt + text}
    return {"prompt": prompt + ids} if isinstance(prompt, list) and ids else None


def extend_chat(fields: Fields, text: str) -> Json | None:
    messages = value_of(fields, "messages")
    if not (isinstance(messages, list) and messages and isinstance(last := messages[-1], dict)):
        return None
    if last.get("role") != "assistant":
        messages.append({"role": "assistant", "content": text})
    elif value_of(fields, "continue_final_message") and isinstance(last.get("content"), str):
        last["content"] += text
    else:
        return None  # Engines differ in what they make of a last assistant message.
    return {"messages": messages, **CONTINUE}
