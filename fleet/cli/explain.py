"""`fleetctl explain`."""

import itertools
import json
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import click
from rich.console import RenderableType

from fleet.cli.connect import coordinator_call, fleet_target
from fleet.cli.tables import new_table, plain, show
from ipc.causes import CLIENT_LEFT
from ipc.rundir import RunDir

_PHASES = {"frontend": "in the frontend", "retries": "failed attempts", "worker": "on the worker"}


@click.command()
@click.argument("request_id")
@click.option("--json", "as_json", is_flag=True, help="Print what the coordinator's /explain/ID serves.")
@fleet_target
def explain(run_dir: RunDir, request_id: str, as_json: bool) -> None:
    """Show how a recent request ended, where its time went, and why it went to its worker.

    REQUEST_ID is the x-request-id that its client sent, or the x-fleet-request-id of its reply.
    """
    explanation = coordinator_call(run_dir, "GET", f"/explain/{quote(request_id.strip(), safe='', errors='replace')}")
    if as_json:
        click.echo(json.dumps(explanation, indent=2))
        return
    if "phases" not in explanation:
        raise click.ClickException("the running coordinator is of an earlier release; reload the fleet, or add --json")
    show(_summary(explanation))
    # A request that waits for a restart asks for a worker at every tick. Equal answers are shown once.
    for lines, _ in itertools.groupby(list(_selection(selection)) for selection in explanation["selections"]):
        show(["", *lines])


def _summary(request: dict[str, Any]) -> Iterator[RenderableType]:
    model = f" for {request['model']}" if request["model"] else ""
    yield plain(f"Request {request['request_id']}{model}: {_verdict(request)}", "bold")
    if request["message"]:
        yield plain(f"{'Message' if request['cause'] else 'Last failed attempt'}: {request['message']}")
    facts = {
        "Arrived": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(request["started_at"])),
        "route": request["route"],
        "key": request["key"],
        "worker": request["worker"],
        "client's id": request["client_request_id"],
    }
    yield plain("; ".join(f"{name} {value}" for name, value in facts.items() if value))
    if request["same_client_id"]:
        yield plain(f"Earlier requests with that id: {', '.join(request['same_client_id'])}")
    phases = {_PHASES.get(phase["name"], phase["name"]): phase["seconds"] for phase in request["phases"]}
    phases["total"] = sum(phases.values())
    yield plain("Time: " + ", ".join(f"{name} {seconds * 1000:,.1f} ms" for name, seconds in phases.items()))


def _verdict(request: dict[str, Any]) -> str:
    status = request["status"]
    if status is None:
        return str(request["timeline"]["outcome"])
    if status == CLIENT_LEFT:
        return f"{status}, the client hung up"
    return f"{status}, {request['cause']} ({request['cause_text']})" if request["cause"] else f"{status}, ok"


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
