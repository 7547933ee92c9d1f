"""`fleetctl workers`: list, add, drain, resume and remove workers at run time."""

import json
import os
import time
from typing import Any, get_args
from urllib.parse import quote

import click

from fleet.cli.connect import coordinator_call, fleet_target
from fleet.cli.numbers import Finite
from fleet.cli.tables import show
from fleet.cli.worker_table import worker_table
from ipc.rundir import RunDir
from ipc.workers import Dialect, EngineName


@click.group()
def workers() -> None:
    """List, add, drain and remove workers. Changes last until the fleet stops."""


@workers.command("list")
@fleet_target
@click.option("--json", "as_json", is_flag=True, help="Print what GET /workers gives.")
def list_workers(run_dir: RunDir, as_json: bool) -> None:
    """Show every worker, with its address and load."""
    listing = coordinator_call(run_dir, "GET", "/workers")
    if as_json:
        click.echo(json.dumps(listing, indent=2))
    else:
        show([worker_table(listing["workers"], addresses=True)])


@workers.command()
@click.argument("url")
@fleet_target
@click.option("--role", type=click.Choice(["any", "prefill", "decode"]), help="Its part in disaggregation.")
@click.option("--id", metavar="NAME", help="Its name in status and metrics. By default, host:port.")
@click.option(
    "--model", "models", metavar="NAME", multiple=True, help="A model that it serves. By default, it is asked."
)
@click.option("--api-key-env", metavar="VARIABLE", help="The environment variable that holds the engine's key.")
@click.option(
    "--ca-file", type=click.Path(exists=True, dir_okay=False, resolve_path=True), help="PEM certificates to trust."
)
@click.option("--max-in-flight", type=click.IntRange(1), help="Its own limit on requests in flight.")
@click.option("--engine", type=click.Choice(get_args(EngineName)), help="Which engine it is. Detected by default.")
@click.option("--dialect", type=click.Choice(get_args(Dialect)), help="By default, the fleet's.")
@click.option(
    "--dp-aware/--no-dp-aware", default=None, help="Add one worker per DP rank. By default, as the fleet does."
)
@click.option("--bootstrap-port", type=click.IntRange(1, 65535), help="A prefill engine's bootstrap port.")
def add(run_dir: RunDir, api_key_env: str | None, **fields: Any) -> None:
    """Add the engine at URL. It gets requests once it answers a probe."""
    if api_key_env:
        fields["api_key"] = os.environ.get(api_key_env, "").strip()
        if not fields["api_key"]:
            raise click.ClickException(f"the environment variable {api_key_env} is not set")
    body = {name: value for name, value in fields.items() if value not in (None, ())}
    _report("added", coordinator_call(run_dir, "POST", "/workers", body))


@workers.command()
@click.argument("worker")
@fleet_target
@click.option("--wait", type=Finite(0), metavar="SECONDS", help="Wait this long for its requests to end.")
def drain(run_dir: RunDir, worker: str, wait: float | None) -> None:
    """Give WORKER no new requests. Those that it has go on."""
    ids = _report("draining", coordinator_call(run_dir, "POST", f"{_path(worker)}/drain"))
    if wait is None:
        return
    deadline = time.monotonic() + wait
    while held := sum(
        w["in_flight"] for w in coordinator_call(run_dir, "GET", "/workers")["workers"] if w["id"] in ids
    ):
        if time.monotonic() >= deadline:
            raise click.ClickException(f"{worker} still has {held} in flight after {wait:g} s, and goes on draining")
        time.sleep(0.2)
    click.echo(f"drained {worker}")


@workers.command()
@click.argument("worker")
@fleet_target
def resume(run_dir: RunDir, worker: str) -> None:
    """Give a drained WORKER requests again."""
    _report("resumed", coordinator_call(run_dir, "POST", f"{_path(worker)}/resume"))


@workers.command()
@click.argument("worker")
@fleet_target
def remove(run_dir: RunDir, worker: str) -> None:
    """Take WORKER out of the fleet. Requests that it has go on."""
    _report("removed", coordinator_call(run_dir, "DELETE", _path(worker)))


def _path(worker: str) -> str:
    return f"/workers/{quote(worker, safe='', errors='replace')}"


def _report(verb: str, reply: dict[str, Any]) -> list[str]:
    ids = [worker["id"] for worker in reply["workers"]]
    for name in ids:
        click.echo(f"{verb} {name}")
    return ids
