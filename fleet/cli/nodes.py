"""`fleetctl nodes`."""

import json

import click

from fleet.cli.connect import coordinator_call, fleet_target
from fleet.cli.tables import new_table, plain, show
from ipc.rundir import RunDir


@click.group()
def nodes() -> None:
    """List a cluster's nodes, and free the ids of retired ones."""


@nodes.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print what the coordinator's /nodes serves.")
@fleet_target
def list_nodes(run_dir: RunDir, as_json: bool) -> None:
    """Show every node that holds an id, running or not."""
    listing = _call(run_dir, "GET", "/nodes")
    if as_json:
        click.echo(json.dumps(listing, indent=2))
        return
    table = new_table(">ID", "STATE", "HOST", wrap=True)
    for node in listing["nodes"]:
        table.add_row(plain(node["id"]), plain(node["state"]), plain(node["host"]))
    show([table])


@nodes.command()
@click.argument("node", metavar="ID", type=click.IntRange(min=0))
@fleet_target
def release(run_dir: RunDir, node: int) -> None:
    """Free the id of a node that is gone for good, so that a new node can take it.

    Never do this to a node that is only cut off: it goes on serving under its id.
    """
    _call(run_dir, "DELETE", f"/nodes/{node}")
    click.echo(f"Node id {node} is free.")


def _call(run_dir: RunDir, method: str, path: str) -> dict[str, list[dict[str, object]]]:
    if "cluster" not in coordinator_call(run_dir, "GET", "/status"):
        raise click.ClickException("this fleet is not a node of a cluster")
    reply: dict[str, list[dict[str, object]]] = coordinator_call(run_dir, method, path)
    return reply
