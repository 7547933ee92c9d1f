"""Who may use which route. The Unix socket is private, so these rules are for the TCP port."""

import base64
import hmac
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import Scope

from coordinator.monitoring.chat import CHAT_PATH
from ipc.addresses import is_loopback
from ipc.link import LINK_PATH

_OPEN_PATHS = ("/health", "/metrics")
_LOGS_PREFIX = "/processes/"  # A log may hold secrets.
_READ_METHODS = ("GET", "HEAD")
_PAGE_HEADER = "x-fleet-page"
_BASIC_CHALLENGE = 'Basic realm="Fleet: any name, and the admin token as password", charset="UTF-8"'


@dataclass(frozen=True)
class Denial:
    status: int
    message: str
    challenge: str = ""


def check_access(scope: Scope, token: str | None, loopback_only: bool) -> Denial | None:
    """`loopback_only`: the port is bound to a loopback address."""
    headers = Headers(scope=scope)
    # A browser sends another site's request with this header only if a preflight allows it, and none does.
    from_page = _PAGE_HEADER in headers
    reading = scope["method"] in _READ_METHODS and scope["path"] != LINK_PATH
    if scope["path"] == CHAT_PATH:
        reading = from_page  # Whoever may see the page may chat. The public port then checks the API key.
    is_local = loopback_only and _names_loopback(headers.get("host", ""))
    is_guarded = bool(token) and scope["path"].startswith(_LOGS_PREFIX)
    if reading and (scope["path"] in _OPEN_PATHS or (is_local and not is_guarded)):
        return None
    if not token:
        return Denial(403, "this needs the coordinator's Unix socket, or an admin token, and none is configured")
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    offered = b""
    if scheme.lower() == "bearer":
        offered = credentials.strip().encode("latin-1")
    elif scheme.lower() == "basic" and reading:
        # A browser adds Basic credentials to any site's requests by itself, so they never allow a change.
        offered = _password(credentials)
    if hmac.compare_digest(offered, token.encode()):
        return None
    # The page has its own form, which the browser's prompt for a password would cover.
    challenge = _BASIC_CHALLENGE if reading and not from_page and scope["path"] != "/" else "Bearer"
    return Denial(401, "this needs the admin token, as `Authorization: Bearer TOKEN`", challenge)


def _names_loopback(host: str) -> bool:
    """Checks the Host header, since a page whose name was pointed at 127.0.0.1 (DNS rebinding) sends that name."""
    name, colon, port = host.rpartition(":")
    return not host or is_loopback(name if colon and port.isdigit() else host)


def _password(credentials: str) -> bytes:
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""
