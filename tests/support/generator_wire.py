"""The generation path in one process: a real proxy on a thread, and generators that a test scripts."""

import asyncio
import contextlib
import json
import threading
import time

import msgspec

from fleet.proxy.server import Proxy
from frontends.api.registry import relayed_endpoints
from frontends.generation.prompts import most_tokens, tokenized
from frontends.generation.request import RequestDraft, read_request, with_prompts
from frontends.generation.tokenizer import LocalTokenizer
from frontends.proxy.request import ProxyRequest
from ipc.generation.messages import PROXY_SOCKET, Sampling, Submit
from ipc.generation.proxies import Proxies
from ipc.generation.server import GeneratorServer
from ipc.rundir import RunDir
from ipc.settings.generation import LocalModel, ProxySettings


@contextlib.contextmanager
def running_proxy(endpoint, settings=None, **options):
    proxy, stop = Proxy(endpoint, settings or ProxySettings(), **options), threading.Event()

    def run():
        while not stop.is_set():
            proxy.poll(0.01)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        proxy.close()


async def until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        await asyncio.sleep(0.002)
    return value


class Generator:
    """A generator's end that does nothing until the test looks at it."""

    def __init__(self, endpoint, name="generator-0", spawn_serial=0):
        self.end = GeneratorServer(endpoint, name, spawn_serial)
        self.streams = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end.close()

    def poll(self):
        self.streams += [stream for stream in self.end.receive() if not stream.ended]
        self.end.flush()
        return self

    async def joined(self):
        await until(lambda: self.poll().end.connected)

    async def take(self, count=1):
        await until(lambda: len(self.poll().streams) >= count)
        taken, self.streams = self.streams[:count], self.streams[count:]
        return taken

    def say(self, stream, tokens, end=None):
        for token in tokens:
            stream.emit(token)
        if end:
            stream.finish(end)
        self.end.flush()


class Heard:
    """A stream's listener."""

    def __init__(self):
        self.tokens, self.ends = [], []

    def on_delta(self, delta):
        self.tokens += delta.tokens
        if delta.end:
            self.ends.append(delta.end)

    def on_loss(self, loss):
        self.ends.append(loss)


class Reply:
    """A leg's receiver."""

    def __init__(self):
        self.status, self.body, self.ended, self.failures = None, b"", False, []

    def on_head(self, status, headers, events, length):
        self.status = status

    def on_body(self, data):
        self.body += data

    def on_end(self):
        self.ended = True

    def fail(self, reply):
        self.status = reply.status
        self.ended = True

    def on_failure(self, failure):
        self.failures.append(failure.fault)


def submit(**fields):
    return Submit(**{"stream": 0, "prompt": [1, 2, 3], "sampling": Sampling(max_tokens=10**6), **fields})


def events(body):
    assert body.endswith(b"data: [DONE]\n\n")
    return [json.loads(event.removeprefix(b"data: ")) for event in body.split(b"\n\n")[:-2]]


def parse_request(raw, model, *, chat):
    """The steps of a frontend in one call. The draft goes through JSON, as it does from a forked process."""
    draft = msgspec.json.decode(msgspec.json.encode(read_request(raw, model, chat=chat)), type=RequestDraft)
    for prompt in draft.prompts:
        most_tokens(prompt, model)
    return with_prompts(draft, [tokenized(prompt, model) for prompt in draft.prompts], model)


def proxy_request(path="/v1/completions", model="tiny", **body):
    endpoint = relayed_endpoints(())[path.encode()]
    return ProxyRequest(2**41, endpoint, path, b"POST", endpoint.path, b"", b"", json.dumps(body).encode(), model=model)


@contextlib.contextmanager
def started_tokenizer(run_dir, model_dir):
    proxies = Proxies(RunDir(run_dir).zmq_endpoint(PROXY_SOCKET), 30, "")
    with contextlib.closing(LocalTokenizer([LocalModel(name="tiny", directory=str(model_dir))], proxies)) as tokenizer:
        proxies.connect()
        yield tokenizer


def over_the_wire(message):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=Submit)
