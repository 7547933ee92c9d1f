"""Fleet's own errors, in OpenAI's shape. `Endpoint.error_reply` gives them another API's shape."""

import re

import msgspec

from frontends.http.messages import JSON_HEADERS, WholeReply

CONTEXT_OVERFLOW = "context_length_exceeded"  # the code of a prompt that is too long for the model
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None, retry_after: int = 0
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.retry_after = retry_after

    def reply(self, more_headers: bytes = b"") -> WholeReply:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        # A message may quote a client's text, and JSON lets that text hold lone surrogates.
        message = self.message.encode(errors="replace").decode()
        error = {"message": message, "type": kind, "param": self.param, "code": self.code}
        headers = JSON_HEADERS + more_headers
        if self.status == 401:
            headers += b"www-authenticate: Bearer\r\n"
        if self.retry_after:
            headers += b"retry-after: %d\r\n" % self.retry_after
        return WholeReply(self.status, headers, msgspec.json.encode({"error": error}))


def internal_error() -> ApiError:
    """For a bug, which the caller logs."""
    return ApiError(500, "The frontend failed; its log has the cause.")


def unreadable_body(error: ValueError | RecursionError, body: bytes, code: str = "invalid_type") -> ApiError:
    """Turns a JSON decoder's error into a 400 that names the field at fault."""
    if isinstance(error, RecursionError):
        return ApiError(400, "The request body is nested too deeply.", code="invalid_json")
    if not isinstance(error, msgspec.ValidationError):
        cause = error if body else "it is empty"
        return ApiError(400, f"The request body is not valid JSON: {cause}.", code="invalid_json")
    if field := re.search(r" - at `\$\.(\w+)", str(error)):
        message = f"`{field[1]}` has the wrong type or value: {str(error)[:300]}."
        return ApiError(400, message, code=code, param=field[1])
    return ApiError(400, f"The request body must be a JSON object: {error}.", code="invalid_json")
