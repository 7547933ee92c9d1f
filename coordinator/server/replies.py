"""JSON replies."""

from collections.abc import Mapping

import msgspec
from starlette.responses import Response

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def json_reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """`content` may be JSON that is already encoded."""
    body = content if isinstance(content, bytes) else msgspec.json.encode(content)
    return Response(body, status, {**_HEADERS, **(headers or {})}, "application/json")
