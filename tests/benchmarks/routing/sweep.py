"""The default policy against `least_load` on random fleets and traffic, in virtual time.

python -m tests.benchmarks.routing.sweep
"""

from dataclasses import dataclass
from itertools import cycle, islice
from random import Random
from statistics import fmean, geometric_mean
from typing import Any

import click

from fleet.bench.simulate.engine import EngineModel
from fleet.bench.simulate.replay import Replay
from fleet.bench.trace import synthetic_trace
from tests.benchmarks.report import report

_TOLERATED_RATIO = 1.05
_TRAFFIC: dict[str, dict[str, Any]] = {
    "long replies": {"input_tokens": 150, "output_tokens": 800},
    "long prompts": {"input_tokens": 4000},
    "one system prompt": {"input_tokens": 300, "output_tokens": 300, "prefix_tokens": 2048},
    "chats": {"input_tokens": 1500, "turns": 4, "prefix_tokens": 1024},
    "agents": {"input_tokens": 600, "turns": 12, "think_seconds": 8, "prefix_tokens": 8192, "prefixes": 3},
    "documents": {"input_tokens": 300, "output_tokens": 100, "prefix_tokens": 8192, "prefixes": 64},
}
# Factors of the prefill and the decode speed, dealt out to workers in turn.
_SPEEDS = {
    "equal": [(1.0, 1.0)],
    "unequal": [(0.5, 0.5), (2.0, 2.0), (1.0, 1.0)],
    "unequal prefill": [(2.0, 1.0), (0.6, 1.0)],
    "unequal decode": [(1.0, 0.5), (1.0, 1.5)],
    "fast prefill with slow decode": [(2.0, 0.6), (0.6, 1.6)],
}


@dataclass(frozen=True)
class Setting:
    """A fleet and its traffic."""

    description: str
    engines: list[EngineModel]
    replay: Replay
    stream: bool

    def run(self, policy: str) -> dict[str, float]:
        return self.replay.run(policy, self.engines, self.stream).summary()


def random_setting(seed: int, requests: int) -> Setting:
    random = Random(seed)
    workers = random.choice([2, 4, 8, 32])
    traffic = random.choice(list(_TRAFFIC))
    speeds = random.choice(["equal"] * 3 + list(_SPEEDS))
    utilization = random.uniform(0.2, 0.8)
    stream = random.random() < 0.75
    typical = EngineModel(
        cache_tokens=random.choice([120_000, 1_000_000]),
        slowdown=random.choice([0.01, 0.025, 0.1]),
        prefill_chunk=random.choice([0, 256]),
    )
    engines = [typical.scaled(*factors) for factors in islice(cycle(_SPEEDS[speeds]), workers)]
    sample = synthetic_trace(200, 0.01, seed=seed, **_TRAFFIC[traffic])
    prompt_tokens = fmean(row.input_length for row in sample)
    reply_tokens = fmean(row.output_length for row in sample)
    # The seconds of a worker that a request takes with no cache hit. A batch of 40 streams counts as a full worker.
    stream_share = typical.slowdown + 1 / 40
    capacity = sum(
        1 / (prompt_tokens / engine.prefill_rate + reply_tokens * stream_share / engine.decode_rate)
        for engine in engines
    )
    rows = synthetic_trace(requests, utilization * capacity, seed=seed, **_TRAFFIC[traffic])
    description = f"{traffic} on {workers} workers ({speeds}) at {utilization:.0%}{'' if stream else ', not streamed'}"
    return Setting(description, engines, Replay(rows), stream)


@click.command(context_settings={"show_default": True})
@click.option("--settings", type=click.IntRange(1), default=480)
@click.option("--first-seed", type=int, default=0)
@click.option("--requests", type=click.IntRange(1), default=1500, help="In each setting, from a cold start.")
def sweep(settings: int, first_seed: int, requests: int) -> None:
    """Mean first-token and inter-token times as ratios to those of `least_load`, and each loss of over 5%."""
    first_token = []
    inter_token = []
    losses = 0
    for seed in range(first_seed, first_seed + settings):
        setting = random_setting(seed, requests)
        ours = setting.run("cache_aware")
        least_load = setting.run("least_load")
        first_token.append(ours["ttft_mean"] / least_load["ttft_mean"])
        inter_token.append(ours["itl_mean"] / least_load["itl_mean"])
        if max(first_token[-1], inter_token[-1]) > _TOLERATED_RATIO:
            losses += 1
            report("sweep_loss", seed=seed, setting=setting.description, ttft=first_token[-1], itl=inter_token[-1])
    report("sweep", settings=settings, losses=losses, ttft=geometric_mean(first_token), itl=geometric_mean(inter_token))


if __name__ == "__main__":
    sweep()
