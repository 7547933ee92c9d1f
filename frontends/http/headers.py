"""Which headers cross the relay."""

from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import quote

HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade http2-settings".split()
)
FLEET_HEADERS = frozenset(b"x-request-id x-fleet-request-id x-fleet-frontend x-fleet-worker x-fleet-model".split())
CREDENTIALS = (b"authorization", b"x-api-key", b"api-key")
CONVERSATION_IDS = (
    *(b"x-session-id", b"x-correlation-id", b"x-session-affinity", b"x-multi-turn-session-id"),
    b"x-claude-code-session-id",
    *(b"thread-id", b"session-id", b"session_id"),  # from Codex, whose sub-agents each have a thread
)

# Replies must arrive uncompressed to be checked, and an engine's own CORS policy must not replace ours.
STRIPPED_REQUEST_HEADERS = (
    HOP_BY_HOP
    | FLEET_HEADERS
    | {*CREDENTIALS, b"cookie", b"host", b"content-length", b"expect", b"accept-encoding", b"origin"}
)
STRIPPED_REPLY_HEADERS = (
    HOP_BY_HOP
    | FLEET_HEADERS
    | {b"content-length", b"date", b"x-accel-buffering", b"alt-svc"}
    | {
        b"access-control-" + name
        for name in b"allow-origin allow-credentials allow-headers allow-methods expose-headers max-age".split()
    }
)


def without_named(lines: bytes, connection: bytes) -> bytes:
    """Drops the headers that a `Connection` header names as hop-by-hop."""
    named = {name.strip() for name in connection.lower().split(b",")} - HOP_BY_HOP - {b"close"}
    if not named:
        return lines
    return b"".join(line for line in lines.splitlines(keepends=True) if line.partition(b":")[0] not in named)


def without_prefixed(lines: bytes, prefixes: tuple[bytes, ...]) -> bytes:
    """Drops the lines that begin with any of `prefixes`. Returns `lines` itself if there is none."""
    if not any(prefix in lines for prefix in prefixes):
        return lines
    return b"".join(line for line in lines.splitlines(keepends=True) if not line.startswith(prefixes))


def lines_of(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%b: %b\r\n" % pair for pair in headers)


def pairs(lines: bytes) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, _, value in (line.partition(b": ") for line in lines.splitlines())]


def value_in(lines: bytes, name: bytes) -> bytes:
    return next((value for found, value in pairs(lines) if found == name), b"")


@lru_cache(maxsize=4096)
def worker_header(worker_id: str) -> bytes:
    return b"x-fleet-worker: %b\r\n" % quote(worker_id, safe="/:@[]").encode()


@lru_cache(maxsize=4096)
def answer_headers(worker_id: str, model: str) -> bytes:
    """Name the worker and the model that answered. A request for a job's own worker has no model."""
    return worker_header(worker_id) + (b"x-fleet-model: %b\r\n" % quote(model, safe="/:@+").encode() if model else b"")
