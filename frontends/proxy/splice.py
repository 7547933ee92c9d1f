"""Fits a later attempt's chunks to those that the client already has. No I/O."""

import json
from abc import ABC, abstractmethod

from frontends.api.chunks import Json
from frontends.api.errors import ApiError
from frontends.http import json_body
from frontends.http.sse import data_of, event_of

REASONING_FIELDS = ("reasoning_content", "reasoning")


class CannotResume(Exception):
    """Its text is the reason, for the client."""

    def api_error(self) -> ApiError:
        return ApiError(502, f"A worker failed, and the reply cannot be resumed: {self}.", code="worker_failed")


class Splice(ABC):
    def __init__(self, identity: Json) -> None:
        """`identity` has the first attempt's id, time and model."""
        self._identity = identity

    def rewrite(self, event: bytes) -> bytes:
        """Empty if the client already has all of the event. Raises `ApiError` if the event does not fit."""
        try:
            chunk = json.loads(data_of(event) or b"")
            if not isinstance(chunk.get("choices"), list):
                return event
            chunk.update(self._identity)
            for choice in chunk["choices"]:
                (choice.get("delta") or {}).pop("role", None)
            if not self._fit(chunk):
                return b""
        except CannotResume as reason:
            raise reason.api_error() from None
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
            return event
        return event_of(bytes(json_body.raw(chunk)))

    @abstractmethod
    def _fit(self, chunk: Json) -> bool:
        """Edits the chunk, and returns whether the client gets it. Raises `CannotResume`."""
