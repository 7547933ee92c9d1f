"""A whole fleet with a configured tokenizer, before engines that publish cache events as vLLM and SGLang do."""

import json

import msgpack
import pytest
import zmq
from tokenizers import Tokenizer

from tests.support.engine import Engine, Visit
from tests.support.fleet import Fleet, wait_until
from tests.support.tiny_model import WORDS, write_tiny_model


class PublishingEngine(Engine):
    """It lists its publisher as its kind does. vLLM sends maps and blocks of 16; SGLang arrays and blocks of 1."""

    def __init__(self, kind, context, tokenizer):
        super().__init__("m", owner=kind)
        self.kind, self.tokenizer, self.block_size = kind, tokenizer, 16 if kind == "vllm" else 1
        self.batches, self.extra_tokens = 0, []
        self.publisher = context.socket(zmq.XPUB)
        port = self.publisher.bind_to_random_port("tcp://127.0.0.1")
        if kind == "vllm":
            self.pages = {"/kv_event_sources": {"0": {"endpoint": f"tcp://*:{port}", "topic": ""}}}
        else:
            events = {"publisher": "zmq", "endpoint_host": "*", "endpoint_port_base": port, "block_size": 1}
            self.pages = {"/server_info": {"dp_size": 1, "kv_events": events}}
        self.default_script = self._answer

    def __enter__(self):
        super().__enter__().server.RequestHandlerClass = _Visit
        return self

    def store(self, text):
        """Returns the blocks' hashes."""
        chat = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        tokens, size = self.extra_tokens + self.tokenizer.encode(chat).ids, self.block_size
        hashes = [hash(tuple(tokens[:end])) for end in range(size, len(tokens) + 1, size)]
        stored = {"parent_block_hash": None, "token_ids": tokens[: size * len(hashes)], "block_size": size}
        self.publish(type="BlockStored", block_hashes=hashes, **stored, lora_id=None, medium="GPU")
        return hashes

    def publish(self, **event):
        with self.lock:
            payload = msgpack.packb([0.0, [event if self.kind == "vllm" else list(event.values())], 0])
            self.publisher.send_multipart([b"", self.batches.to_bytes(8, "big"), payload])
            self.batches += 1

    def _answer(self, visit):
        self.store(json.loads(visit.body)["messages"][0]["content"])
        visit.generate()


class _Visit(Visit):
    def do_GET(self):
        if page := self.engine.pages.get(self.path):
            self.send_json(page)
        else:
            super().do_GET()


def essay(number):
    return " ".join([str(number), *WORDS * 8])


def test_requests_follow_what_the_engines_say_that_they_hold(tmp_path, request):
    model, context = write_tiny_model(tmp_path / "tiny"), zmq.Context()
    request.addfinalizer(lambda: context.destroy(linger=0))
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    config = {"http_workers": 1, "tokenizers": {"m": str(model)}}
    with (
        PublishingEngine("vllm", context, tokenizer) as vllm,
        PublishingEngine("sglang", context, tokenizer) as sglang,
        Fleet(tmp_path, "--upstream", vllm.url, "--upstream", sglang.url, config=config) as fleet,
    ):

        def name(engine):
            return f"{engine.host}:{engine.port}"

        def entries(engine):
            return next(w["index_entries"] for w in fleet.status()["workers"] if w["id"] == name(engine))

        def route(text):
            """The chosen worker, and the share of the prompt that it was expected to hold."""
            reply = fleet.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": text}]})
            explanation = fleet.admin.get(f"/explain/{reply.headers['x-fleet-request-id']}").json()
            return reply.headers["x-fleet-worker"], explanation["selections"][0]["candidates"][0]["cached_share"]

        for number, engine in enumerate((sglang, vllm)):
            assert engine.publisher.poll(30_000), "the coordinator did not subscribe"
            hashes = engine.store(essay(number))  # by a request that did not pass the fleet
            wait_until(lambda engine=engine: entries(engine), "stored blocks")
            assert route(essay(number)) == (name(engine), pytest.approx(1, abs=0.06))
            engine.publish(type="BlockRemoved", block_hashes=hashes, medium="GPU")
            wait_until(lambda engine=engine: not entries(engine), "removed blocks")
        assert route(essay(0))[1] == 0
        assert fleet.status()["warnings"] == []

        vllm.extra_tokens = sglang.extra_tokens = [0]
        numbers = iter(range(2, 10**6))
        wait_until(lambda: route(essay(next(numbers))) and fleet.status()["warnings"], "a warning")
        assert "tokenizer mismatch" in fleet.ctl("status").stdout
