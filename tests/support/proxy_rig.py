"""The request path in one process, with a fake clock and no sockets.

The proxy, the coordinator's client and prefill/decode are real. A test plays the clients and the workers, and
decides when the coordinator's answers arrive.
"""

import asyncio
import itertools
import json
import os
from functools import partial

from msgspec.structs import replace

from frontends.api.errors import ApiError
from frontends.api.registry import relayed_endpoints
from frontends.disagg.attempt import PrefillDecodeAttempt
from frontends.http.messages import JSON_HEADERS, SSE_HEADERS
from frontends.http.sse import data_of, split_events
from frontends.memory.budget import Claim
from frontends.proxy.ports import ProxyDeps
from frontends.proxy.proxy import Proxy
from frontends.proxy.request import Attempt, Failure, ProxyRequest
from frontends.proxy.retry_budget import RetryBudget
from frontends.proxy.stats import Telemetry
from frontends.proxy.topology import TopologyView
from frontends.routing.coordinator_client import CoordinatorClient
from frontends.routing.local import LocalSelector
from ipc.counters import CounterReader, Counters, create_memory
from ipc.link import Declare, Finish, Ping, Pong, Select, Selected
from ipc.request_log import RequestLogWriter
from ipc.settings.frontend import RelaySettings, Timeouts
from ipc.settings.routing import Limits
from ipc.workers import EngineFacts, Topology, Worker, WorkerSpec

MODEL = "m"
CHAT = "/v1/chat/completions"
TICK_SECONDS = 0.5
TOKEN_ROUTES = ("/tokenize", "/detokenize", "/apply-template")


def engine(name, kind="vllm", state="healthy", unresponsive=False, **spec):
    spec = WorkerSpec(id=name, url=f"http://{name}:8000", **spec)
    return Worker(spec=spec, state=state, models=(MODEL,), facts=EngineFacts(name=kind), unresponsive=unresponsive)


def generator(name, state="healthy", **spec):
    return Worker(spec=WorkerSpec(id=name, kind="generator", supervised=True, **spec), state=state, models=(MODEL,))


def chat(**fields):
    return {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], **fields}


def event(data):
    return b"data: %b\n\n" % json.dumps(data).encode()


def chunk(text=None, finish=None, **delta):
    delta |= {} if text is None else {"content": text}
    return event({"id": "c", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})


def completion(text="Hi", finish="stop", **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish}
    return {"id": "c", "choices": [choice], "usage": {"prompt_tokens": 5, "completion_tokens": 1}, **fields}


class Client:
    """A `Sink` that fails on any call that the protocol forbids."""

    def __init__(self):
        self.exchange = None
        self.status = None
        self.headers = b""
        self.body = b""
        self.ending = None

    def reply(self, status, headers, body):
        self.start(status, headers, len(body))
        self.write(body)
        self.end()

    def start(self, status, headers, length):
        assert self.status is None and self.ending is None
        self.status = status
        self.headers = headers

    def write(self, data):
        assert self.status and self.ending is None
        self.body += data

    def end(self):
        self._end("ended")

    def abort(self):
        self._end("aborted")

    def hang_up(self):
        exchange = self.exchange
        self._end("hung up")
        exchange.cancel()

    def json(self):
        return json.loads(self.body)

    def events(self):
        payloads = (data_of(each) for each in split_events(self.body))
        return [json.loads(payload) for payload in payloads if payload and payload != b"[DONE]"]

    def text(self):
        choices = (choice for each in self.events() for choice in each.get("choices", ()))
        return "".join(choice["delta"].get("content") or "" for choice in choices)

    def _end(self, how):
        assert self.ending is None
        self.ending = how
        self.exchange = None


class Sent(Attempt):
    """A request that a worker has got. The test answers it."""

    def __init__(self, running, request, worker, receiver):
        self.path = request.path.decode()
        self.body = request.body
        self.stream = request.stream
        self.worker = worker.spec.id
        self.has_head = False
        self.paused = False
        self._running = running
        self._receiver = receiver
        running.append(self)

    def json(self):
        return json.loads(self.body)

    def cancel(self):
        self._take_receiver()

    def pause(self):
        self.paused = True

    def resume(self):
        self.paused = False

    def head(self, status=200, events=True, length=None):
        self.has_head = True
        self._receiver.on_head(status, SSE_HEADERS if events else JSON_HEADERS, events, length)

    def send(self, *parts):
        if not self.has_head:
            self.head()
        for part in parts:
            if self._receiver:
                self._receiver.on_body(part)

    def end(self):
        if receiver := self._take_receiver():
            receiver.on_end()

    def finish(self, *parts):
        self.send(*parts, chunk(finish="stop"), b"data: [DONE]\n\n")
        self.end()

    def reply(self, document, status=200):
        body = json.dumps(document).encode()
        self.head(status, events=False, length=len(body))
        self.send(body)
        self.end()

    def fail(self, fault):
        self._take_receiver().on_failure(Failure(fault, "it went away"))

    def _take_receiver(self):
        receiver = self._receiver
        self._receiver = None
        if receiver:
            self._running.remove(self)
        return receiver


