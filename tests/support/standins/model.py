"""The stand-ins' model, and its replies. A word that the model writes is one token, and so is any other byte."""

import re
import zlib
from dataclasses import dataclass

MODEL = "stand-in"
STOPS_AT_ONCE = "[stop]"  # A prompt that ends so gets one token, and the finish reason `stop`.
CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
_FIRST_WORD = 256
_TOKEN = re.compile(rb" w([1-9]\d{0,3}|0)|.", re.DOTALL)


def sample(prompt, count, seed=None, adapter=None):
    """Each token depends on all the text before it, so a wrong prompt, seed or adapter gives a wrong answer."""
    tokens = []
    for _ in range(count):
        context = f"{adapter or ''}{seed}{prompt}"
        tokens.append(f" w{zlib.crc32(context.encode()) % 10000}")
        prompt += tokens[-1]
    return tokens


def expected_text(prompt, count, seed=None, adapter=None):
    return "".join(sample(prompt, count, seed, adapter))


def tokenize(text):
    return [_FIRST_WORD + int(token[1]) if token[1] else ord(token[0]) for token in _TOKEN.finditer(text.encode())]


def as_text(prompt):
    if isinstance(prompt, str):
        return prompt
    pieces = (bytes([token]) if token < _FIRST_WORD else b" w%d" % (token - _FIRST_WORD) for token in prompt)
    return b"".join(pieces).decode(errors="replace")


def as_batch(prompt):
    single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return [as_text(item) for item in ([prompt] if single else prompt)]


def prompts_of(body):
    """A chat's prompt is its messages, one a line. A message that is to be continued follows with no break."""
    if "messages" not in body:
        return as_batch(body["prompt"])
    texts = [_text_of(message["content"]) for message in body["messages"]]
    begun = texts.pop() if body.get("continue_final_message") else ""
    return ["\n".join(texts) + begun]


