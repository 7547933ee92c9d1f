"""Requests to one engine, with its key, CA file and path prefix."""

import errno
import json
from typing import Any

import aiohttp

from coordinator.net.client import describe, read_all
from ipc.tls import client_context
from ipc.workers import WorkerSpec

_MAX_REPLY_BYTES = 16 * 2**20
_CONNECT_SECONDS = 3


class ProbeError(Exception):
    """The engine gave no usable answer. The message is for the operator."""


class RefusedError(ProbeError):
    """Nothing listens at the engine's address."""


class SilenceError(ProbeError):
    """No reply comes, and no refusal either."""


def open_session() -> aiohttp.ClientSession:
    # Open a new connection for each probe. A kept one would still answer after the listener has closed.
    connector = aiohttp.TCPConnector(force_close=True, limit=0)
    return aiohttp.ClientSession(
        connector=connector, cookie_jar=aiohttp.DummyCookieJar(), headers={"user-agent": "fleet-probe"}
    )


def is_final(status: int) -> bool:
    """Whether asking again would give the same status. A busy or failing server may yet answer."""
    return status == 501 or (status < 500 and status not in (408, 429))


class EngineClient:
    """Each call raises `ProbeError` unless the engine gives an HTTP reply."""

    def __init__(self, session: aiohttp.ClientSession, spec: WorkerSpec) -> None:
        self._session = session
        self.spec = spec

    async def get(self, path: str, timeout: float, origin: str | None = None) -> tuple[int, bytes]:
        """`origin` names a side port of the engine, which does not get its key."""
        return await self._request("GET", path, timeout, origin)

    async def post(self, path: str, timeout: float) -> tuple[int, bytes]:
        return await self._request("POST", path, timeout, None)

    async def _request(self, method: str, path: str, timeout: float, origin: str | None) -> tuple[int, bytes]:
        key = None if origin else self.spec.api_key
        try:
            async with self._session.request(
                method,
                (origin or self.spec.url) + path,
                headers={"authorization": f"Bearer {key}"} if key else None,
                ssl=client_context(self.spec.ca_file) if self.spec.ca_file else True,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=_CONNECT_SECONDS, ceil_threshold=3600),
            ) as reply:
                return reply.status, await read_all(reply, _MAX_REPLY_BYTES)
        except TimeoutError:
            raise SilenceError(f"{method} {path} got no answer in time") from None
        except aiohttp.ClientConnectorCertificateError as error:
            raise ProbeError(f"{describe(error)}; check `ca_file`") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if (number := getattr(error, "errno", None)) == errno.ECONNREFUSED:
                raise RefusedError(f"{origin or self.spec.url} refuses connections") from None
            kind = SilenceError if number in (errno.EHOSTUNREACH, errno.ENETUNREACH) else ProbeError
            raise kind(f"{method} {path} failed: {describe(error)}") from None

    async def get_map(self, path: str, timeout: float, origin: str | None = None) -> dict[str, Any]:
        """The JSON object there; empty when the engine has no such route."""
        status, body = await self.get(path, timeout, origin)
        if not is_final(status):
            raise ProbeError(f"GET {path} answered {status}")
        try:
            # `json` and not msgspec, because engines dump their settings with `Infinity` and `NaN`.
            value = json.loads(body) if status == 200 else None
        except (ValueError, RecursionError):
            return {}
        return value if isinstance(value, dict) else {}
