"""vLLM 0.35.0, with the NIXL or the Mooncake connector."""

import uuid

from aiohttp import web

from tests.support.standins.model import MODEL, Completion, limit_of, prompts_of
from tests.support.standins.server import OPENAI_ROUTES, SERIALS, StandIn, require

_ENGINES = {}  # engine id -> (server, rank)


class Vllm(StandIn):
    inference_routes = (*OPENAI_ROUTES, "/v1/embeddings")
    model_card = (("owned_by", "vllm"), ("root", MODEL), ("parent", None), ("max_model_len", 65536))

    def __init__(self, role="any", connector="nixl", dp_size=1):
        super().__init__(role)
        self.connector, self.dp_size, self.bootstrap_port = connector, dp_size, 0
        self.gives_tickets = True  # False: started without a connector
        self.held = {}  # the KV that waits for a decode worker: key -> (prompt, ticket)
        self.engine_ids = [f"{uuid.uuid4().hex}_dp{rank}" for rank in range(dp_size)]
        _ENGINES.update({engine_id: (self, rank) for rank, engine_id in enumerate(self.engine_ids)})

    async def _start(self):
        async def query(_):
            ranks = enumerate(self.engine_ids)
            return web.json_response({rank: {"engine_id": name, "worker_addr": {}} for rank, name in ranks})

        await super()._start()
        if self.connector == "mooncake" and self.role == "prefill":
            self.bootstrap_port = await self.listen([web.get("/query", query)], self.bootstrap_port)

    def routes(self):
        gauge = 'vllm:num_requests_running{{engine="{}",model_name="{}"}} 0.0\n'
        metrics = web.Response(text="".join(gauge.format(rank, self.model) for rank in range(self.dp_size)))
        return {"/version": {"version": "0.35.0"}, "/load": {"server_load": 0}, "/metrics": metrics}

    def error_body(self, message, status):
        return {"error": {"message": message, "type": "BadRequestError", "param": None, "code": status}}

    async def infer(self, seen):
        body = seen.body
        require(body.get("model") in (None, self.model), f"The model `{body.get('model')}` does not exist.", 404)
        if (rank := seen.headers.get("x-data-parallel-rank", "")).isdigit():
            seen.rank = int(rank)
            require(seen.rank < self.dp_size, f"data_parallel_rank {rank} is out of range [0, {self.dp_size}).")
        if seen.path == "/v1/embeddings":
            return web.json_response({"object": "list", "data": [{"index": 0, "embedding": [0.5]}], "model": MODEL})
        require(body.get("stream") or not body.get("stream_options"), "Stream options need `stream=True`.")
        require(body.get("min_tokens", 0) <= limit_of(body), "min_tokens must be at most max_tokens")
        completion = Completion(seen.path, body, seen.headers.get("x-request-id") or next(SERIALS))
        params = body.get("kv_transfer_params") or {}
        if params.get("do_remote_prefill"):
            require(self.role != "prefill", "a KV producer cannot receive", 500)
            for prompt in prompts_of(body) * (body.get("n") or 1):
                self._pull(params, prompt)
            seen.transferred = True
        elif params.get("do_remote_decode"):
            require(self.role != "decode", "a KV consumer cannot send", 500)
            return await self.send(seen, completion, kv_transfer_params=self._hold(seen, params, completion))
        return await self.send(seen, completion)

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
        require(params.get("remote_engine_id") in _ENGINES, "no such remote engine", 500)
        source, rank = _ENGINES[params["remote_engine_id"]]
        key = rank, params.get("transfer_id" if self.connector == "mooncake" else "remote_request_id")
        require(key in source.held, "the KV is not there, or another request has read it", 500)
        held_prompt, ticket = source.held.pop(key)
        require(held_prompt == prompt, "the KV belongs to another prompt", 500)
        if self.connector == "mooncake":
            address = f"http://127.0.0.1:{source.bootstrap_port}"
            require(params.get("remote_bootstrap_addr") == address, "no bootstrap server there", 500)
        else:
            require(params == ticket, "the ticket was changed", 500)
