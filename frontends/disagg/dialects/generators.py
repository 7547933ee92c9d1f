"""Fleet's own generators: both legs at once. The request is already tokens, so there is nothing to shape."""

from frontends.disagg.dialects.base import Dialect
from frontends.json_body import Fields
from frontends.lifecycle.interfaces import Call


class Generators(Dialect):
    carries_batches = True

    @classmethod
    def can_transfer(cls, fields: Fields) -> bool:
        return True

    def prefill_call(self) -> Call:
        return self.call

    def decode_call(self) -> Call:
        return self.call
