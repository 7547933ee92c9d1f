"""Traffic in Mooncake's trace format, read from a file or made up."""

import itertools
from collections.abc import Sequence
from math import sqrt
from pathlib import Path
from random import Random
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

BLOCK_TOKENS = 512
_Tokens = Annotated[int, Meta(ge=0, le=2**24)]


class TraceError(ValueError):
    """A trace cannot be read. The message names the file and the line."""


class Row(Struct, frozen=True):
    """One request of a trace."""

    timestamp: Annotated[float, Meta(ge=0, le=1e15)]  # milliseconds
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[int] = []  # One per block; prompts share the prefix for which these are equal.


def read_trace(path: Path, limit: int | None = None) -> list[Row]:
    """The first `limit` rows, in order of time, starting at 0."""
    decode = msgspec.json.Decoder(Row, strict=False).decode
    rows = []
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                    try:
                        rows.append(decode(line))
                    except (ValueError, RecursionError) as error:
                        raise TraceError(f"{path}:{number}: not a row of a Mooncake trace: {error}") from None
                if len(rows) == limit:
                    break
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    if not rows:
        raise TraceError(f"{path} has no requests")
    rows.sort(key=lambda row: row.timestamp)
    return [msgspec.structs.replace(row, timestamp=row.timestamp - rows[0].timestamp) for row in rows]


def swept(rows: Sequence[Row], lowest: float) -> list[Row]:
    """The same requests at a rate that rises steadily from `lowest` times their own to their own, and falls back."""
    half = rows[-1].timestamp / 2
    if lowest == 1 or not half:
        return list(rows)
    rise = 2 * half / (1 + lowest)  # the time that the first half takes
    slope = (1 - lowest) / rise

    def stretched(offset: float) -> float:
        return (sqrt(lowest**2 + 2 * slope * offset) - lowest) / slope

    times = (stretched(at) if at <= half else 2 * rise - stretched(2 * half - at) for at in (r.timestamp for r in rows))
    return [msgspec.structs.replace(row, timestamp=at) for row, at in zip(rows, times, strict=True)]


def block_names(row: Row, number: int, block_tokens: int) -> list[int]:
    """A name for each block of the `number`-th prompt that stands for the whole prefix up to it."""
    names = []
    name = 0
    for index in range(-(-row.input_length // block_tokens)):
        own = (name, row.hash_ids[index]) if index < len(row.hash_ids) else (name, number, index)
        names.append(name := hash(own))
    return names


def synthetic_trace(
    requests: int,
    rate: float,
    *,
    input_tokens: int = 2000,
    output_tokens: int = 200,
    turns: float = 1,
    think_seconds: float = 30,
    prefix_tokens: int = 0,
    prefixes: int = 1,
    spread: float = 0.8,
    block_tokens: int = BLOCK_TOKENS,
    seed: int = 0,
) -> list[Row]:
    """Conversations that start at random, making about `rate` requests a second.

    Each opens with one of `prefixes` shared prefixes and has `turns` turns on average. A turn repeats the
    history and adds about `input_tokens`; lengths are log-normal, and exact with no `spread`.
    """
    random = Random(seed)
    fresh = itertools.count()
    shared = [list(itertools.islice(fresh, prefix_tokens // block_tokens)) for _ in range(prefixes)]

    def length(mean: int) -> int:
        return max(1, round(mean * random.lognormvariate(-(spread**2) / 2, spread)))

    rows: list[Row] = []
    started_at = 0.0
    # Make twice as many rows as needed and keep the earliest, so that the traffic does not thin out at the end.
    while len(rows) < (2 * requests if turns > 1 else requests):
        at = started_at = started_at + random.expovariate(rate / turns)
        history = random.choice(shared)
        tokens = prefix_tokens
        while True:
            tokens += length(input_tokens)
            ids = history + list(itertools.islice(fresh, -(-tokens // block_tokens) - len(history)))
            rows.append(Row(at * 1000, tokens, length(output_tokens), ids))
            if random.random() < 1 / turns:
                break
            history = ids[: tokens // block_tokens]
            tokens += rows[-1].output_length
            at += think_seconds * random.uniform(0.5, 1.5)
    return sorted(rows, key=lambda row: row.timestamp)[:requests]


def percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[min(len(ordered) - 1, int(len(ordered) * share))] if ordered else 0.0
