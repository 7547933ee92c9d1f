"""SGLang 1.0.1, and the 0.5 releases where their rank fields and routes differ."""

import asyncio
from collections import defaultdict

from aiohttp import web

from tests.support.engine_controls import SglangControls
from tests.support.standins.model import (
    MESSAGES,
    MODEL,
    Completion,
    Message,
    Reply,
    as_batch,
    as_text,
    generate,
    limit_of,
    prompts_of,
    tokenize,
)
from tests.support.standins.pooling import score, usage_of
from tests.support.standins.server import OPENAI_ROUTES, SERIALS, Meeting, StandIn, require

_BOOTSTRAP_SERVERS = {}  # (host, port) -> the prefill server


class _Completion(Completion):
    greets = True
    finishes_apart = True
    aborts_with_token = True


class _Message(Message):
    abort_reason = "end_turn"
    aborts_with_token = True


class _Generation(Reply):
    """The answer to `/generate`. A stream's text is cumulative."""

    aborts_with_token = True

    def __init__(self, body, prompts, limit, adapter):
        self.body = body
        self.has_prompt_logprobs = True  # Only the worker that reads the prompt has them.
        self.choices = []
        for prompt, sampling in zip(prompts, _per_prompt(body.get("sampling_params") or {}, prompts), strict=True):
            count = limit or sampling.get("max_new_tokens", 16)
            for _ in range(sampling.get("n", 1)):
                self.choices.append(generate(prompt, count, sampling.get("sampling_seed"), adapter=adapter))
        self._ids = [str(next(SERIALS)) for _ in self.choices]
        given = body.get("text") or body["input_ids"]
        self._is_batch = len(self.choices) > 1 or (isinstance(given, list) and not isinstance(given[0], int))

    def whole(self):
        items = [self._item(index, len(choice.tokens)) for index, choice in enumerate(self.choices)]
        return items if self._is_batch else items[0]

    def step(self, position):
        for index, choice in enumerate(self.choices):
            if position < len(choice.tokens):
                item = self._item(index, position + 1)
                yield {**item, "index": index} if self._is_batch else item

    def _item(self, index, count):
        choice = self.choices[index]
        read = tokenize(choice.prompt)
        text = "".join(choice.tokens[:count])
        reason = {"type": choice.finish_reason} if count == len(choice.tokens) else None
        meta = {"id": self._ids[index], "finish_reason": reason, "prompt_tokens": len(read), "completion_tokens": count}
        if self.body.get("return_logprob"):
            known = read if self.has_prompt_logprobs else []
            meta["input_token_logprobs"] = [[-0.5 if i else None, token, None] for i, token in enumerate(known)]
            meta["output_token_logprobs"] = [[-0.25, token, None] for token in tokenize(text)]
            if self.body.get("top_logprobs_num"):
                meta["input_top_logprobs"] = [[[-0.5, token, None]] for token in known]
        return {"text": text, "output_ids": tokenize(text), "meta_info": {**meta, "cached_tokens": 0}}