def _text_of(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


def limit_of(body):
    return body.get("max_completion_tokens") or body.get("max_tokens") or 16


@dataclass
class Choice:
    prompt: str
    tokens: list
    finish_reason: str


def generate(prompt, limit, seed=None, ignore_eos=False, adapter=None):
    if prompt.endswith(STOPS_AT_ONCE) and not ignore_eos:
        return Choice(prompt, sample(prompt, 1, seed, adapter), "stop")
    return Choice(prompt, sample(prompt, limit, seed, adapter), "length")


class Reply:
    """One answer, whole or as events. The server paces its steps, and may abort it between two of them."""

    choices = ()
    is_named = False  # Each event has an `event:` line, and no `[DONE]` follows the last.
    aborts_with_token = False  # An abort takes effect with the next token, and not in an event of its own.

    @property
    def steps(self):
        return max(len(choice.tokens) for choice in self.choices)

    def abort(self, position):
        """Makes the step at `position` the last."""
        for choice in self.choices:
            if position < len(choice.tokens):
                last = choice.tokens[position] if self.aborts_with_token else ""
                choice.tokens[position:] = [last]
                choice.finish_reason = "abort"

    def opening(self):
        return []

    def step(self, position):
        raise NotImplementedError

    def closing(self):
        return []

    def whole(self):
        raise NotImplementedError

    def events(self):
        yield from self.opening()
        for position in range(self.steps):
            yield from self.step(position)
        yield from self.closing()


class Completion(Reply):
    """The answer to an OpenAI request: `n` choices for each prompt, sample i with `seed + i`."""

    greets = False  # A chat stream begins with an event that has only the role.
    finishes_apart = False  # A chat stream has its finish reason in an event with no content.

    def __init__(self, path, body, reply_id, limit=None, cached=0, adapter=None):
        self.chat = path == CHAT
        self.body = body
        self.has_prompt_logprobs = True  # Only the worker that reads the prompt has them.
        prompts = prompts_of(body)
        first_seed = body.get("seed")
        seeds = [None if first_seed is None else first_seed + i for i in range(body.get("n") or 1)]
        self.choices = [
            generate(prompt, limit or limit_of(body), seed, body.get("ignore_eos"), adapter)
            for prompt in prompts
            for seed in seeds
        ]
        self.head = {
            "id": f"{'chatcmpl' if self.chat else 'cmpl'}-{reply_id}",
            "created": 1,
            "model": body.get("model"),
        }
        self.usage = {"prompt_tokens": sum(len(tokenize(prompt)) for prompt in prompts)}
        self._count_output()
        self.usage["prompt_tokens_details"] = {"cached_tokens": cached}

    def abort(self, position):
        super().abort(position)
        self._count_output()

    def _count_output(self):
        written = sum(token != "" for choice in self.choices for token in choice.tokens)
        self.usage |= {"completion_tokens": written, "total_tokens": self.usage["prompt_tokens"] + written}

    def whole(self):
        choices = []
        for index, choice in enumerate(self.choices):
            if self.chat:
                content = {"message": {"role": "assistant", "content": "".join(choice.tokens)}}
            else:
                content = self._text(choice, choice.tokens, is_first=True)
            choices.append(_choice(index, content, choice.finish_reason))
        kind = "chat.completion" if self.chat else "text_completion"
        return {**self.head, "object": kind, "choices": choices, "usage": self.usage}

    def opening(self):
        if self.chat and self.greets:
            for index in range(len(self.choices)):
                yield self._event(_choice(index, {"delta": {"role": "assistant", "content": ""}}))

    def step(self, position):
        for index, choice in enumerate(self.choices):
            if position >= len(choice.tokens):
                continue
            token = choice.tokens[position]
            reason = choice.finish_reason if position == len(choice.tokens) - 1 else None
            if not self.chat:
                yield self._event(_choice(index, self._text(choice, [token], is_first=position == 0), reason))
                continue
            delta = {} if self.greets else {"role": "assistant"}
            if token:
                delta["content"] = token
            yield self._event(_choice(index, {"delta": delta}, None if self.finishes_apart else reason))
            if reason and self.finishes_apart:
                yield self._event(_choice(index, {"delta": {}}, reason))

    def closing(self):
        if (self.body.get("stream_options") or {}).get("include_usage"):
            yield {**self._event(), "usage": self.usage}

    def _event(self, *choices):
        return {
            **self.head,
            "object": "chat.completion.chunk" if self.chat else "text_completion",
            "choices": [*choices],
        }

    def _text(self, choice, tokens, is_first):
        """A completion's text and logprobs. With `echo`, the prompt's come first; its first token has no logprob."""
        echoed = choice.prompt if is_first and self.body.get("echo") else ""
        content = {"text": echoed + "".join(tokens)}
        if self.body.get("logprobs") is not None:
            read = [as_text([token]) for token in tokenize(echoed)] if self.has_prompt_logprobs else []
            written = [token for token in tokens if token]
            logprobs = [-0.5 if position else None for position in range(len(read))] + [-0.25] * len(written)
            names = read + written
            content["logprobs"] = {
                "text_offset": [-1] * len(names),
                "token_logprobs": logprobs,
                "tokens": names,
                "top_logprobs": [logprob and {name: logprob} for name, logprob in zip(names, logprobs, strict=True)],
            }
        return content


def _choice(index, content, finish_reason=None):
    return {"index": index, "logprobs": None, **content, "finish_reason": finish_reason}


class Message(Reply):
    """The answer to a request in Anthropic's Messages API."""

    is_named = True
    abort_reason = None  # the `stop_reason` of an aborted reply

    def __init__(self, body, reply_id, limit=None, adapter=None):
        (prompt,) = prompts_of(body)
        self.choices = [generate(prompt, limit or limit_of(body), adapter=adapter)]
        self.head = {"id": f"msg_{reply_id}", "type": "message", "role": "assistant", "model": body.get("model")}

    def whole(self):
        (choice,) = self.choices
        content = [{"type": "text", "text": "".join(choice.tokens)}]
        reason = {"length": "max_tokens", "stop": "end_turn", "abort": self.abort_reason}[choice.finish_reason]
        usage = {"input_tokens": len(tokenize(choice.prompt)), "output_tokens": sum(map(bool, choice.tokens))}
        return {**self.head, "content": content, "stop_reason": reason, "usage": usage}

    def opening(self):
        usage = {**self.whole()["usage"], "output_tokens": 0}
        yield {"type": "message_start", "message": {**self.head, "content": [], "usage": usage}}
        yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}

    def step(self, position):
        if token := self.choices[0].tokens[position]:
            yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": token}}

    def closing(self):
        whole = self.whole()
        usage = {"output_tokens": whole["usage"]["output_tokens"]}
        yield {"type": "content_block_stop", "index": 0}
        yield {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": usage}
        yield {"type": "message_stop"}
