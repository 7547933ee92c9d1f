"""Clients that never retry, and check every reply's exact text."""

import json
import random
import threading
import time
from dataclasses import dataclass

from tests.support.http import CHAT, COMPLETIONS, RawClient, Stream, post_bytes


@dataclass
class Loss:
    """A request that got no whole answer."""

    port: int  # the client's
    at: float
    cause: str
    silent: bool = False  # it looked like success, and was not
    connection: bool = False  # the connection broke, as opposed to an error reply


class Clients:
    def __init__(self, port, oracles, count, seed):
        """`oracles` maps a model to `(chat, prompt, tokens) -> the right text`."""
        self.whole, self.losses = 0, []
        self._port, self._oracles = port, oracles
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
            try:
                with RawClient(self._port, timeout=90) as client:
                    port = client.socket.getsockname()[1]
                    for _ in range(rng.choice((1, 5, 100))):
                        # Some pauses are long, so that reloads also meet idle connections.
                        if not self._ask(client, port, rng) or self._over.wait(rng.choice((0, 0, 0, 0.05, 1))):
                            break
            except (OSError, ValueError, IndexError) as error:
                self.losses.append(Loss(port, time.monotonic(), repr(error), connection=True))
                self._over.wait(0.05)

    def _ask(self, client, port, rng):
        """Returns whether the connection may be used again."""
        model, chat, streamed = rng.choice(sorted(self._oracles)), rng.random() < 0.5, rng.random() < 0.75
        prompt, tokens = f"story {rng.randrange(20)} " * rng.randint(1, 40) + str(rng.random()), rng.randint(1, 60)
        said = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        options = {"stream": True, "stream_options": {"include_usage": True}} if streamed else {}
        request = post_bytes(CHAT if chat else COMPLETIONS, {"model": model, **said, "max_tokens": tokens, **options})
        status, headers, body = client.send(request).read_reply()
        stream = Stream(body)
        if status != 200 or stream.error:
            self.losses.append(Loss(port, time.monotonic(), f"{model}: {status} {stream.error or body[:300]}"))
        else:
            if streamed:
                text, usage, ended = stream.text, stream.usage, stream.is_whole
            else:
                reply = json.loads(body)
                choice = reply["choices"][0]
                text, usage, ended = choice["message"]["content"] if chat else choice["text"], reply["usage"], True
            if ended and text == self._oracles[model](chat, prompt, tokens) and usage["completion_tokens"] == tokens:
                with self._lock:
                    self.whole += 1
            else:
                self.losses.append(Loss(port, time.monotonic(), f"{model}: wrong reply {body[-600:]}", silent=True))
        return headers["connection"] != "close"
