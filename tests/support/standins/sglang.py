"""SGLang 1.0.1, and the 0.5 releases where their rank fields and routes differ."""

import asyncio
from collections import defaultdict

from aiohttp import web

from tests.support.standins.model import MODEL, Completion, as_batch, generate, prompts_of
from tests.support.standins.server import OPENAI_ROUTES, SERIALS, Meeting, StandIn, require

_BOOTSTRAP_SERVERS = {}  # (host, port) -> the prefill server


class Sglang(StandIn):
    inference_routes = (*OPENAI_ROUTES, "/generate")
    model_card = (("owned_by", "sglang"), ("root", MODEL), ("max_model_len", 65536))

    def __init__(self, role="any", version="1.0.1", dp_size=1):
        super().__init__(role)
        self.version, self.dp_size = version, dp_size
        self.release = tuple(map(int, version.split(".")))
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
        routes = {"/get_server_info": info, "/get_model_info": model, "/health_generate": None}
        if self.release > (0, 5, 5):
            routes |= {"/server_info": info, "/model_info": model}
        if self.release >= (1,):
            info["kv_events"] = routes["/ready"] = None
        return routes

    def error_body(self, message, status):
        return {"object": "error", "message": message, "type": "BadRequestError", "param": None, "code": status}

    async def infer(self, seen):
        body, native = seen.body, seen.path == "/generate"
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
        if native:
            return await self._generate(seen, prompts, limit)
        return await self.send(seen, Completion(seen.path, body, next(SERIALS), limit))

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

    async def _generate(self, seen, prompts, limit):
        body, answers = seen.body, []
        given = body.get("text") or body["input_ids"]
        for prompt, sampling in zip(prompts, _per_prompt(body.get("sampling_params") or {}, prompts), strict=True):
            for _ in range(sampling.get("n", 1)):
                choice = generate(prompt, limit or sampling.get("max_new_tokens", 16), sampling.get("sampling_seed"))
                answers.append(self._steps(body, prompt, choice))
        batch = len(answers) > 1 or (isinstance(given, list) and not isinstance(given[0], int))
        if not body.get("stream"):
            return web.json_response([steps[-1] for steps in answers] if batch else answers[0][-1])
        tagged = ({**step, "index": i} if batch else step for i, steps in enumerate(answers) for step in steps)
        return await self.send_events(seen, tagged)

    def _steps(self, body, prompt, choice):
        """A stream's events, whose text is cumulative. Only the worker that reads the prompt has its logprobs."""
        steps, reply_id = [], str(next(SERIALS))
        for count in range(1, len(choice.tokens) + 1):
            reason = {"type": choice.finish_reason} if count == len(choice.tokens) else None
            meta = {"id": reply_id, "finish_reason": reason, "prompt_tokens": len(prompt), "completion_tokens": count}
            if body.get("return_logprob"):
                read = [] if self.role == "decode" else list(prompt.encode())
                meta["input_token_logprobs"] = [[-0.5, token, None] for token in read]
                meta["output_token_logprobs"] = [[-0.25, position, None] for position in range(count)]
                if body.get("top_logprobs_num"):
                    meta["input_top_logprobs"] = [[[-0.5, token, None]] for token in read]
            steps.append({"text": "".join(choice.tokens[:count]), "meta_info": {**meta, "cached_tokens": 0}})
        return steps


def _per_prompt(value, prompts):
    require(not isinstance(value, list) or len(value) == len(prompts), "a list needs one entry per prompt")
    return value if isinstance(value, list) else [value] * len(prompts)
