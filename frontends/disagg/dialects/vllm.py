"""vLLM: prefill first, for one token, which is discarded. Decode then gets the client's own request."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from frontends.api.completions import CHAT, COMPLETIONS
from frontends.api.messages.endpoint import MESSAGES
from frontends.disagg.dialects.base import BadPrefillReply, Dialect
from frontends.http.headers import without_prefixed
from frontends.http.json_body import Fields, value_of
from frontends.proxy.request import ProxyRequest
from ipc.addresses import Endpoint, host_port


class _Vllm(Dialect):
    def shaped(self, changes: Mapping[str, object], remove: Iterable[str] = ()) -> ProxyRequest:
        request = super().shaped(changes, remove)
        if self.transfer_id == request.id:
            return request
        # Older releases name the KV by this header alone, so a further part or attempt needs one of its own.
        others = without_prefixed(request.headers, (b"x-request-id:",))
        return replace(request, headers=b"%bx-request-id: %d\r\n" % (others, self.transfer_id))

    @classmethod
    def can_transfer(cls, fields: Fields) -> bool:
        # A decode worker has logprobs only for the tokens that it computes itself.
        echoes_logprobs = value_of(fields, "echo") and value_of(fields, "logprobs", False) is not False
        return super().can_transfer(fields) and value_of(fields, "prompt_logprobs") is None and not echoes_logprobs

    def one_token(self, **params: object) -> ProxyRequest:
        """It must end by length, as Mooncake frees the KV of a request that ends in any other way."""
        changes: dict[str, object] = {"max_tokens": 1}
        if "max_completion_tokens" in self.fields:
            changes["max_completion_tokens"] = 1
        if self.request.endpoint is not MESSAGES:
            changes["ignore_eos"] = True
        changes["kv_transfer_params"] = {"do_remote_decode": True, "do_remote_prefill": False, **params}
        return self.unstreamed(changes, ("min_tokens", "stop", "stop_token_ids"))


class Nixl(_Vllm):
    """The prefill worker issues a ticket, whose keys differ by release: it is relayed as it came."""

    endpoints = (COMPLETIONS, CHAT, MESSAGES)

    def prefill_request(self) -> ProxyRequest:
        return self.one_token()

    def after_prefill(self, reply: Fields) -> ProxyRequest | None:
        if not value_of(reply, "kv_transfer_params"):
            return None
        return self.shaped({"kv_transfer_params": reply["kv_transfer_params"]})


class Mooncake(_Vllm):
    """There is no ticket: Fleet names the transfer, and tells decode where the prefill worker is."""

    def prefill_request(self) -> ProxyRequest:
        return self.one_token(transfer_id=str(self.transfer_id))

    def after_prefill(self, reply: Fields) -> ProxyRequest | None:
        if not self.prefill.facts.engine_id:
            raise BadPrefillReply(f"its bootstrap server on port {self.bootstrap_port} has not given its engine id")
        if any(choice.get("finish_reason") != "length" for choice in value_of(reply, "choices", [])):
            return None
        params = {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "transfer_id": str(self.transfer_id),
            "remote_engine_id": self.prefill.facts.engine_id,
            "remote_bootstrap_addr": "http://"
            + host_port(Endpoint.of(self.prefill.spec.url).host, self.bootstrap_port),
        }
        return self.shaped({"kv_transfer_params": params})
