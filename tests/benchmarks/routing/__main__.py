"""`python -m tests.benchmarks.routing`: each benchmark prints lines of JSON."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import median

import click
import uvloop

from fleet.bench.load import Measurements, Prompts, Target, run_load
from fleet.bench.simulate.engine import EngineModel
from fleet.bench.trace import Row, TraceError, read_trace, synthetic_trace
from fleet.cli.numbers import POSITIVE
from tests.benchmarks.gateway import MODEL, Gateway, GatewayError, fleet_template
from tests.benchmarks.report import report
from tests.benchmarks.routing.agents import measure
from tests.benchmarks.routing.live_engine import live_engines
from tests.benchmarks.routing.selection import link_seconds, router_seconds
from tests.support.agent_traffic import APIS

_ROUNDS = 5


@click.group(invoke_without_command=True, context_settings={"show_default": True})
@click.pass_context
def main(context: click.Context) -> None:
    """With no command, runs all four."""
    if context.invoked_subcommand is None:
        for command in (link, scale, replay, agents):
            context.invoke(command)


@main.command()
def link() -> None:
    """Select/finish pairs per CPU second of a real coordinator with 8 workers."""
    seconds = median(uvloop.run(link_seconds(8, _ROUNDS)))
    report("link", pairs_per_second=round(1 / seconds), microseconds=seconds * 1e6)


@main.command()
def scale() -> None:
    """A selection among 512 workers against one among 8."""
    rounds = list(zip(router_seconds(8, _ROUNDS), router_seconds(512, _ROUNDS), strict=True))
    few, many = (median(seconds) * 1e6 for seconds in zip(*rounds, strict=True))
    report("scale", microseconds_8=few, microseconds_512=many, ratio=median(many / few for few, many in rounds))


@main.command()
@click.argument("peers", metavar="[NAME=COMMAND]...", nargs=-1)
@click.option("--trace", type=click.Path(path_type=Path), help="In Mooncake's format.  [default: synthetic chats]")
@click.option("--requests", type=click.IntRange(1), default=3000)
@click.option("--engines", type=click.IntRange(1, 256), default=8)
@click.option("--speed", type=POSITIVE, default=20, help="How much faster than the trace the clock runs.")
def replay(peers: Sequence[str], trace: Path | None, requests: int, engines: int, speed: float) -> None:
    """Replay a trace through Fleet, and through each peer, onto simulated engines.

    A COMMAND has the fields {port}, {admin}, {urls} and {dir}. Times are the trace's, as the client sees them.
    """
    templates = {"fleet": fleet_template(2)}
    for peer in peers:
        name, equals, templates[name] = peer.partition("=")
        if not equals:
            raise click.BadParameter(f"{peer!r} is not NAME=COMMAND")
    if trace:
        rows = read_trace(trace, requests)
    else:
        lengths = {"input_tokens": 5000, "output_tokens": 300, "prefix_tokens": 1024}
        rows = synthetic_trace(requests, 0.65 * engines, turns=3, think_seconds=40, **lengths)
    for name, template in templates.items():
        summary = uvloop.run(_replay(rows, template, engines, speed)).summary()
        first_token = {f"ttft_{rank}": seconds * speed for rank, seconds in (summary["ttft"] or {}).items()}
        report("replay", gateway=name, failed=summary["failed"], cache_hits=summary["cache_hits"], **first_token)


@main.command()
@click.option("--api", "apis", type=click.Choice(list(APIS)), multiple=True, default=list(APIS))
@click.option("--policy", default="cache_aware")
@click.option("--headers", "header_choices", type=bool, multiple=True, default=[False, True], help="Name each session.")
@click.option("--seed", "seeds", type=int, multiple=True, default=[101])
@click.option("--sessions", type=click.IntRange(1), default=3, help="For each of 24 users.")
@click.option("--speed", type=POSITIVE, default=30, help="How much faster than the engines' the clock runs.")
def agents(
    apis: Sequence[str], policy: str, header_choices: Sequence[bool], seeds: Sequence[int], sessions: int, speed: float
) -> None:
    """The cache hits of coding agents' sessions on four simulated engines, against those of one pooled cache."""
    template = f"{fleet_template(2)} --policy {policy}"
    for seed, api, headers in product(seeds, apis, header_choices):
        hits = uvloop.run(measure(template, APIS[api], headers=headers, sessions=sessions, seed=seed, speed=speed))
        figures = {"cache_hits": hits.share, "pooled": hits.pooled_share, "ratio": hits.share / hits.pooled_share}
        report("agents", api=api, policy=policy, headers=headers, seed=seed, requests=hits.requests, **figures)


async def _replay(rows: Sequence[Row], template: str, engines: int, speed: float) -> Measurements:
    measurements = Measurements()
    async with live_engines(engines, EngineModel(), speed) as urls, Gateway(template, urls) as gateway:
        target = Target(url=gateway.url, model=MODEL, chat=False)
        await run_load(target, rows, Prompts(), measurements, concurrency=len(rows), time_scale=speed)
    return measurements


if __name__ == "__main__":
    try:
        main()
    except (GatewayError, TraceError) as error:
        raise SystemExit(f"Error: {error}") from None
