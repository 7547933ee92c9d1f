"""`fleetctl simulate`."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from coordinator.routing.policies.loading import BUILT_IN, PolicyError, check_policy
from fleet.bench.simulate.cluster import Scaling
from fleet.bench.simulate.engine import EngineModel
from fleet.bench.simulate.plot import svg_plot, terminal_plot
from fleet.bench.simulate.replay import Replay, Result
from fleet.bench.trace import BLOCK_TOKENS, TraceError, read_trace, swept
from fleet.cli.numbers import POSITIVE, Finite
from fleet.cli.tables import new_table, plain, show
from fleet.schema.replicas import DEFAULT_IDLE_TIMEOUT
from ipc.plugins import add_plugin_dirs, holds_plugin

_ENGINE = EngineModel()


@click.command(context_settings={"show_default": True})
@click.argument("trace", type=click.Path(path_type=Path))
@click.option("--policy", "policies", metavar="NAME", multiple=True, help="Repeatable.  [default: all built in]")
@click.option("--workers", type=click.IntRange(1, 4096), default=8)
@click.option(
    "--min-workers",
    type=click.IntRange(1, 4096),
    help="Let the count follow the load, from this up to --workers, and compare it with a count fixed at its peak.",
)
@click.option("--start-seconds", type=Finite(0), default=60, help="With --min-workers: what a worker takes to start.")
@click.option("--idle-timeout", type=POSITIVE, default=DEFAULT_IDLE_TIMEOUT, help="With --min-workers: as the setting.")
@click.option(
    "--sweep", type=Finite(0.01, 1), default=1, help="Let the rate rise from this share of its own, and fall."
)
@click.option("--cache-tokens", type=click.IntRange(0), default=_ENGINE.cache_tokens, help="Each worker's cache.")
@click.option("--prefill-rate", type=POSITIVE, default=_ENGINE.prefill_rate, help="Prompt tokens a second.")
@click.option("--decode-rate", type=POSITIVE, default=_ENGINE.decode_rate, help="Tokens a second of a lone stream.")
@click.option("--slowdown", type=Finite(0), default=_ENGINE.slowdown, help="What each further stream adds to a step.")
@click.option("--prefill-chunk", type=click.IntRange(0), default=0, help="Prompt tokens that a step waits for.")
@click.option("--worker-speeds", metavar="A,B,...", default="1", help="Relative speeds, dealt out to workers in turn.")
@click.option("--speed", type=POSITIVE, default=1, help="Let requests arrive this many times faster.")
@click.option("--requests", type=click.IntRange(1), help="Only the first so many.")
@click.option("--block-tokens", type=click.IntRange(1), default=BLOCK_TOKENS, help="Tokens to each of `hash_ids`.")
@click.option("--stream/--no-stream", default=True, help="Whether the router sees first tokens.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Also write the plot here, as SVG.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON, with times in seconds.")
def simulate(
    trace: Path,
    policies: Sequence[str],
    workers: int,
    min_workers: int | None,
    start_seconds: float,
    idle_timeout: float,
    sweep: float,
    cache_tokens: int,
    prefill_rate: float,
    decode_rate: float,
    slowdown: float,
    prefill_chunk: int,
    worker_speeds: str,
    speed: float,
    requests: int | None,
    block_tokens: int,
    stream: bool,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Compare routing policies on a trace, or run the autoscaler on it, in virtual time.

    TRACE is in Mooncake's format: JSON lines with timestamp (ms), input_length, output_length and hash_ids.
    """
    policies = list(dict.fromkeys(policies or (["cache_aware"] if min_workers else BUILT_IN)))
    if min_workers and min_workers > workers:
        raise click.BadParameter(f"it is above --workers, {workers}", param_hint="--min-workers")
    try:
        speeds = [POSITIVE.convert(text, None, None) for text in worker_speeds.split(",")]
    except click.BadParameter as error:
        raise click.BadParameter(error.message, param_hint="--worker-speeds") from None
    if plot and plot.suffix.lower() != ".svg":
        raise click.BadParameter("the plot is SVG, so its name must end in .svg", param_hint="--plot")
    try:
        add_plugin_dirs(os.getcwd() for policy in policies if holds_plugin(os.getcwd(), policy))
        for policy in policies:
            check_policy(policy)
        rows = swept(read_trace(trace, requests), sweep)
    except (PolicyError, TraceError) as error:
        raise click.ClickException(str(error)) from None
    engine = EngineModel(cache_tokens=cache_tokens, slowdown=slowdown, prefill_chunk=prefill_chunk)
    engines = [
        replace(engine, prefill_rate=prefill_rate * factor, decode_rate=decode_rate * factor)
        for factor in (speeds * workers)[:workers]
    ]
    replay = Replay(rows, block_tokens, speed)
    results = []
    for policy in policies:
        if min_workers:
            scaling = Scaling(least=min_workers, start_seconds=start_seconds, idle_timeout=idle_timeout)
            scaled = replay.run(policy, engines, stream, scaling)
            fixed = replay.run(policy, engines[: scaled.peak_workers], stream)
            results += [scaled, replace(fixed, policy=f"{policy}, fixed")]
        else:
            results.append(replay.run(policy, engines, stream))
    if as_json:
        report = {"requests": len(rows), "workers": workers, "policies": {r.policy: r.summary() for r in results}}
        click.echo(json.dumps(report, indent=2))
    else:
        count = f"{min_workers} to {workers}" if min_workers else workers
        click.echo(f"{len(rows):,} requests in {rows[-1].timestamp / 1000 / speed:,.0f} s on {count} workers\n")
        _show(results)
        for scaled, fixed in zip(results[::2], results[1::2], strict=True) if min_workers else ():
            click.echo(_comparison(scaled, fixed))
    if plot:
        try:
            plot.write_text(svg_plot(results), encoding="utf-8")
        except OSError as error:
            raise click.ClickException(f"cannot write {plot}: {error.strerror}") from None


def _comparison(scaled: Result, fixed: Result) -> str:
    cost = scaled.replica_seconds / (fixed.replica_seconds or 1)
    slowdown = scaled.summary()["ttft_p99"] / (fixed.summary()["ttft_p99"] or 1)
    return (
        f"\n{scaled.policy} started {len(scaled.requests_per_worker)} workers. "
        f"Against {scaled.peak_workers} fixed ones, its peak, it took {cost:.2f} of the replica-seconds "
        f"and {slowdown:.2f} times the p99 time to first token."
    )


def _show(results: Sequence[Result]) -> None:
    table = new_table("POLICY", ">HITS", ">TTFT MEAN", ">P50", ">P99", ">ITL MEAN", ">P99", ">BUSIEST", "", wrap=True)
    for result in results:
        summary = result.summary()
        table.add_row(
            plain(result.policy),
            f"{summary['cache_hits']:.1%}",
            *(f"{summary[name]:.2f} s" for name in ("ttft_mean", "ttft_p50", "ttft_p99")),
            *(f"{summary[name] * 1000:.1f} ms" for name in ("itl_mean", "itl_p99")),
            f"{summary['busiest_share']:.1%}",
        )
    show([table])
    click.echo("\n".join(("", *terminal_plot(results))))
