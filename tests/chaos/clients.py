"""Clients that never retry, and check every reply's exact text."""

import json
import random
import threading
import time
from dataclasses import dataclass

from tests.support.http import CHAT, COMPLETIONS, RawClient, Stream, post_bytes
from tests.support.standins.tool_caller import APIS, agent_request, answer_to, read_answer

KEY = "key-of-the-clients"
KEY_HEADER = b"x-api-key: %b\r\n" % KEY.encode()


@dataclass
class Loss:
    """A request that got no whole answer."""

    port: int  # the client's
    began: float
    at: float
    cause: str
    silent: bool = False  # it looked like success, and was not
    connection: bool = False  # the connection broke, as opposed to an error reply


def text_question(model, oracle, rng):
    """A path, a request, and a check of its reply. `oracle` is `(chat, prompt, tokens) -> the right text`."""
    chat = rng.random() < 0.5
    streamed = rng.random() < 0.75
    prompt = _prompt(rng)
    tokens = rng.randint(1, 60)
    said = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    options = {"stream": True, "stream_options": {"include_usage": True}} if streamed else {}

    def check(body):
        if streamed:
            stream = Stream(body)
            assert stream.is_whole
            text, usage = stream.text, stream.usage
        else:
            reply = json.loads(body)
            choice = reply["choices"][0]
            text, usage = choice["message"]["content"] if chat else choice["text"], reply["usage"]
        assert (text, usage["completion_tokens"]) == (oracle(chat, prompt, tokens), tokens)

    return CHAT if chat else COMPLETIONS, {"model": model, **said, "max_tokens": tokens, **options}, check


def agent_question(rng):
    """The same for a stream of reasoning, text and tool calls, as a chat, a message or a response."""
    api = rng.choice(APIS)
    prompt = _prompt(rng)

    def check(body):
        assert read_answer(api, body) == answer_to(prompt)

    return api, agent_request(api, prompt), check


def _prompt(rng):
    return f"story {rng.randrange(20)} " * rng.randint(1, 40) + str(rng.random())


class Clients:
    def __init__(self, port, questions, count, seed):
        """`questions` are functions like `agent_question`."""
        self.whole, self.losses = 0, []
        self._port, self._questions = port, questions
        self._over, self._lock = threading.Event(), threading.Lock()
        self._threads = [threading.Thread(target=self._run, args=(random.Random(f"{seed}/{n}"),)) for n in range(count)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        for thread in self._threads:
            thread.join()

    def _run(self, rng):
        while not self._over.is_set():
            port = 0
            began = time.monotonic()
            try:
                with RawClient(self._port, timeout=90) as client:
                    port = client.socket.getsockname()[1]
                    for _ in range(rng.choice((1, 5, 100))):
                        # Some pauses are long, so that reloads also meet idle connections.
                        if not self._ask(client, port, rng) or self._over.wait(rng.choice((0, 0, 0, 0.05, 1))):
                            break
                        began = time.monotonic()
            except (OSError, ValueError, IndexError) as error:
                self.losses.append(Loss(port, began, time.monotonic(), repr(error), connection=True))
                self._over.wait(0.05)

    def _ask(self, client, port, rng):
        """Returns whether the connection may be used again."""
        path, request, check = rng.choice(self._questions)(rng)
        began = time.monotonic()
        status, headers, body = client.send(post_bytes(path, request, KEY_HEADER)).read_reply()
        asked = f"{request['model']} on {path}"
        error = Stream(body).error
        if status != 200 or error:
            self.losses.append(Loss(port, began, time.monotonic(), f"{asked}: {status} {error or body[:300]}"))
        else:
            try:
                check(body)
            except (AssertionError, LookupError, TypeError, ValueError):
                self.losses.append(Loss(port, began, time.monotonic(), f"{asked}: wrong {body[-600:]}", silent=True))
            else:
                with self._lock:
                    self.whole += 1
        return headers["connection"] != "close"