class Sglang(SglangControls, StandIn):
    name = "sglang"
    inference_routes = (*OPENAI_ROUTES, MESSAGES, "/generate", "/v1/score")
    model_card = (("owned_by", "sglang"), ("root", MODEL), ("parent", None), ("max_model_len", 65536))

    def __init__(self, role="any", version="1.0.1", dp_size=1):
        super().__init__(role)
        self.version = version
        self.dp_size = dp_size
        self.release = tuple(map(int, version.split(".")))
        self.health_generates = True  # False: as with SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION=0
        self.health_seconds = 20  # SGLANG_HEALTH_CHECK_TIMEOUT
        self.greets = False  # True: a stream names its role before the transfer
        self.rooms = defaultdict(Meeting)  # by (rank, room)
        self.bootstrap_port = 8998 + next(SERIALS)  # Only stand-ins dial it, so nothing listens.
        if role == "prefill":
            _BOOTSTRAP_SERVERS["127.0.0.1", self.bootstrap_port] = self

    def routes(self):
        mode = "null" if self.role == "any" else self.role
        ranks = {"dp_size": 1, "attn_dp_size": self.dp_size} if self.release >= (1,) else {"dp_size": self.dp_size}
        info = {"version": self.version, "model_path": MODEL, "served_model_name": MODEL, "tp_size": self.dp_size}
        info |= {**ranks, "disaggregation_mode": mode, "disaggregation_bootstrap_port": self.bootstrap_port}
        model = {"model_path": MODEL, "tokenizer_path": MODEL, "is_generation": True}
        routes = {"/get_server_info": info, "/get_model_info": model, "/health_generate": self._health_generate}
        if self.health_generates:
            routes["/health"] = self._health_generate
        if self.release > (0, 5, 5):
            routes |= {"/server_info": info, "/model_info": model}
        if self.release >= (1,):
            info["kv_events"] = None
            routes["/ready"] = web.Response(status=503 if self.is_paused else 200)
        return routes

    def actions(self):
        return {
            "/tokenize": self._tokenize,
            "/detokenize": self._detokenize,
            "/abort_request": self.abort_running,
            "/pause_generation": self.pause,
            "/continue_generation": self.resume,
            "/release_memory_occupation": self.pause,
            "/resume_memory_occupation": self.resume,
            "/load_lora_adapter": self.load_adapter,
            "/unload_lora_adapter": self.unload_adapter,
        }

    async def _tokenize(self, body):
        tokens = tokenize(body["prompt"])
        return {"count": len(tokens), "tokens": tokens}

    async def _detokenize(self, body):
        return {"text": as_text(body["tokens"])}

    async def _health_generate(self, request):
        """Unlike the engine's, it does not take a second when all is well."""
        try:
            return await asyncio.wait_for(self.scheduled(), self.health_seconds)
        except TimeoutError:
            return web.Response(status=503)

    def error_body(self, message, status):
        return {"object": "error", "message": message, "type": "BadRequestError", "param": None, "code": status}

    async def infer(self, seen):
        body = seen.body
        if seen.path == "/v1/score":
            return await self._score(seen)
        native = seen.path == "/generate"
        adapter = self._adapter(body, native)
        require(body.get("min_tokens", 0) <= limit_of(body), "min_new_tokens must be in [0, max_new_tokens]")
        prompts = as_batch(body.get("text") or body["input_ids"]) if native else prompts_of(body)
        seen.rank = self._rank(seen)
        require(seen.rank is None or 0 <= seen.rank < self.dp_size, f"rank {seen.rank} is out of range")
        if self.role != "any":
            sampling = _per_prompt(body.get("sampling_params") or {}, prompts)[0] if native else body
            require((sampling.get("n") or 1) == 1, "Parallel sampling (n > 1) is not supported under PD")
            if body.get("stream"):
                await self.open_stream(seen)  # The status goes out before the work begins.
                if self.greets:
                    await seen.stream.write(
                        b'data: {"id":"g","choices":[{"index":0,"delta":{"role":"assistant"}}]}\n\n'
                    )
            await self._transfer(seen, prompts)
        limit = 1 if self.role == "prefill" else None
        body = {"model": "default", **body}
        if native:
            reply = _Generation(body, prompts, limit, adapter)
        elif seen.path == MESSAGES:
            reply = _Message(body, next(SERIALS), limit, adapter)
        else:
            reply = _Completion(seen.path, body, next(SERIALS), limit, adapter=adapter)
        reply.has_prompt_logprobs = self.role != "decode"
        return await self.send(seen, reply)

    def _adapter(self, body, native):
        """Only `base:adapter` and `lora_path` name one. Any other `model`, an adapter's too, gets the base model."""
        suffix = "" if native else (body.get("model") or "").partition(":")[2]
        adapter = suffix or body.get("lora_path")
        require(not adapter or adapter in self.adapters, f"Got LoRA adapter that has never been loaded: {adapter}")
        return adapter

    async def _score(self, seen):
        body = seen.body
        await self.scheduled(seen)
        texts = [body["query"] + item for item in body["items"]]
        scores = [[score(text, str(label)) for label in body["label_token_ids"]] for text in texts]
        return web.json_response({"object": "scoring", "model": self.model, "scores": scores, "usage": usage_of(texts)})

    def _rank(self, seen):
        """A field that this release does not know is ignored, as pydantic does."""
        body = seen.body
        if self.release >= (1,):
            header = seen.headers.get("x-override-routed-dp-rank") or seen.headers.get("x-data-parallel-rank")
            return int(header) if header and seen.path != "/generate" else body.get("routed_dp_rank")
        if self.release >= (0, 5, 10):
            return body.get("routed_dp_rank", body.get("data_parallel_rank"))
        return body.get("data_parallel_rank") if self.release > (0, 5, 5) or seen.path == "/generate" else None

    async def _transfer(self, seen, prompts):
        body = seen.body
        rooms = body.get("bootstrap_room")
        if "x-override-bootstrap-room" in seen.headers:
            rooms = int(seen.headers["x-override-bootstrap-room"])
        require(rooms is not None, "Disaggregated request received without bootstrap room id")
        rooms = rooms if isinstance(rooms, list) else [rooms + i for i in range(len(prompts))]
        require(all(type(room) is int and 0 < room < 2**63 for room in rooms), "a room must be a 63-bit integer")
        require(len(set(rooms)) == len(prompts), "each prompt needs a room of its own")
        hosts, ports = (_per_prompt(body.get(name), prompts) for name in ("bootstrap_host", "bootstrap_port"))
        hint = body.get("disagg_prefill_dp_rank") if self.release >= (0, 5, 10) else None
        waits = []
        for prompt, room, address in zip(prompts, rooms, zip(hosts, ports, strict=True), strict=True):
            source = _BOOTSTRAP_SERVERS.get(address)
            require(source, f"no bootstrap server at {address}", 500)
            by_room = room % source.dp_size
            if self.role == "decode":
                waits.append((source.rooms[by_room if hint is None else hint, room].take, prompt))
                continue
            require(source is self, "the bootstrap address is another server's", 500)
            require(seen.rank in (None, by_room) or hint is not None, "follow_bootstrap_room conflict", 500)
            waits.append((self.rooms[by_room if seen.rank is None else seen.rank, room].give, prompt))
        await asyncio.gather(*(meet(prompt) for meet, prompt in waits))
        seen.transferred = self.role == "decode"


def _per_prompt(value, prompts):
    require(not isinstance(value, list) or len(value) == len(prompts), "a list needs one entry per prompt")
    return value if isinstance(value, list) else [value] * len(prompts)
