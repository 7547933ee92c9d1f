"""The few calls of etcd's v3 API that Fleet needs. In its JSON, bytes are base64 and 64-bit numbers are strings."""

import contextlib
import ssl
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct, field

from coordinator.net.client import FAILURES, describe, open_session, read_all, read_lines
from ipc.settings.cluster import ClusterSettings

_CALL = aiohttp.ClientTimeout(total=3, sock_connect=1.5)
_STREAM = aiohttp.ClientTimeout(total=None, connect=3)
_QUIET_SECONDS = 2
# Makes a member that is cut off from the others answer with an error, rather than with a watch that never moves.
_NEED_LEADER = {"grpc-metadata-hasleader": "true"}
_DENIED_CODES = (3, 7, 16)  # gRPC's INVALID_ARGUMENT, PERMISSION_DENIED and UNAUTHENTICATED


class EtcdError(Exception):
    """The message is for the operator."""


class DeniedError(EtcdError):
    """Asking again will not help until the settings or etcd's own are changed."""


class KeyValue(Struct, frozen=True):
    key: bytes
    value: bytes = b""
    create_revision: int = 0
    lease: int = 0


class WatchEvent(Struct):
    kv: KeyValue
    type: str = "PUT"


class _Header(Struct):
    revision: int = 0


class _Result(Struct, rename={"id": "ID", "ttl": "TTL"}):
    """The fields of all the replies that we read."""

    header: _Header = field(default_factory=_Header)
    kvs: list[KeyValue] = []
    events: list[WatchEvent] = []
    canceled: bool = False
    cancel_reason: str = ""
    succeeded: bool = False
    token: str = ""
    id: int = 0
    ttl: int = 0


class _Reply(_Result):
    result: _Result | None = None  # A streaming call wraps its replies.
    error: str | dict[str, Any] = ""
    message: str = ""
    code: int = 0

    def unwrap(self) -> _Result:
        error = self.error if isinstance(self.error, dict) else {"message": self.error or self.message}
        if not (message := str(error.get("message", "")).removeprefix("etcdserver: ")):
            return self.result or self
        code = error.get("grpc_code") or error.get("code") or self.code
        denied = code in _DENIED_CODES
        if "user name is empty" in message:
            raise DeniedError("it needs cluster.etcd_user and cluster.etcd_password")
        raise (DeniedError if denied else EtcdError)(message)


_decode = msgspec.json.Decoder(_Reply, strict=False).decode


def put(key: str, value: bytes, lease: int = 0) -> dict[str, Any]:
    return {"request_put": {"key": key.encode(), "value": value, "lease": str(lease)}}


def delete(key: str) -> dict[str, Any]:
    return {"request_delete_range": {"key": key.encode()}}


def absent(key: str) -> dict[str, Any]:
    return {"key": key.encode(), "target": "CREATE", "result": "EQUAL", "create_revision": "0"}


def _span(prefix: str) -> dict[str, Any]:
    start = prefix.encode()
    return {"key": start, "range_end": start[:-1] + bytes([start[-1] + 1])}


class Etcd:
    """Keeps to one member until it fails. Make it inside the event loop."""

    def __init__(self, urls: Sequence[str], settings: ClusterSettings) -> None:
        self._urls = list(urls)
        self._url = urls[0]
        self._credentials = {"name": settings.etcd_user, "password": settings.etcd_password}
        self._token = ""
        tls: ssl.SSLContext | bool = True
        if settings.etcd_ca_file or settings.etcd_cert_file:
            tls = ssl.create_default_context(cafile=settings.etcd_ca_file)
            if settings.etcd_cert_file:
                tls.load_cert_chain(settings.etcd_cert_file, settings.etcd_key_file)
        self._session = open_session(tls)

    async def aclose(self) -> None:
        await self._session.close()

    async def list(self, prefix: str) -> tuple[int, Sequence[KeyValue]]:
        """The store's revision, and the keys."""
        result = await self._call("kv/range", _span(prefix))
        return result.header.revision, result.kvs

    async def transact(self, steps: Sequence[dict[str, Any]], only_if: Sequence[dict[str, Any]] = ()) -> bool:
        return (await self._call("kv/txn", {"compare": only_if, "success": steps})).succeeded

    async def grant(self, seconds: int) -> int:
        return (await self._call("lease/grant", {"TTL": seconds})).id

    async def renew(self, lease: int) -> bool:
        """False when it has expired."""
        return (await self._call("lease/keepalive", {"ID": str(lease)})).ttl > 0

    async def revoke(self, lease: int) -> None:
        await self._call("lease/revoke", {"ID": str(lease)})

    async def watch(self, prefix: str, after: int) -> AsyncGenerator[Sequence[WatchEvent]]:
        """Ends when it may have missed something, as after a compaction; the caller then lists again."""
        url = self._url

        async def check() -> None:
            """Tests a quiet watch with a call, because a frozen member keeps its connections open."""
            await self._call("kv/range", {"key": prefix.encode(), "count_only": True})
            if self._url != url:
                raise TimeoutError

        try:
            async with self._post(
                url, "watch", {"create_request": _span(prefix) | {"start_revision": after + 1}}, _STREAM
            ) as reply:
                async for line in read_lines(reply, _QUIET_SECONDS, check):
                    if (result := _decode(line).unwrap()).canceled:
                        return
                    if result.events:
                        yield result.events
        except FAILURES as error:
            raise EtcdError(f"{url}: {describe(error)}") from None

    async def _call(self, method: str, body: dict[str, Any]) -> _Result:
        start = self._urls.index(self._url)
        failure = EtcdError()
        for url in self._urls[start:] + self._urls[:start]:
            try:
                result = await self._authorized(url, method, body)
            except DeniedError as error:
                raise DeniedError(f"{url}: {error}") from None
            except aiohttp.ClientConnectorCertificateError as error:
                failure = DeniedError(f"{url}: {describe(error)}; check cluster.etcd_ca_file")
            except (EtcdError, *FAILURES) as error:
                failure = EtcdError(f"{url}: {describe(error)}")
            else:
                self._url = url
                return result
        raise failure

    async def _authorized(self, url: str, method: str, body: dict[str, Any]) -> _Result:
        if self._token:
            with contextlib.suppress(DeniedError):  # Tokens expire.
                return await self._ask(url, method, body)
        self._token = ""
        if self._credentials["name"]:
            try:
                self._token = (await self._ask(url, "auth/authenticate", self._credentials)).token
            except EtcdError as error:
                if "not enabled" not in str(error):
                    raise
        return await self._ask(url, method, body)

    async def _ask(self, url: str, method: str, body: dict[str, Any]) -> _Result:
        async with self._post(url, method, body, _CALL) as reply:
            text = await read_all(reply)
        try:
            result = _decode(text).unwrap()
        except msgspec.DecodeError:
            result = None
        if reply.status == 404 and result is None:
            raise EtcdError("it has no JSON gateway; use etcd 3.4 or later, with `enable-grpc-gateway: true`")
        if result is None or reply.status != 200:
            raise EtcdError(f"it answered {reply.status}, not as etcd 3.4 or later does: {text[:120]!r}")
        return result

    def _post(
        self, url: str, method: str, body: dict[str, Any], timeout: aiohttp.ClientTimeout
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        headers = _NEED_LEADER | ({"authorization": self._token} if self._token else {})
        return self._session.post(
            f"{url}/v3/{method}",
            data=msgspec.json.encode(body),
            headers=headers,
            timeout=timeout,
            allow_redirects=False,
        )