class Workers:
    """A `Transport` and a `Tokenizer`. Generators take any chat or completion that has no tools."""

    output_tokens = 0

    def __init__(self):
        self.running = []
        self.answer_token_route = None  # Takes a path and a question. Without it, engines have no such routes.

    def fit(self, request, worker):
        return request

    def send(self, request, worker, receiver):
        assert request.tokenized or worker.spec.kind == "http", "a generator got a request that has no tokens"
        sent = Sent(self.running, request, worker, receiver)
        if sent.path in TOKEN_ROUTES:
            answer = (self.answer_token_route(sent.path, sent.json()),) if self.answer_token_route else ({}, 404)
            asyncio.get_running_loop().call_soon(lambda: sent in self.running and sent.reply(*answer))
        return sent

    async def for_generators(self, request):
        await asyncio.sleep(0)
        if b'"best_of"' in request.body or not request.endpoint.usage_on_request:
            raise ApiError(400, "`best_of` is not supported.")
        return replace(request, tokenized=self)

    async def token_key(self, request, block_tokens, styles):
        return None


class Coordinator:
    """The far end of the link, with the shared admission rules."""

    def __init__(self, rig, limits):
        self.silent = False
        self.ignores_needs = False
        self.outcomes = []  # (worker, outcome), for each reservation that was given back
        self.held = {}
        self.inbox = []
        self.outbox = []
        self.selector = LocalSelector(limits, {}, self._answer)
        self._rig = rig

    def turn(self):
        """Reads the frontend's messages and delivers the answers. Returns whether there were any."""
        if self.silent:
            return False
        while self.inbox:
            self._handle(self.inbox.pop(0), self._rig.now)
        answers = self.outbox
        self.outbox = []
        self._rig.selector.on_messages(answers)
        return bool(answers)

    def _handle(self, message, now):
        if isinstance(message, Select):
            self.held[message.req_id, message.role] = None
            self.selector.select(replace(message, requires=0) if self.ignores_needs else message, now)
        elif isinstance(message, Finish):
            if worker := self.held.pop((message.req_id, message.role), None):
                self.outcomes.append((worker, message.outcome))
            self.selector.finish(message, now)
        elif isinstance(message, Declare):
            self.held = {(each.req_id, each.role): each.worker for each in message.held}
            self.selector.declare(message.held, now)
        elif isinstance(message, Ping):
            self.outbox.append(Pong(message.serial))

    def _answer(self, answer):
        if isinstance(answer, Selected):
            self.held[answer.req_id, answer.role] = answer.worker
        else:
            del self.held[answer.req_id, answer.role]
        self.outbox.append(answer)


class Rig:
    def __init__(self, *workers, limits=None, timeouts=None, relay=None, aliases=None):
        limits = limits or Limits()
        relay = relay or RelaySettings()
        self.now = 1000.0
        self.next_id = itertools.count(2**41).__next__
        self.endpoints = relayed_endpoints(relay.extra_routes)
        self.workers = Workers()
        self.running = self.workers.running
        memory = create_memory()
        counters = Counters(memory, 0)
        self._reader = CounterReader(memory)
        request_log = RequestLogWriter(memory, 0)
        os.close(memory)
        topology = TopologyView(aliases or {})
        self.selector = CoordinatorClient(topology, limits, {}, counters, lambda: self.now)
        self.coordinator = Coordinator(self, limits)
        self.deps = ProxyDeps(
            now=lambda: self.now,
            topology=topology,
            selector=self.selector,
            transport=self.workers,
            tokenizer=self.workers,
            start_prefill_decode=partial(PrefillDecodeAttempt, next_id=self.next_id, max_local_prefill=0),
            telemetry=Telemetry(counters, request_log),
            retry_budget=RetryBudget(),
            timeouts=timeouts or Timeouts(),
            relay=relay,
            selection_timeout=limits.queue_timeout + 5,
            load_timeout=limits.load_timeout,
        )
        self.proxy = Proxy(self.deps)
        self.selector.on_topology.append(self.proxy.on_topology)
        self.set_workers(*workers)
        self.connect()

    def connect(self):
        self.selector.on_link_up(self.coordinator.inbox.append)

    def disconnect(self):
        self.selector.on_link_down()
        self.coordinator.inbox.clear()
        self.coordinator.outbox.clear()

    def set_workers(self, *workers, models=None):
        topology = Topology(ready=True, workers=workers, models=models or {})
        self.selector.learn(topology)
        self.coordinator.selector.set_topology(topology, self.now)

    def start(self, body, path=CHAT, headers=b"", budget=None):
        endpoint = self.endpoints[path.encode()]
        encoded = json.dumps(body).encode()
        request = ProxyRequest(self.next_id(), endpoint, path, b"POST", endpoint.path, b"", headers, encoded)
        if budget:
            request = replace(request, claim=Claim(budget))
            request.claim.require(len(encoded))
        client = Client()
        client.exchange = self.proxy.open(request, client)
        client.exchange.begin()
        return client

    async def post(self, body, path=CHAT, headers=b""):
        client = self.start(body, path, headers)
        await self.settle()
        return client

    async def settle(self):
        """Runs until only the clock, a client or a worker can move anything."""
        quiet_turns = 0
        while quiet_turns < 8:
            await asyncio.sleep(0)
            is_asking = any(sent.path in TOKEN_ROUTES for sent in self.running)
            quiet_turns = 0 if self.coordinator.turn() or is_asking else quiet_turns + 1

    async def sent(self):
        """The one request that a worker now holds."""
        await self.settle()
        (only,) = self.running
        return only

    async def advance(self, seconds, step=TICK_SECONDS):
        end = self.now + seconds
        while self.now < end:
            self.now += step
            self.coordinator.selector.tick(self.now)
            self.selector.tick(self.now)
            self.proxy.tick(self.now)
            await self.settle()

    def metric(self, name):
        return sum(values[0] for (found, _), values in self._reader.read([0]).items() if found == name)
