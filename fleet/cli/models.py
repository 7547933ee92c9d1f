"""`fleetctl models`."""

import json
from collections.abc import Iterable
from typing import Any

import click
from rich.table import Table

from fleet.cli.connect import coordinator_call, fleet_target, require_feature, supervisor_call
from fleet.cli.tables import new_table, plain, show, state_text
from fleet.schema.sizes import size_text
from ipc.control import LoadModel, Reload, UnloadModel
from ipc.logs import printable
from ipc.rundir import RunDir


@click.command()
@click.argument("action", type=click.Choice(["list", "load", "unload", "apply"]), default="list", metavar="[ACTION]")
@click.argument("name", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
@fleet_target
def models(run_dir: RunDir, action: str, name: str | None, as_json: bool) -> None:
    """List the models with their states, or change which are loaded.

    \b
    load NAME     Start a model or an adapter now, and wait until it is ready.
    unload NAME   Drain and stop it. Its next request loads it again.
    apply         Take new models, aliases and fallbacks from the settings, and keep the frontends.
    """
    if (name is None) == (action in ("load", "unload")):
        raise click.UsageError(f"`{action}` takes {'no' if name else 'a'} model's name")
    if action == "list":
        states = coordinator_call(run_dir, "GET", "/status").get("model_states", [])
        if as_json:
            click.echo(json.dumps({"models": states}, indent=2))
        else:
            show([model_table(states) if states else "No model is known yet."])
        return
    require_feature(run_dir, "scales_models")
    if name is None:
        supervisor_call(run_dir, Reload(only_changes=True))
        click.echo("The settings are applied.")
    else:
        supervisor_call(run_dir, LoadModel(name) if action == "load" else UnloadModel(name))
        click.echo(f"{printable(name)} is {action}ed.")


def model_table(states: Iterable[dict[str, Any]]) -> Table:
    table = new_table("MODEL", "STATE", ">WORKERS", "REPLICAS", ">MEMORY", ">START", "DETAIL", wrap=True)
    for model in states:
        groups = model["groups"]
        memory = sum(group["memory"] * group["replicas"] for group in groups)
        start = max((group["start_seconds"] or 0 for group in groups), default=0)
        table.add_row(
            plain(model["name"]),
            state_text(model["state"]),
            plain(model["healthy_workers"]),
            plain(", ".join(map(_replicas, groups)) or None),
            plain(size_text(memory) if memory else None),
            plain(f"{start:.1f} s" if start else None),
            plain(model["detail"]),
        )
    return table


def _replicas(group: dict[str, Any]) -> str:
    least, most = group["min_replicas"], group["max_replicas"]
    return f"{group['name']}: {group['ready']}/{group['replicas']}" + (f" ({least}-{most})" if least < most else "")
