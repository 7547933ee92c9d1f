"""Requests to one engine, with its key, CA file and path prefix."""

import errno
import json
from collections.abc import Sequence
from typing import Any

import aiohttp

from coordinator.net.client import describe, read_all
from coordinator.workers.health import Miss
from coordinator.workers.timeout import StallProofTimeout
from ipc import shortage
from ipc.tls import client_context
from ipc.workers import WorkerSpec

_MAX_REPLY_BYTES = 16 * 2**20
_CONNECT_SECONDS = 3
_CONNECT_TIMEOUT = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)


class ProbeError(Exception):
    """The engine gave no usable answer. The message is for the operator."""

    def __init__(self, message: str, miss: Miss = Miss.ERROR) -> None:
        super().__init__(message)
        self.miss = miss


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
        self.missing_paths: set[str] = set()

    async def get(self, path: str, timeout: float, origin: str | None = None) -> tuple[int, bytes]:
        """`origin` names a side port of the engine, which does not get its key."""
        return await self._request("GET", path, timeout, origin)

    async def get_first(self, paths: Sequence[str], timeout: float) -> tuple[str, int, bytes]:
        """The path, status and body of the first route that the engine has, or else of the last."""
        for path in paths[:-1]:
            if path not in self.missing_paths:
                status, body = await self.get(path, timeout)
                if status < 300 or not is_final(status):
                    return path, status, body
                self.missing_paths.add(path)
        return paths[-1], *await self.get(paths[-1], timeout)

    async def post(self, path: str, timeout: float, body: object = None) -> tuple[int, bytes]:
        return await self._request("POST", path, timeout, None, body)

    async def _request(
        self, method: str, path: str, timeout: float, origin: str | None, body: object = None
    ) -> tuple[int, bytes]:
        key = None if origin else self.spec.api_key
        limit = StallProofTimeout(timeout)
        try:
            async with (
                limit.running(),
                self._session.request(
                    method,
                    (origin or self.spec.url) + path,
                    headers={"authorization": f"Bearer {key}"} if key else None,
                    ssl=client_context(self.spec.ca_file) if self.spec.ca_file else True,
                    json=body,
                    allow_redirects=False,
                    timeout=_CONNECT_TIMEOUT,
                ) as reply,
            ):
                if reply.status not in range(200, 600):
                    raise ProbeError(f"{method} {path} answered {reply.status:03}, which is no final status of HTTP")
                return reply.status, await read_all(reply, _MAX_REPLY_BYTES)
        except TimeoutError as error:
            # aiohttp's limit on connecting runs on during a stall.
            if isinstance(error, aiohttp.ServerTimeoutError) and limit.stalled_seconds > _CONNECT_SECONDS / 2:
                raise ProbeError("the coordinator was stalled", Miss.UNSENT) from None
            raise ProbeError(f"{method} {path} got no answer in time", Miss.SILENT) from None
        except aiohttp.ClientConnectorCertificateError as error:
            raise ProbeError(f"{describe(error)}; check `ca_file`") from None
        except (aiohttp.ClientError, OSError, ValueError, MemoryError) as error:
            if lack := shortage.behind_failed_connection(error):
                shortage.report(lack)
                raise ProbeError(f"the coordinator is out of {lack}", Miss.UNSENT) from None
            if (number := getattr(error, "errno", None)) == errno.ECONNREFUSED:
                raise ProbeError(f"{origin or self.spec.url} refuses connections", Miss.REFUSED) from None
            miss = Miss.SILENT if number in (errno.EHOSTUNREACH, errno.ENETUNREACH) else Miss.ERROR
            raise ProbeError(f"{method} {path} failed: {describe(error)}", miss) from None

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
