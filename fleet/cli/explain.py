"""`fleetctl explain`."""

import json
from collections.abc import Iterator
from typing import Any

import click
from rich.console import RenderableType

from fleet.cli.connect import coordinator_call, fleet_target
from fleet.cli.tables import new_table, plain, show
from ipc.rundir import RunDir

_PHASES = ("queue", "prefill", "transfer", "decode", "total")


@click.command()
@click.argument("request_id")
@click.option("--json", "as_json", is_flag=True, help="Print what the coordinator's /explain/ID serves.")
@fleet_target
def explain(run_dir: RunDir, request_id: str, as_json: bool) -> None:
    """Show why a recent request went to its worker.

    REQUEST_ID is the number in its reply's x-fleet-request-id header.
    """
    request_id = request_id.strip()
    if not (request_id.isascii() and request_id.isdigit()):
        raise click.BadParameter("it must be the number in a reply's x-fleet-request-id", param_hint="REQUEST_ID")
    explanation = coordinator_call(run_dir, "GET", f"/explain/{request_id}")
    if as_json:
        click.echo(json.dumps(explanation, indent=2))
        return
    timeline = explanation["timeline"]
    title = plain(f"Request {explanation['request_id']} for {timeline['model']}: {timeline['outcome']}", "bold")
    phases = (f"{phase} {timeline[phase] * 1000:,.1f} ms" for phase in _PHASES if timeline[phase] is not None)
    show([title, plain(", ".join(phases))])
    for selection in explanation["selections"]:
        show(["", *_selection(selection)])


def _selection(selection: dict[str, Any]) -> Iterator[RenderableType]:
    leg = {"any": "", "context": " for the prefill", "generation": " for the decode"}[selection["role"]]
    if selection["worker"] is None:
        yield plain(f"No worker{leg}: {selection['reason'] or selection['outcome']}")
        return
    scored = any(candidate["score"] is not None for candidate in selection["candidates"])
    reason = selection["reason"] or ("the lowest score" if scored else "")
    choice = f"{selection['policy']} chose {selection['worker']}{leg}"
    yield plain(f"{choice}: {reason}" if reason else choice)
    facts = [f"About {selection['prompt_tokens']:,} prompt tokens", f"outcome {selection['outcome']}"]
    if selection["reported_cached_share"] is not None:
        facts.append(f"the worker reported {selection['reported_cached_share']:.0%} cached")
    if selection["excluded"]:
        facts.append(f"already tried {', '.join(selection['excluded'])}")
    yield plain("; ".join(facts))
    table = new_table("WORKER", ">CACHED", ">IN FLIGHT", ">PENDING TOKENS", ">SCORE", "", wrap=True)
    for candidate in selection["candidates"]:
        table.add_row(
            plain(candidate["worker"]),
            f"{candidate['cached_share']:.0%}",
            str(candidate["in_flight"]),
            f"{candidate['pending_tokens']:,}",
            "-" if candidate["score"] is None else f"{candidate['score']:,.0f}",
            "chosen" if candidate["chosen"] else "",
            style="green" if candidate["chosen"] else None,
        )
    yield table
