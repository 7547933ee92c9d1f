"""`python -m tests.benchmarks.routing`: each benchmark prints lines of JSON."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import median

import click
import uvloop

from fleet.bench.trace import TraceError, read_trace
from fleet.cli.numbers import POSITIVE
from tests.benchmarks.gateway import GatewayError, fleet_template
from tests.benchmarks.report import report
from tests.benchmarks.routing.agents import measure
from tests.benchmarks.routing.peers import DYNAMO_SETTINGS, dynamo_template, smg_template
from tests.benchmarks.routing.real_vllm import compare_on_vllm
from tests.benchmarks.routing.replay import ENGINE, replay_once, report_medians, starting_at_zero, synthetic_chats
from tests.benchmarks.routing.selection import link_seconds, router_seconds
from tests.support.agent_traffic import APIS

_ROUNDS = 5
_PEERS = click.Path(exists=True, file_okay=False, path_type=Path)


@click.group(invoke_without_command=True, context_settings={"show_default": True})
@click.pass_context
def main(context: click.Context) -> None:
    """With no command, runs those that compare Fleet with no other router."""
    if context.invoked_subcommand is None:
        for command in (link, scale, agents):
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
@click.argument("others", metavar="[NAME=COMMAND]...", nargs=-1)
@click.option("--peers", type=_PEERS, help="The `bin` of a virtual environment with SMG and Dynamo.")
@click.option(
    "--dynamo",
    "dynamo_settings",
    metavar="NAME=VALUE,...",
    multiple=True,
    help="Also run Dynamo with these DYN_ROUTER_* settings.",
)
@click.option("--trace", type=click.Path(path_type=Path), help="In Mooncake's format.  [default: synthetic chats]")
@click.option("--skip", type=click.IntRange(0), default=0, help="Leave out this many requests at the start.")
@click.option("--requests", type=click.IntRange(1), default=3000)
@click.option("--seed", type=int, default=0, help="Of the synthetic chats.")
@click.option("--engines", type=click.IntRange(1, 256), default=8, help="For each gateway.")
@click.option("--speed", type=POSITIVE, default=10, help="How much faster than the trace the clock runs.")
@click.option("--runs", type=click.IntRange(1), default=1)
def replay(
    others: Sequence[str],
    peers: Path | None,
    dynamo_settings: Sequence[str],
    trace: Path | None,
    skip: int,
    requests: int,
    seed: int,
    engines: int,
    speed: float,
    runs: int,
) -> None:
    """Replay a trace through Fleet, and through each peer, onto simulated engines.

    A COMMAND is a further gateway, with the fields {port}, {admin}, {urls} and {dir}. Times are the trace's, as the
    client sees them. A run is distorted if the machine was too busy to keep the pace: lower --speed, or wait.
    """
    templates = {"fleet": fleet_template(2), **_peer_templates(peers, dynamo_settings)}
    for other in others:
        name, equals, templates[name] = other.partition("=")
        if not equals:
            raise click.BadParameter(f"{other!r} is not NAME=COMMAND")
    rows = read_trace(trace, skip + requests) if trace else synthetic_chats(skip + requests, engines, seed)
    if skip >= len(rows):
        raise click.BadParameter(f"{trace} has only {len(rows)} requests", param_hint="--skip")
    rows = starting_at_zero(rows[skip:])
    results = []
    for number in range(1, runs + 1):
        run = uvloop.run(replay_once(rows, templates, engines, speed))
        report("replay_run", run=number, requests=len(rows), lag=run.lag, distorted=run.is_distorted)
        results.append(run)
    report_medians(results)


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


@main.command()
@click.option("--peers", type=_PEERS, help="The `bin` of a virtual environment with SMG.")
@click.option("--seed", "seeds", type=int, multiple=True, default=[1])
def vllm(peers: Path | None, seeds: Sequence[int]) -> None:
    """The cached tokens that two real vLLM servers count, behind Fleet, SMG and round robin. Needs `make engines`."""
    templates = {"fleet": fleet_template(2), "round_robin": f"{fleet_template(2)} --policy round_robin"}
    if peers:
        templates["smg"] = smg_template(peers)
    uvloop.run(compare_on_vllm(templates, seeds))


def _peer_templates(peers: Path | None, dynamo_settings: Sequence[str]) -> dict[str, str]:
    if not peers:
        if dynamo_settings:
            raise click.UsageError("--dynamo needs --peers")
        return {}
    settings = DYNAMO_SETTINGS | {f"dynamo {values}": values for values in dynamo_settings}
    dynamos = {name: dynamo_template(peers, ENGINE, values) for name, values in settings.items()}
    return {"smg": smg_template(peers), **dynamos}


if __name__ == "__main__":
    try:
        main()
    except (GatewayError, TraceError) as error:
        raise SystemExit(f"Error: {error}") from None
