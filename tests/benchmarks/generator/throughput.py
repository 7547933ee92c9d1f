"""Tokens per second through the whole fleet, and from the same engine in a bare loop. Both use one thread."""

import time
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from fleet.bench.load import Prompts
from fleet.bench.trace import Row
from fleet.generator.engine import Engine
from fleet.generator.fetch import TOKENIZER
from fleet.generator.loading import load_engine
from ipc.settings.generator import GeneratorSettings
from tests.benchmarks.generator.fleets import running_fleet, send

_STREAMS = 8
_ROW = Row(0, input_length=24, output_length=64)


class Round(NamedTuple):
    bare_8: float
    fleet_8: float
    fleet_1: float


async def tokens_per_second(model: str, directory: Path, rounds: int) -> list[Round]:
    """The three take turns, so that a busy spell of the machine falls on all of them. No prompt is used twice."""
    engine = load_engine(GeneratorSettings(model=model, directory=str(directory), threads=1))
    tokenizer = Tokenizer.from_file(str(directory / TOKENIZER))
    results = []
    async with running_fleet(model, engine_options={"threads": 1}) as fleet:
        for seed in range(rounds):
            prompts = Prompts(seed=2 * seed)
            bare = _bare_loop(engine, [tokenizer.encode(prompts.text(n, _ROW)).ids for n in range(_STREAMS)])
            many = await send(fleet, [_ROW] * _STREAMS, prompts)
            one = await send(fleet, [_ROW], Prompts(seed=2 * seed + 1))
            results.append(Round(bare, many.output_tokens / many.seconds, one.output_tokens / one.seconds))
    return results


def _bare_loop(engine: Engine, prompts: list[list[int]]) -> float:
    """Greedy, which costs less than the sampling that the fleet does."""
    began = time.monotonic()
    sequences = range(len(prompts))
    tokens = []
    for sequence in sequences:
        engine.open(sequence)
        tokens.append(int(engine.prefill(sequence, prompts[sequence]).argmax()))
    for _ in range(_ROW.output_length - 1):
        tokens = engine.decode(sequences, tokens).argmax(axis=1).tolist()
    seconds = time.monotonic() - began
    for sequence in sequences:
        engine.close(sequence)
    return len(prompts) * _ROW.output_length / seconds
