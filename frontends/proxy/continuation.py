"""Turns a broken stream of an HTTP engine into a request for its remainder, where that is sound. No I/O."""

import json
from dataclasses import dataclass, replace
from typing import Any

from frontends.api.transcript import Transcript
from frontends.http import json_body
from frontends.http.json_body import Fields, value_of
from frontends.http.sse import data_of, event_of
from frontends.proxy.ports import CHAT, COMPLETIONS, ProxyRequest
from ipc.workers import Worker

_CHAT_ENGINES = ("vllm", "sglang", "llamacpp")
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
# With these, the rest of the answer is not simply what follows the text so far.
_UNSOUND = (
    *("echo", "suffix", "use_beam_search", "prompt_logprobs", "return_token_ids", "truncate_prompt_tokens"),
    *("functions", "prompt_embeds", "grammar", "json_schema", "regex", "ebnf", "structured_outputs", "structural_tag"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
# What vLLM, SGLang and TensorRT-LLM assume, as OpenAI does, for a completion with no limit.
_DEFAULT_COMPLETION_TOKENS = 16


def expected_choices(call: ProxyRequest) -> int:
    if call.path not in (CHAT, COMPLETIONS):
        return 1
    try:
        fields = json_body.fields_of(call.body)
        prompt, samples = value_of(fields, "prompt"), value_of(fields, "n", 1)
    except (ValueError, RecursionError):
        return 1
    prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    return prompts * samples if isinstance(samples, int) else 1


def can_continue(worker: Worker, call: ProxyRequest, transcript: Transcript) -> bool:
    if worker.spec.kind != "http":
        return False
    if call.path != CHAT or not transcript.text:
        return True
    told = worker.spec.continue_chat
    return worker.facts.name in _CHAT_ENGINES if told is None else told


def obstacle(call: ProxyRequest, transcript: Transcript) -> str | None:
    """Why no engine could continue this stream; None if one could."""
    if call.path not in (CHAT, COMPLETIONS):
        return "streams of this route cannot be continued"
    if not call.body:
        return "the memory for resumption was used up"
    if not transcript.plain:
        return "it holds tool calls, reasoning or other output that is not plain text"
    if expected_choices(call) != 1:
        return "it has several choices"
    if not transcript.text:
        return None
    fields = json_body.fields_of(call.body)
    if value_of(fields, "tools") and value_of(fields, "tool_choice") != "none":
        return "the request has `tools`"
    if value_of(fields, "response_format", {}) not in ({}, {"type": "text"}):
        return "the request has `response_format`"
    if value_of(fields, "best_of", 1) != 1:
        return "the request has `best_of`"
    return next((f"the request has `{name}`" for name in _UNSOUND if value_of(fields, name)), None)


@dataclass(frozen=True)
class Continuation:
    original: ProxyRequest
    identity: dict[str, Any]
    text: str
    tokens: int  # how many `text` counts as
    token_ids: list[int] | None

    def request(self, worker: Worker) -> ProxyRequest | None:
        """None when the token limit is already reached. Raises `ValueError` if the prompt cannot be extended."""
        if not self.text:
            return self.original
        fields = json_body.fields_of(self.original.body)
        changes = self._chat(fields) if self.original.path == CHAT else self._completion(fields)
        limits = {name: value_of(fields, name) for name in _TOKEN_LIMITS}
        defaults = self.original.path == COMPLETIONS and worker.facts.name in ("vllm", "sglang", "trtllm")
        if defaults and "max_tokens" not in fields:
            limits["max_tokens"] = _DEFAULT_COMPLETION_TOKENS
        for name, limit in limits.items():
            if type(limit) is int and limit > 0:
                if limit <= self.tokens:
                    return None
                changes[name] = limit - self.tokens
        if type(least := value_of(fields, "min_tokens")) is int:
            changes["min_tokens"] = max(least - self.tokens, 0)
        return replace(self.original, body=json_body.edit(self.original.body, changes))

    def rewrite(self, event: bytes) -> bytes:
        """Makes an event of the new leg look like one of the first."""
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

    def closing_events(self, prompt_tokens: int) -> bytes:
        """The end of a stream that broke after its last permitted token."""
        chat = self.original.path == CHAT
        envelope = {**self.identity, "object": "chat.completion.chunk" if chat else "text_completion"}
        choice = {"index": 0, "delta" if chat else "text": {} if chat else "", "finish_reason": "length"}
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": self.tokens}
        usage["total_tokens"] = prompt_tokens + self.tokens
        chunks = ({**envelope, "choices": [choice]}, {**envelope, "choices": [], "usage": usage})
        return b"".join(event_of(bytes(json_body.raw(chunk))) for chunk in chunks) + event_of(b"[DONE]")

    def _carry_over(self, usage: dict[str, Any]) -> None:
        prompt, completion = max(usage["prompt_tokens"] - self.tokens, 0), usage["completion_tokens"] + self.tokens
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
            raise ValueError("its prompt is token ids, and the engine has no /tokenize for the text so far")
        return {"prompt": prompt + self.token_ids}

    def _chat(self, fields: Fields) -> dict[str, object]:
        messages = value_of(fields, "messages")
        if not (isinstance(messages, list) and messages and isinstance(last := messages[-1], dict)):
            raise ValueError("its messages cannot be extended")
        if last.get("role") != "assistant":
            messages.append({"role": "assistant", "content": self.text})
        elif value_of(fields, "continue_final_message") and isinstance(last.get("content"), str):
            last["content"] += self.text
        else:
            raise ValueError("it ends in an assistant message, which engines treat differently")
        return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
