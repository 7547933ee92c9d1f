"""`fleetctl bench`."""

import contextlib
import json
import secrets
from pathlib import Path
from typing import Any

import click
import uvloop
from click.core import ParameterSource
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from fleet.bench.load import LoadError, Measurements, Prompts, Target, run_load
from fleet.bench.trace import BLOCK_TOKENS, TraceError, read_trace, synthetic_trace
from fleet.cli.numbers import POSITIVE
from fleet.cli.tables import new_table, plain
from ipc.addresses import AddressError, parse_addresses

_REQUESTS = 100
_CLOSED_LOOP_STREAMS = 8
_OPEN_LOOP_STREAMS = 1000
_SYNTHETIC_BLOCK_TOKENS = 16
_SYNTHETIC_OPTIONS = ("rate", "input_tokens", "output_tokens", "prefix_tokens", "prefixes")
_TOKENS = click.IntRange(1, 2**22)


@click.command(context_settings={"show_default": True})
@click.argument("url")
@click.option("--model", help="[default: the first that the server lists]")
@click.option("--api", type=click.Choice(["chat", "completions"]), default="chat")
@click.option("--api-key", envvar="BENCH_API_KEY", show_envvar=True)
@click.option("--requests", type=click.IntRange(1), help=f"[default: {_REQUESTS}, or the whole trace]")
@click.option("--concurrency", type=click.IntRange(1), help="Streams at once.  [default: 8; 1000 with a rate or trace]")
@click.option("--rate", type=POSITIVE, help="Requests a second, at random times.  [default: as streams end]")
@click.option("--input-tokens", type=_TOKENS, default=256, help="Of each prompt's own.")
@click.option("--output-tokens", type=_TOKENS, default=64)
@click.option("--prefix-tokens", type=click.IntRange(0, 2**22), default=0, help="Of a shared prefix before those.")
@click.option("--prefixes", type=click.IntRange(1, 2**16), default=1, help="How many such prefixes there are.")
@click.option("--trace", type=click.Path(path_type=Path), help="Replay this Mooncake-format trace instead.")
@click.option("--speed", type=POSITIVE, default=1, help="Replay it this many times faster.")
@click.option("--ignore-eos", is_flag=True, help="Ask for every output token; not all servers take it.")
@click.option("--seed", type=int, help="Repeats the prompts.  [default: new ones, which no cache holds]")
@click.option("--timeout", type=POSITIVE, default=Target.timeout, help="Seconds of silence that fail a request.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON, with times in seconds.")
@click.pass_context
def bench(
    context: click.Context,
    /,
    url: str,
    model: str | None,
    api: str,
    api_key: str | None,
    requests: int | None,
    concurrency: int | None,
    rate: float | None,
    trace: Path | None,
    speed: float,
    ignore_eos: bool,
    seed: int | None,
    timeout: float,
    as_json: bool,
    **lengths: int,
) -> None:
    """Put load on any OpenAI-compatible server and time its replies. Exits with 1 if a request fails."""
    for name in _SYNTHETIC_OPTIONS if trace else ("speed",):
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name.replace('_', '-')} {'does not go with' if trace else 'needs'} --trace")
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise click.BadParameter("it must be printable ASCII", param_hint="--api-key")
    seed = secrets.randbits(32) if seed is None else seed
    try:
        address, *others = parse_addresses(url)
        if others or address.dp_rank is not None:
            raise AddressError(f"{url!r} must name one server")
        if trace:
            rows = read_trace(trace, requests)
            prompts = Prompts(BLOCK_TOKENS, seed)
            time_scale = speed
        else:
            block = _SYNTHETIC_BLOCK_TOKENS
            rows = synthetic_trace(requests or _REQUESTS, rate or 1, spread=0, block_tokens=block, seed=seed, **lengths)
            prompts = Prompts(block, seed)
            time_scale = 1 if rate else 0
    except (AddressError, TraceError) as error:
        raise click.ClickException(str(error)) from None
    target = Target(
        url=address.url, model=model, chat=api == "chat", api_key=api_key, ignore_eos=ignore_eos, timeout=timeout
    )
    measurements = Measurements()
    errors = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # An interrupted run still shows what it measured.
    with contextlib.suppress(KeyboardInterrupt), Progress(*columns, console=errors, refresh_per_second=4) as progress:
        bar = progress.add_task("Requests", total=len(rows))
        load = run_load(
            target,
            rows,
            prompts,
            measurements,
            concurrency=concurrency or (_OPEN_LOOP_STREAMS if time_scale else _CLOSED_LOOP_STREAMS),
            time_scale=time_scale,
            on_reply=lambda: progress.advance(bar),
        )
        try:
            uvloop.run(load)
        except LoadError as error:
            progress.remove_task(bar)
            raise click.ClickException(str(plain(error))) from None
    summary = measurements.summary()
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        _show(summary)
    context.exit(0 if summary["succeeded"] == len(rows) else 1)


def _show(summary: dict[str, Any]) -> None:
    console = Console(highlight=False)
    console.print(
        f"{summary['succeeded']:,} requests succeeded and {summary['failed']:,} failed in {summary['seconds']:.1f} s"
    )
    for cause, count in summary["failures"].items():
        console.print(plain(f"  {count} x {cause}", "red"))
    if not summary["succeeded"]:
        return
    console.print(
        f"Throughput: {summary['requests_per_second']:,.1f} requests/s, "
        f"{summary['output_tokens_per_second']:,.0f} output tokens/s\n"
        f"Prompts: {summary['prompt_tokens_per_second']:,.0f} tokens/s, {summary['cache_hits']:.0%} cached\n"
    )
    table = new_table("MILLISECONDS", ">MEAN", ">P50", ">P90", ">P99", "", wrap=True)
    for name, label in ("ttft", "Time to first token"), ("itl", "Inter-token time"), ("duration", "Whole request"):
        if summary[name]:
            table.add_row(label, *(f"{seconds * 1000:,.1f}" for seconds in summary[name].values()))
    console.print(table)
