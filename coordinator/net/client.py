"""Helpers for aiohttp clients: connections that notice a dead peer, bounded reads, and short error texts."""

import asyncio
import os
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable

import aiohttp

from coordinator.net.keepalive import keep_alive
from ipc import shortage

MAX_REPLY_BYTES = 64 * 2**20
# What a request can raise. aiohttp's time-outs are `OSError`s.
FAILURES = (aiohttp.ClientError, OSError, ValueError)


def open_session(tls: ssl.SSLContext | bool = True) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(ssl=tls, socket_factory=_keepalive_socket)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


def _keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Turns keep-alive on, because a watch can be silent for hours and a machine that vanishes closes nothing."""
    created = socket.socket(*address[:3])
    keep_alive(created, idle=5, interval=2, timeout=10)
    return created


def load_identity(context: ssl.SSLContext, pem: bytes) -> None:
    """Loads a certificate and its key through a memory file: `ssl` reads only paths, and a key must stay off disk."""
    with open(os.memfd_create("identity"), "wb", buffering=0) as file:
        file.write(pem)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")


async def read_all(reply: aiohttp.ClientResponse, max_bytes: int = MAX_REPLY_BYTES) -> bytes:
    """Raises `ValueError` for a longer reply."""
    body = bytearray()
    async for chunk in reply.content.iter_any():
        body += chunk
        if len(body) > max_bytes:
            raise ValueError(f"its reply is over {max_bytes >> 20} MiB")
    return bytes(body)


async def read_lines(
    reply: aiohttp.ClientResponse,
    quiet_seconds: float | None = None,
    on_quiet: Callable[[], Awaitable[object]] | None = None,
) -> AsyncIterator[bytes]:
    """Yields the lines of a streamed reply, and awaits `on_quiet` after each `quiet_seconds` with no data."""
    buffer = b""
    while True:
        try:
            async with asyncio.timeout(quiet_seconds) as quiet:
                chunk = await reply.content.readany()
        except TimeoutError:
            if not (on_quiet and quiet.expired()):
                raise
            await on_quiet()
            continue
        if not chunk:
            return
        *lines, buffer = (buffer + chunk).split(b"\n")
        if len(buffer) > MAX_REPLY_BYTES:
            raise ValueError(f"an event is over {MAX_REPLY_BYTES >> 20} MiB")
        for line in filter(None, lines):
            yield line


def describe(error: BaseException) -> str:
    """One line for the operator."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = error.certificate_error
        return f"its certificate is not trusted ({getattr(cause, 'verify_message', cause)})"
    if lack := shortage.shown_by(error):
        return f"the coordinator is out of {lack}"
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(getattr(error, "os_error", error), ConnectionRefusedError):
        return "it refuses connections"
    return " ".join(str(error).split())[:200] or type(error).__name__
