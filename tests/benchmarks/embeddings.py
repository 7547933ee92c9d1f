"""Embeddings of short texts from many clients: a whole fleet, beside llama.cpp's server on the same model.

Each client sends one text at a time, and no text is sent twice. The servers take turns, so that a change in the
machine's speed meets them all.
"""

import asyncio
import base64
import contextlib
import itertools
import json
import random
import shlex
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import click
import numpy as np
import uvloop

from fleet.generator.engines.onnx.encoder_weights import EncoderWeights
from fleet.generator.fetch import fetch_model
from fleet.supervisor.planner.replicas import usable_cores
from tests.benchmarks.gateway import Gateway, GatewayError, fleet_template
from tests.benchmarks.report import report

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_WORDS_PER_TEXT = (5, 20)
_WARM_UP_SECONDS = 1.0
_LEAST_COSINE = 0.995


class _EmbeddingServer(Gateway):
    ready_request = ("/v1/embeddings", {"input": "ready?"})


def _texts() -> Iterator[str]:
    """Random words of English, from the licence that comes with Python."""
    words = Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text().split()
    words = [word for word in words if word.isalpha()]
    choose = random.Random(0)
    while True:
        yield " ".join(choose.choices(words, k=choose.randint(*_WORDS_PER_TEXT)))


def _write_gguf(directory: Path, target: Path, weight_type: str) -> None:
    """The BERT in that folder, for llama.cpp, with its matrices in `F32`, `F16` or `Q8_0`."""
    import gguf

    source = EncoderWeights(directory)
    config = source.config
    writer = gguf.GGUFWriter(target, "bert")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    _add_vocabulary(writer, json.loads((directory / "tokenizer.json").read_text())["model"]["vocab"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
    kind = gguf.GGMLQuantizationType[weight_type]
    for name, shape in _tensor_shapes(source).items():
        values = source.read(name, *shape)
        own_name = names.get_name(name, (".weight", ".bias"))
        if name.startswith("encoder.") and len(shape) == 2:
            writer.add_tensor(own_name, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(own_name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: Any, vocabulary: dict[str, int]) -> None:
    """llama.cpp marks the start of a word, where WordPiece marks its continuation."""

    def respell(token: str) -> str:
        if token.startswith("[") and token.endswith("]"):
            return token
        return token[2:] if token.startswith("##") else f"\u2581{token}"

    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(2)
    writer.add_token_list([respell(token) for token in sorted(vocabulary, key=vocabulary.__getitem__)])


def _tensor_shapes(source: EncoderWeights) -> dict[str, tuple[int, ...]]:
    config = source.config
    family = source.family
    width = config.hidden_size
    tables = {"word": config.vocab_size, "position": config.max_position_embeddings, "token_type": 2}
    weights: dict[str, tuple[int, ...]] = {"embeddings.LayerNorm": (width,)}
    for number in range(config.num_hidden_layers):
        layer: dict[str, tuple[int, ...]] = {
            **dict.fromkeys((*family.query_key_value, family.attention_output), (width, width)),
            **dict.fromkeys((family.attention_norm, family.output_norm), (width,)),
            family.up: (config.intermediate_size, width),
            family.down: (width, config.intermediate_size),
        }
        weights |= {f"{family.layers}.{number}.{name}": shape for name, shape in layer.items()}
    return {
        **{f"embeddings.{name}_embeddings.weight": (rows, width) for name, rows in tables.items()},
        **{f"{name}.weight": shape for name, shape in weights.items()},
        **{f"{name}.bias": shape[:1] for name, shape in weights.items()},
    }


async def _embed(session: aiohttp.ClientSession, server: Gateway, text: str) -> dict[str, Any]:
    body = {"input": text, "encoding_format": "base64"}  # as the `openai` client asks
    async with session.post(f"{server.url}/v1/embeddings", json=body) as reply:
        if reply.status != 200:
            raise GatewayError(f"a request failed with {reply.status}: {await reply.text()}")
        answer: dict[str, Any] = await reply.json()
        return answer


async def _check_agreement(session: aiohttp.ClientSession, servers: dict[str, Gateway], text: str) -> None:
    """Shows that every server computes the same model, on the same tokens."""
    vectors = {}
    for name, server in servers.items():
        answer = await _embed(session, server, text)
        vectors[name] = np.frombuffer(base64.b64decode(answer["data"][0]["embedding"]), "<f4")
    for name, vector in vectors.items():
        if (cosine := vector @ vectors["fleet"]) < _LEAST_COSINE:
            raise GatewayError(f"the embeddings of {name} differ from Fleet's: their cosine is {cosine}")


async def _measure(
    session: aiohttp.ClientSession, server: Gateway, texts: Iterator[str], clients: int, seconds: float
) -> dict[str, float]:
    latencies: list[float] = []
    tokens: list[int] = []
    started = time.monotonic()

    async def client() -> None:
        while (sent := time.monotonic()) < started + seconds:
            tokens.append((await _embed(session, server, next(texts)))["usage"]["prompt_tokens"])
            latencies.append(time.monotonic() - sent)

    await asyncio.gather(*(client() for _ in range(clients)))
    return {
        "texts_per_second": len(latencies) / (time.monotonic() - started),
        "p99_ms": 1000 * statistics.quantiles(latencies, n=100)[-1],
        "tokens_per_text": statistics.mean(tokens),
    }


async def _run(
    program: str, flags: str, weight_types: tuple[str, ...], clients: int, seconds: float, runs: int
) -> None:
    directory = fetch_model(MODEL, weights=True)
    texts = _texts()
    async with contextlib.AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fleet-bench-")))
        templates = {"fleet": f"{fleet_template(2)} --model {MODEL}"}
        for weight_type in weight_types:
            path = scratch / f"{weight_type}.gguf"
            _write_gguf(directory, path, weight_type)
            command = shlex.join([program, "--embeddings", "-m", str(path), "-t", str(usable_cores())])
            templates[f"llama.cpp {weight_type}"] = f"{command} --port {{port}} {flags}"
        servers: dict[str, Gateway] = {
            name: await stack.enter_async_context(_EmbeddingServer(template, []))
            for name, template in templates.items()
        }
        # llama.cpp closes a connection after a few seconds, so none is kept from one turn to the next.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        for text in itertools.islice(texts, 5):
            await _check_agreement(session, servers, text)
        for server in servers.values():
            await _measure(session, server, texts, clients, _WARM_UP_SECONDS)
        results = [
            {name: await _measure(session, server, texts, clients, seconds) for name, server in servers.items()}
            for _ in range(runs)
        ]
    for name in servers:
        medians = {figure: statistics.median(run[name][figure] for run in results) for figure in results[0][name]}
        ratio = statistics.median(run["fleet"]["texts_per_second"] / run[name]["texts_per_second"] for run in results)
        report("embeddings", server=name, clients=clients, **medians, fleet_ratio=ratio)


@click.command(help=__doc__)
@click.option("--llama-server", "program", default="llama-server", help="llama.cpp's server.")
@click.option("--llama-flags", "flags", default="-np 32 -c 8192 -b 2048 -ub 2048 --cache-ram 0 --log-disable")
@click.option("--weights", "weight_types", multiple=True, default=("F32", "F16", "Q8_0"), help="For llama.cpp.")
@click.option("--clients", default=32)
@click.option("--seconds", default=4.0, help="Of each run, for each server.")
@click.option("--runs", default=3)
def main(program: str, flags: str, weight_types: tuple[str, ...], clients: int, seconds: float, runs: int) -> None:
    uvloop.run(_run(program, flags, weight_types, clients, seconds, runs))


if __name__ == "__main__":
    main()
