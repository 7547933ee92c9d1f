"""A `trtllm-serve` worker, with both schedules and the internal auth header."""

import base64
import hashlib
import hmac
import json
from collections import defaultdict

from aiohttp import web

from tests.support.standins.model import CHAT, Completion, prompts_of
from tests.support.standins.server import SERIALS, Meeting, StandIn, require

_SAMPLING = {"model", "max_tokens", "min_tokens", "n", "seed", "stop", "temperature", "top_p", "top_k", "ignore_eos"}
_SHARED = {*_SAMPLING, "stream", "stream_options", "logprobs", "user", "disaggregated_params", "prompt_token_ids"}
_FIELDS = {
    "/v1/completions": {*_SHARED, "prompt", "echo", "best_of", "use_beam_search"},
    CHAT: {*_SHARED, "messages", "max_completion_tokens", "tools", "tool_choice", "add_generation_prompt"},
}
_PARAMS = {
    *("request_type", "disagg_request_id", "ctx_request_id", "schedule_style", "first_gen_tokens", "draft_tokens"),
    *("encoded_opaque_state", "ctx_dp_rank", "ctx_info_endpoint", "ctx_usage", "multimodal_cache_salt"),
}
_CONTEXT_SERVERS = {}  # info endpoint -> server


class Trtllm(StandIn):
    model_card = (("owned_by", "tensorrt_llm"),)

    def __init__(self, role="any", auth_key=None):
        super().__init__(role)
        self.auth_key, self.info_endpoint = auth_key, f"tcp://127.0.0.1:{next(SERIALS)}"
        self.held = {}  # context first: transfer id -> (prompt, the parameters given out)
        self.meetings = defaultdict(Meeting)  # generation first, by transfer id
        _CONTEXT_SERVERS[self.info_endpoint] = self

    def routes(self):
        params = {"ctx_dp_rank": 0, "ctx_info_endpoint": [self.info_endpoint]} if self.role != "any" else {}
        info = {"disaggregated_params": params, "max_batch_size": 64, "tokens_per_block": 32}
        return {"/server_info": info, "/version": {"version": "1.3.0"}, "/metrics": [], "/health_generate": None}

    def error_body(self, message, status):
        return {"object": "error", "message": message, "type": "BadRequestError", "param": None, "code": status}

    async def infer(self, seen):
        body, params = seen.body, seen.body.get("disaggregated_params")
        unknown = (body.keys() - _FIELDS[seen.path]) | ((params or {}).keys() - _PARAMS)
        require(not unknown, f"Extra inputs are not permitted: {sorted(unknown)}")
        require(body.get("stream") or not body.get("stream_options"), "stream_options can only be set if stream")
        if params is None:
            return await self.send(seen, Completion(seen.path, body, next(SERIALS)))
        require(params.get("request_type") in ("context_only", "generation_only"), "unknown request_type")
        require(params.get("schedule_style") in (None, 0, 1), "schedule_style must be 0 or 1")
        require(not isinstance(params.get("ctx_info_endpoint"), list), "ctx_info_endpoint must be a string")
        transfer_id = params.get("disagg_request_id")
        require(type(transfer_id) is int and 2**40 <= transfer_id < 2**63 - 1, "not a global request id")
        self._check_signature(seen, params)
        prompts = prompts_of(body)
        require(len(prompts) == 1 and (body.get("n") or 1) == 1, "one transfer id carries one sequence", 500)
        leg = self._context if params["request_type"] == "context_only" else self._generation
        return await leg(seen, params, transfer_id, prompts[0])

    def _check_signature(self, seen, params):
        signed = {name: params.get(name) for name in ("ctx_info_endpoint", "encoded_opaque_state")}
        if params.get("multimodal_cache_salt") is not None:
            signed["multimodal_cache_salt"] = params["multimodal_cache_salt"]
        if self.auth_key and any(value is not None for value in signed.values()):
            message = json.dumps(signed, sort_keys=True, separators=(",", ":")).encode()
            expected = "sha256=" + hmac.new(self.auth_key.encode(), message, hashlib.sha256).hexdigest()
            require(seen.headers.get("x-trtllm-disagg-auth") == expected, "Invalid internal request authentication")

    async def _context(self, seen, params, transfer_id, prompt):
        require(not seen.body.get("stream"), "a context request cannot stream")
        reply = Completion(seen.path, seen.body, next(SERIALS), limit=1, cached=2).whole()
        given = {
            "request_type": "context_only",
            "first_gen_tokens": [42],
            "draft_tokens": None,
            "ctx_request_id": transfer_id,
            "disagg_request_id": transfer_id,
            "encoded_opaque_state": base64.b64encode(self.info_endpoint.encode()).decode(),
        }
        if params.get("schedule_style") == 1:
            await self.meetings[transfer_id].give(prompt)
        else:
            require(transfer_id not in self.held, "this transfer id was used before", 500)
            self.held[transfer_id] = prompt, given
        reply["choices"][0]["disaggregated_params"] = given
        return web.json_response({**reply, "prompt_token_ids": list(prompt.encode())})

    async def _generation(self, seen, params, transfer_id, prompt):
        require(params.get("ctx_request_id") == transfer_id, "ctx_request_id is missing or wrong")
        completion = Completion(seen.path, seen.body, next(SERIALS))
        if params.get("schedule_style") == 1:
            source = _CONTEXT_SERVERS.get(params.get("ctx_info_endpoint"))
            require(source, "no context server at ctx_info_endpoint", 500)
            await source.meetings[transfer_id].take(prompt)
        else:
            source = _CONTEXT_SERVERS.get(base64.b64decode(params.get("encoded_opaque_state") or "").decode())
            require(source and source.held.get(transfer_id), "the KV is not there, or was read before", 500)
            (held_prompt, given), source.held[transfer_id] = source.held[transfer_id], None
            relayed = {name: params.get(name, "missing") for name in given}
            require(relayed == {**given, "request_type": "generation_only"}, "the parameters were changed", 500)
            ids = seen.body.get("prompt_token_ids" if seen.path == CHAT else "prompt")
            require(ids == list(held_prompt.encode()), "the prompt must be the context worker's token ids", 500)
            if usage := params.get("ctx_usage"):
                completion.usage["prompt_tokens_details"] = usage["prompt_tokens_details"]
        seen.transferred = True
        return await self.send(seen, completion)
