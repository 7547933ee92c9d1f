"""The stand-ins' model, and its replies in OpenAI's shapes. A prompt's tokens are its UTF-8 bytes."""

import zlib
from dataclasses import dataclass

MODEL = "stand-in"
STOPS_AT_ONCE = "[stop]"  # A prompt that ends so gets one token, and the finish reason `stop`.
CHAT = "/v1/chat/completions"


def sample(prompt, count, seed=None):
    """Each token depends on all the text before it, so a wrong prompt or seed gives a wrong answer."""
    tokens = []
    for _ in range(count):
        tokens.append(f" w{zlib.crc32(f'{seed}{prompt}'.encode()) % 10000}")
        prompt += tokens[-1]
    return tokens


def expected_text(prompt, count, seed=None):
    return "".join(sample(prompt, count, seed))


def as_text(prompt):
    return prompt if isinstance(prompt, str) else bytes(prompt).decode()


def as_batch(prompt):
    single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return [as_text(item) for item in ([prompt] if single else prompt)]


def prompts_of(body):
    if "messages" in body:
        return ["\n".join(message["content"] for message in body["messages"])]
    return as_batch(body["prompt"])


def limit_of(body):
    return body.get("max_completion_tokens") or body.get("max_tokens") or 16


@dataclass
class Choice:
    tokens: list
    finish_reason: str


def generate(prompt, limit, seed=None, ignore_eos=False):
    if prompt.endswith(STOPS_AT_ONCE) and not ignore_eos:
        return Choice(sample(prompt, 1, seed), "stop")
    return Choice(sample(prompt, limit, seed), "length")


class Completion:
    """The answer to an OpenAI request: `n` choices for each prompt, sample i with `seed + i`."""

    def __init__(self, path, body, reply_id, limit=None, cached=0):
        self.chat, self.body, prompts, seed = path == CHAT, body, prompts_of(body), body.get("seed")
        self.choices = [
            generate(prompt, limit or limit_of(body), None if seed is None else seed + i, body.get("ignore_eos"))
            for prompt in prompts
            for i in range(body.get("n") or 1)
        ]
        self.head = {
            "id": f"{'chatcmpl' if self.chat else 'cmpl'}-{reply_id}",
            "created": 1,
            "model": body.get("model"),
        }
        read, written = sum(len(p.encode()) for p in prompts), sum(len(c.tokens) for c in self.choices)
        self.usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        self.usage["prompt_tokens_details"] = {"cached_tokens": cached}

    def whole(self):
        choices = [
            self._choice(index, "message", "".join(choice.tokens), choice.finish_reason)
            for index, choice in enumerate(self.choices)
        ]
        kind = "chat.completion" if self.chat else "text_completion"
        return {**self.head, "object": kind, "choices": choices, "usage": self.usage}

    def events(self):
        head = {**self.head, "object": "chat.completion.chunk" if self.chat else "text_completion"}
        for position in range(max(len(choice.tokens) for choice in self.choices)):
            for index, choice in enumerate(self.choices):
                if position < len(choice.tokens):
                    reason = choice.finish_reason if position == len(choice.tokens) - 1 else None
                    yield {**head, "choices": [self._choice(index, "delta", choice.tokens[position], reason)]}
        if (self.body.get("stream_options") or {}).get("include_usage"):
            yield {**head, "choices": [], "usage": self.usage}

    def _choice(self, index, chat_key, text, finish_reason):
        content = {chat_key: {"role": "assistant", "content": text}} if self.chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
