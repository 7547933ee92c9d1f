"""What a dialect decides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from msgspec.structs import replace

from frontends.api.completions import CHAT, COMPLETIONS
from frontends.api.endpoint import Endpoint
from frontends.http import json_body
from frontends.http.json_body import Fields
from frontends.proxy.request import ProxyRequest
from ipc.workers import Worker

DEFAULT_BOOTSTRAP_PORT = 8998
# Up to this size each leg has a whole body of its own. Beyond it, the legs share all but the short values.
_COPIED_BODY_BYTES = 2**16
_COPIED_VALUE_BYTES = 2**10


def with_fields(request: ProxyRequest, fields: Fields) -> ProxyRequest:
    """The request with this body. Large values are not copied, since a request can have hundreds of legs."""
    if sum(map(len, fields.values())) <= _COPIED_BODY_BYTES:
        return replace(request, body=json_body.encode(fields), shared_fields=None)
    shared = {name: value for name, value in fields.items() if len(value) > _COPIED_VALUE_BYTES}
    own = {name: value for name, value in fields.items() if name not in shared}
    return replace(request, body=json_body.encode(own), shared_fields=shared)


class BadPrefillReply(ValueError):
    """The prefill worker's reply lacks what the decode worker needs."""


@dataclass(slots=True, frozen=True)
class Finished:
    """The request ended during prefill, with this reply: events for a stream, else JSON."""

    body: bytes


@dataclass(slots=True)
class Dialect(ABC):
    """One transfer. `fields` is the request's body, free of the client's transfer fields."""

    request: ProxyRequest
    fields: Fields
    transfer_id: int
    prefill: Worker
    decode: Worker
    batch_size: int  # how many prompts it has, if they come as a batch

    endpoints: ClassVar[tuple[Endpoint, ...]] = (COMPLETIONS, CHAT)  # those that have a prefill leg
    carries_batches: ClassVar[bool] = False  # one pair of legs can hold several prompts
    reports_loss_as_500: ClassVar[bool] = True  # A decode worker gives a plain 500 when the KV does not arrive.

    @classmethod
    def can_transfer(cls, fields: Fields) -> bool:
        """False for a request whose answer a hand-off would change: its candidates compete with each other."""
        return json_body.value_of(fields, "best_of", 1) == 1 and not json_body.value_of(fields, "use_beam_search")

    @abstractmethod
    def prefill_request(self) -> ProxyRequest: ...

    def decode_request(self) -> ProxyRequest | None:
        """The decode leg, if it runs beside the prefill leg. None: it comes from `after_prefill`."""
        return None

    def after_prefill(self, reply: Fields) -> ProxyRequest | Finished | None:
        """What follows the prefill worker's reply. None: it kept no KV, so decode gets the plain request."""
        raise NotImplementedError

    @property
    def output_proves_transfer(self) -> bool:
        """Once decode has given output, it needs the prefill worker no more, or finds out by itself."""
        return True

    @property
    def merges_logprobs(self) -> bool:
        """True when the decode worker's reply lacks something that only the prefill worker's has."""
        return False

    def merge_logprobs(self, prefilled: list[bytes], decoded: bytes) -> bytes:
        """Completes one JSON document (a reply, or an event's data) from those of the prefill leg."""
        return decoded

    def shaped(self, changes: Mapping[str, object], remove: Iterable[str] = ()) -> ProxyRequest:
        fields = {**self.fields, **{name: json_body.raw(value) for name, value in changes.items()}}
        for name in remove:
            fields.pop(name, None)
        return replace(with_fields(self.request, fields), non_idempotent=True)

    def unstreamed(self, changes: Mapping[str, object], remove: Iterable[str] = ()) -> ProxyRequest:
        return replace(self.shaped({**changes, "stream": False}, (*remove, "stream_options")), stream=False)

    @property
    def bootstrap_port(self) -> int:
        return self.prefill.spec.bootstrap_port or self.prefill.facts.bootstrap_port or DEFAULT_BOOTSTRAP_PORT
