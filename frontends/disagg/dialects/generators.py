"""Fleet's own generators: both legs at once. The request is already tokens, so there is nothing to shape."""

from frontends.disagg.dialects.base import Dialect
from frontends.http.json_body import Fields
from frontends.proxy.ports import ProxyRequest


class Generators(Dialect):
    carries_batches = True

    @classmethod
    def can_transfer(cls, fields: Fields) -> bool:
        return True

    def prefill_call(self) -> ProxyRequest:
        return self.call

    def decode_call(self) -> ProxyRequest:
        return self.call
