"""Sends a trace's requests to an OpenAI-compatible server, as streams, and times the replies."""

import asyncio
import json
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from random import Random
from statistics import fmean
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from fleet.bench.trace import BLOCK_TOKENS, Row, block_names, percentile

# Each is one token of four bytes, with its space, in the usual vocabularies.
_WORDS = "the and for you not are but all can was one our out day get has him his how man new now old see two way who"
_WORD_BYTES = 4
_CORPUS_WORDS = 2**18
_MAX_LINE_BYTES = 2**22
_MAX_CAUSES = 20


class LoadError(Exception):
    """A request failed, or the server cannot be used. The message is for the user."""


@dataclass(frozen=True, kw_only=True)
class Target:
    """The server under load, and how to call it."""

    url: str  # the base, with no /v1
    model: str | None = None  # None: the first that it lists
    chat: bool = True
    api_key: str | None = None
    ignore_eos: bool = False
    timeout: float = 300  # for each read


class Prompts:
    """Text for rows. Equal prefixes get equal text, and another seed shares none of it."""

    def __init__(self, block_tokens: int = BLOCK_TOKENS, seed: int = 0) -> None:
        self._block_tokens = block_tokens
        self._corpus = " ".join(Random(seed).choices(_WORDS.split(), k=_CORPUS_WORDS + block_tokens + 1))

    def text(self, number: int, row: Row) -> str:
        starts = (name % _CORPUS_WORDS * _WORD_BYTES for name in block_names(row, number, self._block_tokens))
        text = "".join(self._corpus[start : start + self._block_tokens * _WORD_BYTES] for start in starts)
        return text[: row.input_length * _WORD_BYTES].rstrip() or "the"


@dataclass
class Measurements:
    """Timings and token counts of the requests that succeeded. `failures` counts the others by cause."""

    seconds: float = 0.0
    first_token_seconds: list[float] = field(default_factory=list)
    inter_token_seconds: "array[float]" = field(default_factory=lambda: array("f"))
    request_seconds: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    failures: Counter[str] = field(default_factory=Counter)

    def summary(self) -> dict[str, Any]:
        seconds = self.seconds or 1
        succeeded = len(self.request_seconds)
        return {
            "succeeded": succeeded,
            "failed": self.failures.total(),
            "seconds": self.seconds,
            "requests_per_second": succeeded / seconds,
            "prompt_tokens_per_second": self.prompt_tokens / seconds,
            "output_tokens_per_second": self.output_tokens / seconds,
            "cache_hits": self.cached_tokens / max(1, self.prompt_tokens),
            "ttft": _distribution(self.first_token_seconds),
            "itl": _distribution(self.inter_token_seconds),
            "duration": _distribution(self.request_seconds),
            "failures": dict(self.failures.most_common()),
        }


def _distribution(samples: Iterable[float]) -> dict[str, float] | None:
    if not (ordered := sorted(samples)):
        return None
    return {"mean": fmean(ordered), **{f"p{rank}": percentile(ordered, rank / 100) for rank in (50, 90, 99)}}


