"""vLLM 0.35.0, with the NIXL or the Mooncake connector."""

import asyncio
import uuid

from aiohttp import web

from tests.support.engine_controls import VllmControls
from tests.support.standins.model import (
    MESSAGES,
    MODEL,
    Completion,
    Message,
    as_text,
    expected_text,
    limit_of,
    prompts_of,
    tokenize,
)
from tests.support.standins.pooling import VLLM_ROUTES, pooled
from tests.support.standins.server import OPENAI_ROUTES, SERIALS, StandIn, require

_ENGINES = {}  # engine id -> (server, rank)


class _Completion(Completion):
    greets = True


class Vllm(VllmControls, StandIn):
    """It serves the routes of a generating model and of a pooling model at once, which no real server does.

    A prefill server has one more fault, "lose KV": it gives a ticket, as if it died just after its reply.
    """

    name = "vllm"
    inference_routes = (*OPENAI_ROUTES, MESSAGES, *VLLM_ROUTES)
    model_card = (("owned_by", "vllm"), ("root", MODEL), ("parent", None), ("max_model_len", 65536))

    def __init__(self, role="any", connector="nixl", dp_size=1):
        super().__init__(role)
        self.connector = connector
        self.dp_size = dp_size
        self.bootstrap_port = 0
        self.gives_tickets = True  # False: started without a connector
        self.kv_load_failure_policy = "fail"  # or "recompute"
        self.held = {}  # the KV that waits for a decode worker: key -> (prompt, ticket)
        self.engine_ids = [f"{uuid.uuid4().hex}_dp{rank}" for rank in range(dp_size)]
        self._is_asleep = False  # It is paused, but queues new requests.
        _ENGINES.update({engine_id: (self, rank) for rank, engine_id in enumerate(self.engine_ids)})

    async def _start(self):
        async def query(_):
            ranks = enumerate(self.engine_ids)
            return web.json_response({rank: {"engine_id": name, "worker_addr": {}} for rank, name in ranks})

        await super()._start()
        if self.connector == "mooncake" and self.role == "prefill":
            self.bootstrap_port = await self.listen([web.get("/query", query)], self.bootstrap_port)

    async def _stop(self):
        self.held.clear()
        await super()._stop()

    def routes(self):
        gauge = 'vllm:num_requests_running{{engine="{}",model_name="{}"}} 0.0\n'
        metrics = web.Response(text="".join(gauge.format(rank, self.model) for rank in range(self.dp_size)))
        return {
            "/version": {"version": "0.35.0"},
            "/load": {"server_load": 0},
            "/metrics": metrics,
            "/health_generate": self._health_generate,
            "/v1/realtime": self._realtime,
            "/is_sleeping": {"is_sleeping": self.is_paused},
        }

    def actions(self):
        return {
            "/tokenize": self._tokenize,
            "/detokenize": self._detokenize,
            "/abort_requests": self.abort_running,
            "/pause": self.pause,
            "/resume": self.resume,
            "/sleep": self._sleep,
            "/wake_up": self.resume,
            "/v1/load_lora_adapter": self.load_adapter,
            "/v1/unload_lora_adapter": self.unload_adapter,
        }

    async def _tokenize(self, body):
        tokens = tokenize(prompts_of(body)[0])
        return {"count": len(tokens), "tokens": tokens}

    async def _detokenize(self, body):
        return {"prompt": as_text(body["tokens"])}

    async def _sleep(self, body):
        self._is_asleep = True
        await self.pause(body)

    async def resume(self, body):
        self._is_asleep = False
        await super().resume(body)

    async def _health_generate(self, request):
        reason = "sleeping"
        if self.is_hung or not self.is_paused:
            try:
                return await asyncio.wait_for(self.scheduled(), float(request.query.get("timeout_s", 20)))
            except TimeoutError:
                reason = "probe_timeout"
        state = {"status": "not_ready", "reason": reason, "engine_ranks": list(range(self.dp_size))}
        return web.json_response(state, status=503)

    async def _realtime(self, request):
        """Transcribes each piece of audio as one word. `/v1/realtime` has not been compared with the engine's."""
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json({"type": "session.created", "id": f"sess-{next(SERIALS)}", "created": 1})
        words = []
        async for message in socket:
            event = message.json()
            if event["type"] == "session.update" and event.get("model") != self.model:
                await socket.send_json({"type": "error", "error": "no such model", "code": "model_not_found"})
            elif event["type"] == "input_audio_buffer.append":
                words.append(expected_text(event["audio"], 1))
                await socket.send_json({"type": "transcription.delta", "delta": words[-1]})
            elif event["type"] == "input_audio_buffer.commit" and event.get("final"):
                usage = dict.fromkeys(("prompt_tokens", "completion_tokens"), len(words))
                usage["total_tokens"] = 2 * len(words)
                await socket.send_json({"type": "transcription.done", "text": "".join(words), "usage": usage})
                words = []
        return socket

    def error_body(self, message, status):
        kind = {404: "NotFoundError", 500: "InternalServerError", 503: "ServiceUnavailableError"}.get(status)
        return {"error": {"message": message, "type": kind or "BadRequestError", "param": None, "code": status}}

    def error_event(self, message, status):
        return {"error": {"message": message, "type": "InternalServerError", "param": None, "code": status}}

    async def infer(self, seen):
        body = seen.body
        self._check(seen)
        if body.get("stream"):
            await self.open_stream(seen)  # The status goes out before the engine core sees the request.
        require(self._is_asleep or not self.is_paused, "Generation is paused. Please retry after it resumes.", 503)
        if seen.path in VLLM_ROUTES:
            await self.scheduled(seen)
            return web.json_response(pooled(seen.path, body, self.model))
        reply_id = seen.headers.get("x-request-id") or next(SERIALS)
        adapter = body["model"] if body.get("model") in self.adapters else None
        body = {**body, "model": adapter or self.model}
        if seen.path == MESSAGES:
            reply = Message(body, reply_id, adapter=adapter)
        else:
            reply = _Completion(seen.path, body, reply_id, adapter=adapter)
        params = body.get("kv_transfer_params") or {}
        if params.get("do_remote_prefill"):
            require(self.role != "prefill", "a KV producer cannot receive", 500)
            pulls = [self._pull(params, prompt) for prompt in prompts_of(body) * (body.get("n") or 1)]
            seen.transferred = all(pulls)
            require(seen.transferred or self.kv_load_failure_policy == "recompute", "Internal server error", 500)
        elif params.get("do_remote_decode"):
            require(self.role != "decode", "a KV consumer cannot send", 500)
            ticket = self._hold(seen, params, reply)
            if seen.fault == "lose KV":
                self.held.clear()
            return await self.send(seen, reply, kv_transfer_params=ticket)
        return await self.send(seen, reply)

    def _check(self, seen):
        body = seen.body
        model = body.get("model")
        require(model in (None, self.model, *self.adapters), f"The model `{model}` does not exist.", 404)
        if (rank := seen.headers.get("x-data-parallel-rank", "")).isdigit():
            seen.rank = int(rank)
            require(seen.rank < self.dp_size, f"data_parallel_rank {rank} is out of range [0, {self.dp_size}).")
        require(body.get("stream") or not body.get("stream_options"), "Stream options need `stream=True`.")
        require(body.get("min_tokens", 0) <= limit_of(body), "min_tokens must be at most max_tokens")

    def _hold(self, seen, params, completion):
        """Of a batch, only the first prompt's KV can be claimed."""
        prompt, rank = prompts_of(seen.body)[0], seen.rank or 0
        if self.connector == "mooncake":
            key = rank, params.get("transfer_id")
            require(key not in self.held, "this transfer id was used before", 500)
            if completion.choices[0].finish_reason == "length" and not seen.body.get("stop"):
                self.held[key] = prompt, None
            return None
        if not self.gives_tickets:
            return None
        ticket = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [[17, 18, 19]],
            "remote_engine_id": self.engine_ids[rank],
            "remote_request_id": f"{completion.head['id']}-0-{uuid.uuid4().hex[:8]}",
            "remote_host": "127.0.0.1",
            "remote_port": 5600 + rank,
            "tp_size": 1,
            "remote_blocks_expiry_time": 8123.52,
            "transfer_mode": "pull",
            "key_of_a_later_release": [None, 2**63 - 1],
        }
        self.held[rank, ticket["remote_request_id"]] = prompt, ticket
        return ticket

    def _pull(self, params, prompt):
        """False: the KV is gone, or another request has read it."""
        require(params.get("remote_engine_id") in _ENGINES, "no such remote engine", 500)
        source, rank = _ENGINES[params["remote_engine_id"]]
        key = rank, params.get("transfer_id" if self.connector == "mooncake" else "remote_request_id")
        if key not in source.held:
            return False
        held_prompt, ticket = source.held.pop(key)
        require(held_prompt == prompt, "the KV belongs to another prompt", 500)
        if self.connector == "mooncake":
            address = f"http://127.0.0.1:{source.bootstrap_port}"
            require(params.get("remote_bootstrap_addr") == address, "no bootstrap server there", 500)
        else:
            require(params == ticket, "the ticket was changed", 500)
        return True
