"""Tokens per second as a client sees them, from the default fleet and from llama.cpp's server on the same cores."""

import shlex
from pathlib import Path

from fleet.bench.load import Prompts
from fleet.bench.trace import Row
from fleet.supervisor.planner.replicas import usable_cores
from tests.benchmarks.gateway import MODEL, Gateway
from tests.benchmarks.generator.fleets import running_fleet, send

_STREAMS = 8
_CONTEXT = 2048
LOADS = {
    "decode_1": [Row(0, input_length=8, output_length=128)],
    "decode_8": [Row(0, input_length=8, output_length=64)] * _STREAMS,
    "prefill": [Row(0, input_length=1500, output_length=1)],
}
_WARM_UP = [Row(0, input_length=40, output_length=4)] * 2


async def tokens_per_second(model: str, program: str, gguf: Path, rounds: int) -> dict[str, list[tuple[float, float]]]:
    """Fleet's rate and llama.cpp's, for each load and round. They take turns, and no prompt is used twice."""
    template = (
        f"{shlex.join([program, '--model', str(gguf)])} --alias {MODEL} --host 127.0.0.1 --port {{port}} "
        f"--threads {usable_cores()} --parallel {_STREAMS} --ctx-size {_STREAMS * _CONTEXT}"
    )
    rates: dict[str, list[tuple[float, float]]] = {name: [] for name in LOADS}
    async with running_fleet(model) as fleet, Gateway(template, []) as peer:
        for server in (fleet, peer):
            await send(server, _WARM_UP, Prompts(seed=0))
        for seed, name in enumerate(list(LOADS) * rounds, start=1):
            prompts = Prompts(seed=seed)
            rates[name].append((await _rate(fleet, name, prompts), await _rate(peer, name, prompts)))
    return rates


async def _rate(server: Gateway, load: str, prompts: Prompts) -> float:
    measured = await send(server, LOADS[load], prompts)
    return (measured.prompt_tokens if load == "prefill" else measured.output_tokens) / measured.seconds