class _Choice(Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


async def run_load(
    target: Target,
    rows: Iterable[Row],
    prompts: Prompts,
    measurements: Measurements,
    *,
    concurrency: int,
    time_scale: float | None = None,
    on_reply: Callable[[], None] = lambda: None,
) -> None:
    """Fills `measurements`, which stay valid if it is cancelled.

    With a `time_scale`, rows are sent at their times, that much faster, and are timed from then even if
    `concurrency` holds them back, so that a slow server cannot hide its queue. Without one, a row is sent
    whenever a slot is free.
    """
    async with aiohttp.ClientSession(
        # Reuse a connection for one second only. Servers close idle ones soon after, which would count as a failure.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
        headers={"authorization": f"Bearer {target.api_key}"} if target.api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=min(10, target.timeout), sock_read=target.timeout),
        read_bufsize=_MAX_LINE_BYTES // 2,
    ) as session:
        model = target.model or await _first_model(session, target.url)
        url = target.url + ("/v1/chat/completions" if target.chat else "/v1/completions")
        slots = asyncio.Semaphore(concurrency)

        async def send(body: bytes, row: Row, due_at: float | None) -> None:
            try:
                await _request(session, url, body, row, due_at or time.monotonic(), measurements)
            except (LoadError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
                cause = "no answer in time" if isinstance(error, TimeoutError) else " ".join(str(error).split())[:200]
                known = cause in measurements.failures or len(measurements.failures) < _MAX_CAUSES
                measurements.failures[cause if known else "other causes"] += 1
            slots.release()
            on_reply()

        started_at = time.monotonic()
        try:
            async with asyncio.TaskGroup() as tasks:
                for number, row in enumerate(rows):
                    body = _body(target, model, prompts.text(number, row), row)
                    due_at = None
                    if time_scale:
                        due_at = started_at + row.timestamp / 1000 / time_scale
                        await asyncio.sleep(due_at - time.monotonic())
                        due_at = min(due_at, time.monotonic())
                    await slots.acquire()
                    tasks.create_task(send(body, row, due_at))
        finally:
            measurements.seconds = time.monotonic() - started_at


async def _first_model(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with session.get(f"{url}/v1/models", allow_redirects=False, timeout=aiohttp.ClientTimeout(15)) as reply:
            if reply.status != 200:
                raise LoadError(f"{url}/v1/models answered {await _refusal(reply)}")
            return str(json.loads(await reply.read())["data"][0]["id"])
    except (aiohttp.ClientError, OSError) as error:
        raise LoadError(f"cannot reach {url}: {str(error) or 'no answer in time'}") from None
    except (ValueError, LookupError, TypeError):
        raise LoadError(f"{url}/v1/models lists no model; name one with --model") from None


def _body(target: Target, model: str, text: str, row: Row) -> bytes:
    return msgspec.json.encode(
        {
            "model": model,
            **({"messages": [{"role": "user", "content": text}]} if target.chat else {"prompt": text}),
            "max_tokens": max(1, row.output_length),
            "stream": True,
            "stream_options": {"include_usage": True},
            **({"ignore_eos": True} if target.ignore_eos else {}),
        }
    )


async def _refusal(reply: aiohttp.ClientResponse) -> str:
    text = (await reply.content.read(4096)).decode(errors="replace")
    try:
        text = json.loads(text)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        text = text[:200]
    return f"{reply.status}: {text}"


async def _request(
    session: aiohttp.ClientSession, url: str, body: bytes, row: Row, sent_at: float, measurements: Measurements
) -> None:
    times: list[float] = []
    usage = _Usage()
    complete = False
    headers = {"content-type": "application/json"}
    async with session.post(url, data=aiohttp.BytesPayload(body), headers=headers, allow_redirects=False) as reply:
        if reply.status != 200:
            raise LoadError(await _refusal(reply))
        async for line in reply.content:
            if not line.startswith(b"data:") or not (data := line[5:].strip()):
                continue
            if data == b"[DONE]":
                complete = True
                continue
            chunk = _decode_chunk(data)
            if chunk.error:
                raise LoadError(
                    f"error event: {chunk.error.get('message') if isinstance(chunk.error, dict) else chunk.error}"
                )
            usage = chunk.usage or usage
            for choice in chunk.choices or ():
                complete = complete or bool(choice.finish_reason)
                if choice.text or any(value for name, value in (choice.delta or {}).items() if name != "role"):
                    times.append(time.monotonic())
    if not complete:
        raise LoadError("the stream ended early")
    ended_at = time.monotonic()
    measurements.first_token_seconds.append((times[0] if times else ended_at) - sent_at)
    measurements.inter_token_seconds.extend(later - earlier for earlier, later in pairwise(times))
    measurements.request_seconds.append(ended_at - sent_at)
    measurements.prompt_tokens += usage.prompt_tokens or row.input_length
    measurements.output_tokens += usage.completion_tokens or len(times)
    measurements.cached_tokens += (usage.prompt_tokens_details or _Details()).cached_tokens or 0
