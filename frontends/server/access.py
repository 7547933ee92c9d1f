"""Who may call: API keys, and the web origins that CORS lets in."""

import time
from math import inf
from typing import NamedTuple

from frontends.api.errors import ApiError
from frontends.http.headers import FLEET_HEADERS, value_in
from frontends.proxy.key_rules import RequestRules
from frontends.server.request import IncomingRequest
from ipc.keys import AddedKeys, ApiKey, digest_of, utc_text
from ipc.settings.frontend import FrontendSettings

_EXPOSED = b", ".join(sorted({*FLEET_HEADERS, b"retry-after"}))


class _Holder(NamedTuple):
    name: str
    expires_at: float
    rules: RequestRules | None


class Keys:
    """The settings' keys, and those that the coordinator says were added."""

    def __init__(self, settings: FrontendSettings) -> None:
        self._salts_cache = settings.cache_salt_per_key
        self._configured = [
            ApiKey(name=key.name, digest=digest_of(key.secret.encode()), rules=key.rules) for key in settings.api_keys
        ]
        self.set_added(AddedKeys())

    def set_added(self, added: AddedKeys) -> None:
        self.are_required = bool(self._configured) or added.are_required
        # Only digests are compared, so the time taken says nothing about how much of a secret was right.
        self._holders = {key.digest: self._holder(key) for key in (*added.keys, *self._configured)}

    def check(self, request: IncomingRequest) -> ApiError | None:
        """Sets the request's tenant and rules, or returns why it has none."""
        special_headers = request.special_headers
        scheme, _, bearer = special_headers.get(b"authorization", b"").partition(b" ")
        offered = (
            bearer if scheme.lower() == b"bearer" else None,
            special_headers.get(b"x-api-key"),
            special_headers.get(b"api-key"),
        )
        for secret in offered:
            if secret and (holder := self._holders.get(digest_of(secret.strip()))):
                request.tenant, expires_at, request.rules = holder
                if expires_at < inf and time.time() >= expires_at:
                    return ApiError(401, f"The API key expired at {utc_text(expires_at)}.", code="expired_api_key")
                return None
        if any(offered):
            return ApiError(401, "The API key is not valid.", code="invalid_api_key")
        return ApiError(401, "An API key is needed: send `Authorization: Bearer KEY`.", code="invalid_api_key")

    def _holder(self, key: ApiKey) -> _Holder:
        rules = RequestRules(key.rules.models, key.rules.priority, self._salts_cache)
        return _Holder(key.name, key.rules.expires_at, None if rules == RequestRules(None, None, False) else rules)


class Cors:
    def __init__(self, origins: tuple[str, ...]) -> None:
        self._origins = {origin.lower().rstrip("/").encode() for origin in origins}

    def allows(self, origin: bytes) -> bool:
        return b"*" in self._origins or origin.lower() in self._origins

    def headers(self, request: IncomingRequest) -> bytes:
        origin = request.special_headers.get(b"origin")
        lines = b"vary: origin\r\n"
        if not origin or not self.allows(origin):
            return lines
        lines += b"access-control-allow-origin: %b\r\n" % origin
        if request.method != b"OPTIONS":
            return lines + b"access-control-expose-headers: %b\r\n" % _EXPOSED
        asked = value_in(request.lines, b"access-control-request-headers") or b"authorization, content-type"
        return lines + (
            b"access-control-allow-methods: GET, POST, DELETE\r\n"
            b"access-control-allow-headers: %b\r\n"
            b"access-control-max-age: 600\r\n" % asked
        )
