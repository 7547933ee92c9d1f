"""Errors of our own, in OpenAI's shape."""

import msgspec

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

    def body(self) -> bytes:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        # A message may quote a client's text, and JSON lets that hold lone surrogates.
        message = self.message.encode(errors="replace").decode()
        return msgspec.json.encode(
            {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
        )

    def headers(self) -> bytes:
        lines = b"content-type: application/json\r\n"
        if self.status == 401:
            lines += b"www-authenticate: Bearer\r\n"
        return lines + b"retry-after: %d\r\n" % self.retry_after if self.retry_after else lines
