"""`python -m tests.benchmarks.generator`: each benchmark prints a line of JSON."""

import asyncio
import time
from pathlib import Path
from statistics import median
from typing import get_args

import click
import uvloop

from fleet.generator.errors import ModelError
from fleet.generator.fetch import fetch_model
from fleet.generator.loading import load_engine
from fleet.schema.settings import DEFAULT_MODEL
from ipc.settings.generator import GeneratorSettings, TransportName
from tests.benchmarks.gateway import GatewayError
from tests.benchmarks.generator import interference, llamacpp, throughput, token_cost, transports
from tests.benchmarks.generator.fleets import running_fleet
from tests.benchmarks.report import report

_IDLE_SECONDS = 5


@click.group(invoke_without_command=True, context_settings={"show_default": True})
@click.option("--model", default=DEFAULT_MODEL)
@click.pass_context
def main(context: click.Context, model: str) -> None:
    """With no command, runs all that need no peer."""
    context.obj = model
    if context.invoked_subcommand is None:
        for command in (start, streams, tokens, disaggregation, transfer):
            context.invoke(command)


@main.command()
@click.pass_obj
def start(model: str) -> None:
    """Seconds until 8 frontends are ready with the model cached, and that fleet's share of a core when idle."""
    load_engine(GeneratorSettings(model=model, directory=str(fetch_model(model, weights=True))))

    async def measure() -> None:
        began = time.monotonic()
        async with running_fleet(model, frontends=8) as fleet:
            ready = time.monotonic()
            cpu = fleet.cpu_seconds()
            await asyncio.sleep(_IDLE_SECONDS)
            idle = (fleet.cpu_seconds() - cpu) / (time.monotonic() - ready)
            report("start", ready_seconds=ready - began, cpu_seconds=cpu, idle_percent_of_a_core=100 * idle)

    uvloop.run(measure())


@main.command()
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.pass_obj
def streams(model: str, rounds: int) -> None:
    """Tokens per second of 8 streams, against a bare engine loop and against 1 stream."""
    results = uvloop.run(throughput.tokens_per_second(model, fetch_model(model, weights=True), rounds))
    report(
        "streams",
        **dict(zip(throughput.Round._fields, map(median, zip(*results, strict=True)), strict=True)),
        fleet_over_bare=median(result.fleet_8 / result.bare_8 for result in results),
        eight_over_one=median(result.fleet_8 / result.fleet_1 for result in results),
    )


@main.command("llamacpp")
@click.argument("gguf", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--llama-server", "program", default="llama-server")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.pass_obj
def against_llamacpp(model: str, gguf: Path, program: str, rounds: int) -> None:
    """Decode and prefill rates against llama.cpp's server. GGUF holds the same model in Q8_0."""
    for load, rates in uvloop.run(llamacpp.tokens_per_second(model, program, gguf, rounds)).items():
        report(
            "llamacpp",
            load=load,
            fleet=median(ours for ours, _ in rates),
            llamacpp=median(theirs for _, theirs in rates),
            ratio=median(ours / theirs for ours, theirs in rates),
        )


@main.command()
@click.pass_obj
def tokens(model: str) -> None:
    """CPU per token at token 2,000 against the first tokens, with 512 streams from the sim engine."""
    early, late = uvloop.run(token_cost.early_and_late(model))
    report(
        "tokens",
        early_token=round(early.middle_token),
        early_microseconds=early.cpu_seconds_per_token * 1e6,
        late_token=round(late.middle_token),
        late_microseconds=late.cpu_seconds_per_token * 1e6,
        ratio=late.cpu_seconds_per_token / early.cpu_seconds_per_token,
    )


@main.command()
@click.pass_obj
def disaggregation(model: str) -> None:
    """The p99 inter-token time while long prompts arrive. The ratio is to the better aggregated layout."""
    results = {layout: uvloop.run(interference.latencies(model, layout)) for layout in interference.LAYOUTS}
    gaps = {layout: result.p99_inter_token for layout, result in results.items()}
    report(
        "disaggregation",
        **{f"{layout}_p99_ms": gap * 1000 for layout, gap in gaps.items()},
        **{f"{layout}_first_token_seconds": result.long_prompt_first_token for layout, result in results.items()},
        ratio=gaps.pop("disaggregated") / min(gaps.values()),
    )


@main.command()
@click.option("--transport", "names", type=click.Choice(get_args(TransportName)), multiple=True, default=("shm", "tcp"))
def transfer(names: tuple[str, ...]) -> None:
    """Each KV transport's throughput against a plain copy."""
    rounds = transports.bytes_per_second(names, 7)
    report(
        "transfer",
        **{f"{way}_gb_per_second": median(rates[way] for rates in rounds) / 1e9 for way in rounds[0]},
        **{f"{way}_over_copy": median(rates[way] / rates["copy"] for rates in rounds) for way in names},
    )


if __name__ == "__main__":
    try:
        main()
    except (GatewayError, ModelError) as error:
        raise SystemExit(f"Error: {error}") from None
