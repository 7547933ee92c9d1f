"""The seams of the request lifecycle.

    Sink <-- Exchange (a Receiver) <-- Leg <-- Backend.send(call, worker, receiver)

Every worker looks like an OpenAI-compatible server from here: a leg yields a head, then body bytes.
Headers are raw lines (`name: value\\r\\n`, names in lower case), as the relay never needs them parsed.
All of it runs on callbacks, since a task or a future per request costs more than the relay itself.
"""

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Protocol

from ipc.routing_key import RoutingKey
from ipc.workers import Worker

if TYPE_CHECKING:
    from frontends.generation.generation import Generation

JSON_HEADERS = b"content-type: application/json\r\n"
SSE_HEADERS = b"content-type: text/event-stream; charset=utf-8\r\ncache-control: no-cache\r\n"
NO_KEY = RoutingKey()
CHAT, COMPLETIONS, TOKENIZE = b"/v1/chat/completions", b"/v1/completions", b"/tokenize"


@dataclass(slots=True)
class ProxyRequest:
    """A request as workers see it. `dataclasses.replace` derives a leg's own version."""

    id: int
    method: bytes
    path: bytes
    query: bytes  # empty, or with its "?"
    headers: bytes  # those that may travel; no host, length or credentials
    body: bytes
    tenant: str = ""
    client_key: bytes = b""  # the client's credential lines, for workers configured to get them
    conversation: str | None = None  # from a session header
    model: str = ""
    stream: bool = False
    key: RoutingKey = NO_KEY
    priority: int = 0
    hide_usage: bool = False  # the usage event is ours, not the client's
    may_have_kv_fields: bool = True  # it may hold a client's KV transfer fields; False once it is known not to
    non_idempotent: bool = False  # it names a KV transfer, so its bytes must never be sent twice
    pinned: str | None = None  # the only worker that may serve it; never retried elsewhere
    # For a model on generators: the parsed, tokenized request and its progress, which outlive a leg.
    generation: "Generation | None" = None


class Fault(Enum):
    UNREACHABLE = "unreachable"  # The worker never got the request.
    BROKEN = "broken"  # It may have got it, and then failed or went away.
    TIMEOUT = "timeout"
    PATH_LOST = "path_lost"  # The proxy or a kept connection broke, through no fault of worker or request.


@dataclass(slots=True, frozen=True)
class Failure:
    fault: Fault
    message: str  # for the client: no prompt text and no secret


class Receiver(Protocol):
    """Gets `on_head`, any number of `on_body` and `on_end`; or, at any point, `on_failure`.

    Nothing is called from inside `Transport.send` or after `UpstreamRequest.cancel`, `on_end` or `on_failure`.
    """

    def on_head(self, status: int, headers: bytes, events: bool, length: int | None) -> None:
        """`events`: the body is server-sent events. `length`: the body's size, where it is known."""

    def on_body(self, data: bytes) -> None: ...

    def on_end(self) -> None: ...

    def on_failure(self, failure: Failure) -> None: ...


class UpstreamRequest(Protocol):
    """One attempt on one worker. `pause` and `resume` carry back-pressure; `cancel` is harmless after the end."""

    def cancel(self) -> None: ...

    def pause(self) -> None: ...

    def resume(self) -> None: ...


class Transport(Protocol):
    def send(self, call: ProxyRequest, worker: Worker, receiver: Receiver) -> UpstreamRequest: ...


class Sink(Protocol):
    """Where a reply goes: one `reply`, or `start`, any number of `write`, and `end` or `abort`."""

    def reply(self, status: int, headers: bytes, body: bytes) -> None: ...

    def start(self, status: int, headers: bytes, length: int | None) -> None: ...

    def write(self, data: bytes) -> None:
        """The head may wait for the first `write`, which may be empty."""

    def end(self) -> None: ...

    def abort(self) -> None:
        """Ends a reply so that its reader cannot take it as whole."""
