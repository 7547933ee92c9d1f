"""TensorRT-LLM. Its workers refuse unknown fields, even null ones, so as little as possible is added."""

import hmac
import json
from typing import Any

from msgspec.structs import replace

from frontends.api.completions import CHAT
from frontends.disagg.dialects.base import BadPrefillReply, Dialect, Finished
from frontends.http.json_body import Fields, value_of
from frontends.proxy.request import ProxyRequest

_PROMPT_IDS = ("prompt_token_ids", "prompt_token_ids_b64")


def signature(key: str, params: dict[str, Any]) -> bytes | None:
    """The auth header's value, or None where the parameters hold nothing that it protects."""
    signed = {name: params.get(name) for name in ("ctx_info_endpoint", "encoded_opaque_state")}
    if params.get("multimodal_cache_salt") is not None:
        signed["multimodal_cache_salt"] = params["multimodal_cache_salt"]
    if all(value is None for value in signed.values()):
        return None
    message = json.dumps(signed, sort_keys=True, separators=(",", ":")).encode()
    return b"sha256=" + hmac.new(key.encode(), message, "sha256").hexdigest().encode()


class _Trtllm(Dialect):
    def context(self, schedule_style: int) -> ProxyRequest:
        params = {"request_type": "context_only", "disagg_request_id": self.transfer_id}
        return self.unstreamed({"disaggregated_params": {**params, "schedule_style": schedule_style}})

    def generation(self, params: dict[str, Any], changes: Fields) -> ProxyRequest:
        params = {**params, "request_type": "generation_only"}
        if isinstance(endpoints := params.get("ctx_info_endpoint"), list):
            params["ctx_info_endpoint"] = endpoints[0] if endpoints else None
        request = self.shaped({**changes, "disaggregated_params": params})
        key = self.decode.spec.internal_auth_key or self.prefill.spec.internal_auth_key
        if key and (signed := signature(key, params)):
            return replace(request, headers=b"%bx-trtllm-disagg-auth: %b\r\n" % (request.headers, signed))
        return request


class ContextFirst(_Trtllm):
    def prefill_request(self) -> ProxyRequest:
        return self.context(0)

    def after_prefill(self, reply: Fields) -> ProxyRequest | Finished:
        choice = value_of(reply, "choices")[0]
        params = choice.get("disaggregated_params") or {}
        if choice.get("finish_reason") not in ("length", "not_finished") and params.get("remote_tail_start") is None:
            return self._finished(reply)
        if params.get("ctx_request_id") is None or params.get("disagg_request_id") is None:
            raise BadPrefillReply(
                "its reply has no disaggregated_params; was it started with a cache_transceiver_config?"
            )
        params["schedule_style"] = 0
        if usage := value_of(reply, "usage"):
            params["ctx_usage"] = usage
        ids = {name: reply[name] for name in _PROMPT_IDS if name in reply and bytes(reply[name]) != b"null"}
        if self.request.endpoint is not CHAT:
            ids = {"prompt": ids["prompt_token_ids"]} if "prompt_token_ids" in ids else {}
        return self.generation(params, ids)

    def _finished(self, fields: Fields) -> Finished:
        reply = {name: value_of(fields, name) for name in fields if name not in _PROMPT_IDS}
        for choice in reply["choices"]:
            choice.pop("disaggregated_params", None)
        if not self.request.stream:
            return Finished(json.dumps(reply).encode())
        usage = reply.pop("usage", None)
        if self.request.endpoint is CHAT:
            reply["object"] = "chat.completion.chunk"
            for choice in reply["choices"]:
                choice["delta"] = choice.pop("message")
                for index, tool_call in enumerate(choice["delta"].get("tool_calls") or ()):
                    tool_call["index"] = index
        events = [json.dumps(reply)]
        if usage and value_of(self.fields, "stream_options", {}).get("include_usage"):
            events.append(json.dumps({**reply, "choices": [], "usage": usage}))
        return Finished("".join(f"data: {event}\n\n" for event in (*events, "[DONE]")).encode())


class GenerationFirst(_Trtllm):
    """Both legs at once: the context worker waits until the generation worker has asked for the KV."""

    def prefill_request(self) -> ProxyRequest:
        return self.context(1)

    def decode_request(self) -> ProxyRequest:
        ids = {"ctx_request_id": self.transfer_id, "disagg_request_id": self.transfer_id}
        return self.generation({**ids, **self.prefill.facts.transfer_params, "schedule_style": 1}, {})
