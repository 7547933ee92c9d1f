"""A request, and the attempts that are made from it.

    Sink <-- Exchange (a Receiver) <-- Attempt <-- Transport.send(request, worker, receiver)

Every worker looks like an HTTP server from here: an attempt yields a head, then body bytes. All of it runs on
callbacks, because a task or a future for each request would cost more than the relay itself.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct, field

from frontends.api.endpoint import Endpoint
from frontends.http.json_body import Fields
from frontends.http.messages import WholeReply
from frontends.memory.budget import Claim, unlimited_claim
from frontends.proxy.key_rules import RequestRules
from ipc.engines import HTTP_API, Capabilities
from ipc.link import Outcome, Split
from ipc.routing_key import RoutingKey
from ipc.workers import Worker


class Fault(Enum):
    UNREACHABLE = "unreachable"  # The worker never got the request.
    BROKEN = "broken"  # The worker may have got the request, and then failed or went away.
    TIMEOUT = "timeout"
    ABORTED = "aborted"  # The worker broke the reply off on purpose, as when it is paused or stopped.
    PATH_LOST = "path_lost"  # The proxy or a kept connection broke, through no fault of worker or request.
    SHORTAGE = "shortage"  # This frontend is out of descriptors, ports or memory, and so sent nothing.


@dataclass(slots=True, frozen=True)
class Failure:
    fault: Fault
    message: str  # for the client: no prompt text and no secret


class Receiver(Protocol):
    """Gets `on_head`, any number of `on_body` and `on_end`; or, at any point, `on_failure`.

    Nothing is called from inside `Transport.send`, or after `Attempt.cancel`, `on_end` or `on_failure`.
    """

    def on_head(self, status: int, headers: bytes, events: bool, length: int | None) -> None:
        """`events`: the body is server-sent events. `length`: the body's size, where it is known."""

    def on_body(self, data: bytes) -> None: ...

    def on_end(self) -> None: ...

    def on_failure(self, failure: Failure) -> None: ...

    def fail(self, reply: WholeReply) -> None:
        """Ends the request with an error that is not the worker's."""


class Attempt(ABC):
    """One try at a reply. The defaults fit a request to one worker; an attempt with two workers overrides them."""

    __slots__ = ()

    @abstractmethod
    def cancel(self) -> None:
        """Harmless after the end."""

    @abstractmethod
    def pause(self) -> None: ...

    @abstractmethod
    def resume(self) -> None: ...

    def connect_tunnel(self, client: asyncio.ReadTransport) -> Callable[[bytes], None]:
        """A `ConnectTunnel`, for an attempt that has reported the status 101."""
        raise NotImplementedError

    def tick(self, now: float) -> None:  # noqa: B027
        """Checks any deadline of the attempt's own."""

    def on_first_token_timeout(self) -> bool:
        """Returns True if the selected worker is not the late one, and the attempt has dealt with the delay."""
        return False

    def on_request_timeout(self) -> Outcome:
        """The whole request has run out of time. Returns the outcome for the selected worker."""
        return Outcome.FAILED


class KvLeg(NamedTuple):
    """Makes a request of tokens one of the two legs of a KV transfer."""

    side: Literal["prefill", "decode"]
    transfer_id: int
    peer: Worker


class TokenizedRequest(Protocol):
    """A request as generators take it. It keeps the output so far, so that sending it again resumes the reply."""

    @property
    def output_tokens(self) -> int: ...

    def send(self, request: "ProxyRequest", worker: Worker, receiver: Receiver) -> Attempt: ...


class ProxyRequest(Struct, frozen=True):
    """Immutable: `msgspec.structs.replace` derives the version that one worker gets."""

    id: int
    endpoint: Endpoint
    route: str  # the label in metrics, which never comes from the client
    method: bytes
    path: bytes
    query: bytes  # empty, or with its "?"
    headers: bytes  # those that may travel; no host, length or credentials
    body: bytes
    tenant: str = ""
    client_key: bytes = b""  # the client's credential lines, for workers configured to get them
    conversation: str | None = None  # from a session header
    rules: RequestRules | None = None
    claim: Claim = field(default_factory=unlimited_claim)  # It covers the body, until the client's reply ends.
    client_id: bytes = b""  # the client's own `x-request-id`
    pinned: str | None = None  # the only worker that may serve it; never retried elsewhere
    is_internal: bool = False  # Fleet sends it for its own sake, so its failure is no client's.

    # What `parse_request` reads from the body.
    model: str = ""
    renames_model: bool = False  # The body may not name `model` as a worker knows it.
    stream: bool = False
    lacks_usage: bool = False  # It is a stream that has not asked for usage.
    key: RoutingKey = field(default_factory=RoutingKey)
    priority: int = 0
    may_have_kv_fields: bool = True
    split: Split | None = None  # set if a weighted alias picked the model for a conversation
    fallbacks: tuple[str, ...] = ()  # the models that may still answer in this one's place
    can_overflow: bool = False  # One of them is ready, so the request does not queue for this one.
    choices: int = 0  # those of a stream with a heavy body, which is too slow to read again
    # These three are read for streams only.
    has_tools: bool = False
    may_pause: bool = False  # An engine may be silent for long, while it writes a tool call or thinks.
    needs_replay: bool = False  # Its text cannot be continued: a grammar shapes it, or its reasoning is hidden.

    # What `prepare` adds for a model that has generators.
    requires: Capabilities = HTTP_API
    tokenized: TokenizedRequest | None = None

    # What a dialect adds for a leg of a KV transfer.
    non_idempotent: bool = False  # It names the transfer, so its bytes must never be sent twice.
    kv_leg: KvLeg | None = None
    shared_fields: Fields | None = None  # large values that are sent with the body, and that all legs share

    is_fitted: bool = False  # `Transport.fit` has made it.

    def expected_choices(self) -> int:
        return self.choices or self.endpoint.expected_choices(self.body)
