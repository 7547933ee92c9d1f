"""Multi-turn chats through a gateway onto two real vLLM servers, which count their own cached tokens.

The servers run SmolLM2's tokenizer and chat template on a tiny model of random weights. Which tokens are cached does
not depend on the weights. Times do, so this benchmark reports none.
"""

import asyncio
import json
import shlex
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict, dataclass

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from fleet.generator.fetch import fetch_model
from tests.benchmarks.gateway import MODEL, Gateway, GatewayError
from tests.benchmarks.report import report
from tests.benchmarks.routing.chats import Turn, users_turns
from tests.support.paths import ROOT

_CACHE_TOKENS = 8192  # of each server: the chats need more than one cache, and less than two
_SERVERS = 2
_BLOCK_TOKENS = 32
_REPLY_TOKENS = 8
_START_SECONDS = 600
_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TINY_MODEL = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
}


@dataclass(frozen=True)
class Counts:
    """What the servers' own counters gained during the chats."""

    prompt_tokens: int
    cached_tokens: int
    busiest_share: float  # of the prompt tokens
    preemptions: int


@dataclass(frozen=True)
class Demand:
    """What the chats ask of a cache, whatever the routing."""

    reusable_tokens: int  # the cached tokens of one cache that never evicts
    working_set_tokens: int  # the most that must be held at once for that, if replies take no time


async def compare_on_vllm(templates: Mapping[str, str], seeds: Sequence[int]) -> None:
    async with _vllm_servers() as urls:
        for seed in seeds:
            await _compare(templates, urls, seed)


async def _compare(templates: Mapping[str, str], urls: Sequence[str], seed: int) -> None:
    users = users_turns(seed)
    demand = await _measure_demand(urls[0], users)
    report("vllm_chats", seed=seed, requests=sum(map(len, users)), cache_tokens=_CACHE_TOKENS, **asdict(demand))
    for name, template in templates.items():
        counts = await _count_tokens(template, urls, users)
        shares = {
            "cache_hits": counts.cached_tokens / counts.prompt_tokens,
            "of_reusable": counts.cached_tokens / demand.reusable_tokens,
        }
        report("vllm", seed=seed, gateway=name, **asdict(counts), **shares)


@asynccontextmanager
async def _vllm_servers() -> AsyncIterator[list[str]]:
    """Yields their URLs."""
    command = [
        *("env", "VLLM_SERVER_DEV_MODE=1"),  # for /reset_prefix_cache
        *(str(ROOT / "tests/support/cpu_engines/vllm/serve"), str(fetch_model(_SOURCE, weights=False))),
        *("--served-model-name", MODEL, "--load-format", "dummy", "--hf-overrides", json.dumps(_TINY_MODEL)),
        *("--block-size", str(_BLOCK_TOKENS), "--num-gpu-blocks-override", str(_CACHE_TOKENS // _BLOCK_TOKENS)),
        *("--max-model-len", "4096", "--enable-prompt-tokens-details"),
    ]
    template = shlex.join(command).replace("{", "{{").replace("}", "}}") + " --port {port}"
    servers = [Gateway(template, [], start_seconds=_START_SECONDS) for _ in range(_SERVERS)]
    async with AsyncExitStack() as stack:
        for server in servers:
            await stack.enter_async_context(server)
        yield [server.url for server in servers]


async def _count_tokens(template: str, urls: Sequence[str], users: Sequence[Sequence[Turn]]) -> Counts:
    """Starts a new gateway, empties the servers' caches, and has all users chat at once."""
    async with Gateway(template, urls) as gateway, _client() as client:
        for url in urls:
            async with client.post(f"{url}/reset_prefix_cache") as reply:
                if not (await reply.json())["success"]:
                    raise GatewayError(f"{url} did not empty its cache")
        before = [await _read_counters(client, url) for url in urls]
        await asyncio.gather(*(_chat(client, gateway.url, turns) for turns in users))
        after = [await _read_counters(client, url) for url in urls]
    gains = [end - start for start, end in zip(before, after, strict=True)]
    prompt_tokens = [gain["vllm:prefix_cache_queries_total"] for gain in gains]
    return Counts(
        prompt_tokens=sum(prompt_tokens),
        cached_tokens=sum(gain["vllm:prefix_cache_hits_total"] for gain in gains),
        busiest_share=max(prompt_tokens) / sum(prompt_tokens),
        preemptions=sum(gain["vllm:num_preemptions_total"] for gain in gains),
    )


async def _measure_demand(url: str, users: Sequence[Sequence[Turn]]) -> Demand:
    uses: dict[int, list[float]] = {}  # the times at which each block is asked for
    async with _client() as client:
        for turns in users:
            sent_at = 0.0
            for turn in turns:
                sent_at += turn.pause_seconds
                for block in await _block_hashes(client, url, turn):
                    uses.setdefault(block, []).append(sent_at)
    reuses = sum(len(times) - 1 for times in uses.values())
    spans = [(min(times), max(times)) for times in uses.values()]
    moments = {first for first, _ in spans}
    most_held = max(sum(first <= moment < last for first, last in spans) for moment in moments)
    return Demand(reuses * _BLOCK_TOKENS, most_held * _BLOCK_TOKENS)


def _client() -> aiohttp.ClientSession:
    # A server may close an idle connection just as a request is sent on it.
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True), raise_for_status=True)


async def _chat(client: aiohttp.ClientSession, url: str, turns: Sequence[Turn]) -> None:
    options = {"model": MODEL, "max_tokens": _REPLY_TOKENS, "stream": True, "stream_options": {"include_usage": True}}
    for turn in turns:
        await asyncio.sleep(turn.pause_seconds)
        async with client.post(f"{url}/v1/chat/completions", json={**options, "messages": turn.messages}) as reply:
            events = await reply.read()
        if b"data: [DONE]" not in events or b'"error":{' in events:
            raise GatewayError(f"a request failed: {events[-500:]!r}")


async def _read_counters(client: aiohttp.ClientSession, url: str) -> Counter[str]:
    async with client.get(f"{url}/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    counters: Counter[str] = Counter()
    for family in families:
        if family.type == "counter":
            for sample in family.samples:
                counters[sample.name] += round(sample.value)
    return counters


async def _block_hashes(client: aiohttp.ClientSession, url: str, turn: Turn) -> list[int]:
    """A hash of the prompt up to the end of each whole block."""
    async with client.post(f"{url}/tokenize", json={"model": MODEL, "messages": turn.messages}) as reply:
        tokens = (await reply.json())["tokens"]
    return [hash(tuple(tokens[:end])) for end in range(_BLOCK_TOKENS, len(tokens) + 1, _BLOCK_TOKENS)]
