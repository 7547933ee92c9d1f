"""`fleetctl simulate`."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from coordinator.routing.policies.loading import BUILT_IN, PolicyError, check_policy
from fleet.bench.simulate.engine import EngineModel
from fleet.bench.simulate.plot import svg_plot, terminal_plot
from fleet.bench.simulate.replay import Replay, Result
from fleet.bench.trace import BLOCK_TOKENS, TraceError, read_trace
from fleet.cli.numbers import POSITIVE, Finite
from fleet.cli.tables import new_table, plain, show
from ipc.plugins import add_plugin_dirs, holds_plugin

_ENGINE = EngineModel()


@click.command(context_settings={"show_default": True})
@click.argument("trace", type=click.Path(path_type=Path))
@click.option("--policy", "policies", metavar="NAME", multiple=True, help="Repeatable.  [default: all built in]")
@click.option("--workers", type=click.IntRange(1, 4096), default=8)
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
    """Compare routing policies on a trace, in virtual time.

    TRACE is in Mooncake's format: JSON lines with timestamp (ms), input_length, output_length and hash_ids.
    """
    policies = list(dict.fromkeys(policies or BUILT_IN))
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
        rows = read_trace(trace, requests)
    except (PolicyError, TraceError) as error:
        raise click.ClickException(str(error)) from None
    engine = EngineModel(cache_tokens=cache_tokens, slowdown=slowdown, prefill_chunk=prefill_chunk)
    engines = [
        replace(engine, prefill_rate=prefill_rate * factor, decode_rate=decode_rate * factor)
        for factor in (speeds * workers)[:workers]
    ]
    replay = Replay(rows, block_tokens, speed)
    results = [replay.run(policy, engines, stream) for policy in policies]
    if as_json:
        report = {"requests": len(rows), "workers": workers, "policies": {r.policy: r.summary() for r in results}}
        click.echo(json.dumps(report, indent=2))
    else:
        click.echo(f"{len(rows):,} requests in {rows[-1].timestamp / 1000 / speed:,.0f} s on {workers} workers\n")
        _show(results)
    if plot:
        try:
            plot.write_text(svg_plot(results), encoding="utf-8")
        except OSError as error:
            raise click.ClickException(f"cannot write {plot}: {error.strerror}") from None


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
