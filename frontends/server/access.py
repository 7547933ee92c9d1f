"""Who may call: API keys, and the web origins that CORS lets in."""

import time
from math import inf

from frontends.api.errors import ApiError
from frontends.http.headers import FLEET_HEADERS, value_in
from frontends.proxy.key_rules import RequestRules
from frontends.server.request import IncomingRequest, KeyHolder, RequestHead
from ipc.keys import AddedKeys, ApiKey, digest_of, utc_text
from ipc.settings.frontend import FrontendSettings

_EXPOSED = b", ".join(sorted({*FLEET_HEADERS, b"retry-after"}))


class Keys:
    """The settings' keys, and those that the coordinator says were added."""

    def __init__(self, settings: FrontendSettings) -> None:
        self._salts_cache = settings.cache_salt_per_key
        self._configured = [
            ApiKey(name=key.name, digest=digest_of(key.secret.encode()), rules=key.rules) for key in settings.api_keys
        ]
        self._version = 0
        self.set_added(AddedKeys())

    def set_added(self, added: AddedKeys) -> None:
        self._version += 1
        self.are_required = bool(self._configured) or added.are_required
        # Only digests are compared, so the time taken says nothing about how much of a secret was right.
        self._holders = {key.digest: self._holder(key) for key in (*added.keys, *self._configured)}

    def check(self, request: IncomingRequest) -> ApiError | None:
        """Sets the request's tenant and rules, or returns why it has none."""
        head = request.head
        if head.keys_version != self._version:
            head.keys_version = self._version
            holders = (self._holders.get(digest_of(secret.strip())) for secret in _offered(head) if secret)
            head.holder = next(filter(None, holders), None)
        if holder := head.holder:
            request.tenant = holder.name
            request.rules = holder.rules
            if holder.expires_at < inf and time.time() >= holder.expires_at:
                return ApiError(401, f"The API key expired at {utc_text(holder.expires_at)}.", code="expired_api_key")
            return None
        if any(_offered(head)):
            return ApiError(401, "The API key is not valid.", code="invalid_api_key")
        return ApiError(401, "An API key is needed: send `Authorization: Bearer KEY`.", code="invalid_api_key")

    def _holder(self, key: ApiKey) -> KeyHolder:
        rules = RequestRules(key.rules.models, key.rules.priority, self._salts_cache)
        return KeyHolder(key.name, key.rules.expires_at, None if rules == RequestRules(None, None, False) else rules)


def _offered(head: RequestHead) -> tuple[bytes | None, ...]:
    headers = head.special_headers
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    return bearer if scheme.lower() == b"bearer" else None, headers.get(b"x-api-key"), headers.get(b"api-key")


class Cors:
    def __init__(self, origins: tuple[str, ...]) -> None:
        self._origins = {origin.lower().rstrip("/").encode() for origin in origins}

    def allows(self, origin: bytes) -> bool:
        return b"*" in self._origins or origin.lower() in self._origins

    def headers(self, head: RequestHead) -> bytes:
        origin = head.special_headers.get(b"origin")
        lines = b"vary: origin\r\n"
        if not origin or not self.allows(origin):
            return lines
        lines += b"access-control-allow-origin: %b\r\n" % origin
        if head.method != b"OPTIONS":
            return lines + b"access-control-expose-headers: %b\r\n" % _EXPOSED
        asked = value_in(head.lines, b"access-control-request-headers") or b"authorization, content-type"
        return lines + (
            b"access-control-allow-methods: GET, POST, DELETE\r\n"
            b"access-control-allow-headers: %b\r\n"
            b"access-control-max-age: 600\r\n" % asked
        )
