"""Who may call: API keys, and the web origins that CORS lets in."""

from hashlib import sha256

from frontends.api.errors import ApiError
from frontends.http.headers import FLEET_HEADERS, value_in
from frontends.server.request import IncomingRequest
from ipc.settings.frontend import ApiKey

_EXPOSED = b", ".join(sorted({*FLEET_HEADERS, b"retry-after"}))


class Keys:
    def __init__(self, keys: tuple[ApiKey, ...]) -> None:
        # Only digests are compared, so the time taken says nothing about how much of a secret was right.
        self._names = {sha256(key.secret.encode()).digest(): key.name for key in keys}

    def check(self, request: IncomingRequest) -> ApiError | None:
        """Sets the request's tenant, or returns why it has none."""
        special_headers = request.special_headers
        scheme, _, bearer = special_headers.get(b"authorization", b"").partition(b" ")
        offered = (
            bearer if scheme.lower() == b"bearer" else None,
            special_headers.get(b"x-api-key"),
            special_headers.get(b"api-key"),
        )
        for secret in offered:
            if secret and (name := self._names.get(sha256(secret.strip()).digest())):
                request.tenant = name
                return None
        if any(offered):
            return ApiError(401, "The API key is not valid.", code="invalid_api_key")
        return ApiError(401, "An API key is needed: send `Authorization: Bearer KEY`.", code="invalid_api_key")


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
