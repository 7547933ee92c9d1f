"""Fleet's own generators: both legs at once. The request is already tokens, so no body is shaped."""

from msgspec.structs import replace

from frontends.disagg.dialects.base import Dialect
from frontends.http.json_body import Fields
from frontends.proxy.request import KvLeg, ProxyRequest


class Generators(Dialect):
    carries_batches = True
    reports_loss_as_500 = False

    @classmethod
    def can_transfer(cls, fields: Fields) -> bool:
        return True

    def prefill_request(self) -> ProxyRequest:
        return replace(self.request, kv_leg=KvLeg("prefill", self.transfer_id, self.decode))

    def decode_request(self) -> ProxyRequest:
        return replace(self.request, kv_leg=KvLeg("decode", self.transfer_id, self.prefill))
