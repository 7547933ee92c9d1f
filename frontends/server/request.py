"""A client's request, as the server sees it."""

from msgspec import Struct

from frontends.api.errors import ApiError
from frontends.memory.budget import Claim
from frontends.proxy.key_rules import RequestRules


class KeyHolder(Struct, frozen=True):
    name: str
    expires_at: float
    rules: RequestRules | None


class RequestHead(Struct, eq=False):
    """All of a head but the body's length. The requests of one connection share it for as long as they repeat it."""

    method: bytes = b""
    path: bytes = b""
    query: bytes = b""  # empty, or with its "?"
    lines: bytes = b""  # the headers that may travel to an engine
    special_headers: dict[bytes, bytes] = {}  # those that Fleet acts on
    size: int = 0
    client_id: bytes = b""  # its own `x-request-id`
    conversation: str | None = None  # from a session header
    is_compressed: bool = False
    expects_continue: bool = False
    keep_alive: bool = True
    is_http_10: bool = False  # HTTP/1.0, which has no chunks
    # The holder of its API key, and the version of the keys in which that holder was found.
    holder: KeyHolder | None = None
    keys_version: int = 0


class IncomingRequest(Struct, eq=False):
    head: RequestHead
    claim: Claim
    keep_alive: bool
    awaits_continue: bool = False
    body: bytes = b""
    tenant: str = ""
    rules: RequestRules | None = None
    rejection: ApiError | None = None
