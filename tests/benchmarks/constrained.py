"""`python -m tests.benchmarks.constrained`: tokens per second under a JSON schema, against the same chats with none."""

import asyncio
import time
from itertools import count
from statistics import median
from typing import Any

import aiohttp
import click
import uvloop

from fleet.generator.errors import ModelError
from fleet.generator.fetch import fetch_model
from fleet.schema.settings import DEFAULT_MODEL
from tests.benchmarks.gateway import MODEL, GatewayError
from tests.benchmarks.generator.fleets import running_fleet
from tests.benchmarks.report import report

_TOKENS = 64
_KINDS = ("free", "cached_schema", "new_schema")
_CITIES = ("Oslo", "Lima", "Cairo", "Perth", "Quito", "Kyoto", "Turin", "Accra")
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["baker", "teacher", "engineer"]},
        "email": {"type": "string", "format": "email"},
        "hobbies": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "role", "email", "hobbies"],
}
# Both kinds of reply run to `_TOKENS`: a free one ignores its end, and no array this long fits.
_MIN_PEOPLE = 100
_unused_lengths = count(_MIN_PEOPLE + 1)


def _request(kind: str, stream: int) -> dict[str, Any]:
    prompt = f"List people who live in {_CITIES[stream]} as JSON, with name, age, role, email and hobbies."
    request = {"model": MODEL, "messages": [{"role": "user", "content": prompt}], "max_tokens": _TOKENS}
    if kind == "free":
        return {**request, "ignore_eos": True}
    people = _MIN_PEOPLE if kind == "cached_schema" else next(_unused_lengths)
    schema = {"type": "array", "items": _PERSON, "minItems": people}
    return {**request, "response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": schema}}}


async def _tokens_per_second(session: aiohttp.ClientSession, kind: str, streams: int) -> float:
    async def complete(stream: int) -> None:
        async with session.post("/v1/chat/completions", json=_request(kind, stream)) as response:
            reply = await response.json()
        if reply.get("usage", {}).get("completion_tokens") != _TOKENS:
            raise GatewayError(f"a reply is not {_TOKENS} tokens long: {reply}")

    began = time.monotonic()
    await asyncio.gather(*map(complete, range(streams)))
    return streams * _TOKENS / (time.monotonic() - began)


async def _measure(model: str, rounds: int, stream_counts: tuple[int, ...]) -> None:
    async with running_fleet(model) as fleet, aiohttp.ClientSession(fleet.url) as session:
        # Put the prompts in the prefix cache, so that no prefill hides the cost of decoding.
        await _tokens_per_second(session, "cached_schema", max(stream_counts))
        for streams in stream_counts:
            results = []
            for number in range(rounds):
                first = number % len(_KINDS)
                kinds = _KINDS[first:] + _KINDS[:first]
                results.append({kind: await _tokens_per_second(session, kind, streams) for kind in kinds})
            rates = {kind: median(result[kind] for result in results) for kind in _KINDS}
            ratios = {f"{kind}_over_free": median(each[kind] / each["free"] for each in results) for kind in _KINDS[1:]}
            report("constrained", streams=streams, **rates, **ratios)


@click.command(context_settings={"show_default": True})
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--rounds", type=click.IntRange(1), default=9)
@click.option("--streams", type=click.IntRange(1, len(_CITIES)), multiple=True, default=(1, len(_CITIES)))
def main(model: str, rounds: int, streams: tuple[int, ...]) -> None:
    """Prints a line of JSON for each number of streams. With `new_schema`, each request has its own schema."""
    try:
        fetch_model(model, weights=True)
        uvloop.run(_measure(model, rounds, streams))
    except (GatewayError, ModelError) as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
