"""Requests to one engine, with its key, CA file and path prefix."""

import errno
import functools
import json
import os
import ssl
from typing import Any

import aiohttp

from ipc.workers import WorkerSpec

_MAX_REPLY_BYTES = 16 * 2**20
_CONNECT_SECONDS = 3


class ProbeError(Exception):
    """The engine gave no usable answer. The message is for the operator."""


class RefusedError(ProbeError):
    """Nothing listens there."""


class SilenceError(ProbeError):
    """Nothing at all comes back from there."""


def open_session() -> aiohttp.ClientSession:
    # A new connection each time, since a kept one outlives the listener whose health is in question.
    connector = aiohttp.TCPConnector(force_close=True, limit=0)
    return aiohttp.ClientSession(
        connector=connector, cookie_jar=aiohttp.DummyCookieJar(), headers={"user-agent": "fleet-probe"}
    )


def is_final(status: int) -> bool:
    """Whether asking again would give the same: a busy or failing server may yet answer."""
    return status == 501 or (status < 500 and status not in (408, 429))


@functools.lru_cache(maxsize=64)
def _trusting(ca_file: str, changed_at: int) -> ssl.SSLContext:
    """Cached by `changed_at` too, so that a renewed file is read again."""
    return ssl.create_default_context(cafile=ca_file)


class EngineClient:
    def __init__(self, session: aiohttp.ClientSession, spec: WorkerSpec) -> None:
        self._session = session
        self.spec = spec

    def _tls(self) -> ssl.SSLContext | bool:
        ca_file = self.spec.ca_file
        return _trusting(ca_file, os.stat(ca_file).st_ctime_ns) if ca_file else True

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
                ssl=self._tls(),
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=_CONNECT_SECONDS, ceil_threshold=3600),
            ) as reply:
                body = bytearray()
                async for chunk in reply.content.iter_any():
                    body += chunk
                    if len(body) > _MAX_REPLY_BYTES:
                        raise ProbeError(f"{method} {path} answered with over {_MAX_REPLY_BYTES >> 20} MiB")
                return reply.status, bytes(body)
        except TimeoutError:
            raise SilenceError(f"{method} {path} got no answer in time") from None
        except aiohttp.ClientConnectorCertificateError as error:
            reason = getattr(error.certificate_error, "verify_message", error.certificate_error)
            raise ProbeError(f"its certificate is not trusted ({reason}); check `ca_file`") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if (number := getattr(error, "errno", None)) == errno.ECONNREFUSED:
                raise RefusedError(f"{origin or self.spec.url} refuses connections") from None
            kind = SilenceError if number in (errno.EHOSTUNREACH, errno.ENETUNREACH) else ProbeError
            raise kind(f"{method} {path} failed: {' '.join(str(error).split())[:200]}") from None

    async def get_map(self, path: str, timeout: float, origin: str | None = None) -> dict[str, Any]:
        """The JSON object there; empty when the engine has no such route."""
        status, body = await self.get(path, timeout, origin)
        if not is_final(status):
            raise ProbeError(f"GET {path} answered {status}")
        try:
            # Not msgspec: engines dump their settings with `Infinity` and `NaN`, which strict JSON lacks.
            value = json.loads(body) if status == 200 else None
        except (ValueError, RecursionError):
            return {}
        return value if isinstance(value, dict) else {}
