"""`fleetctl reload`."""

import click

from fleet.cli.connect import fleet_target, supervisor_call
from ipc.control import Reload
from ipc.rundir import RunDir


@click.command()
@fleet_target
def reload(run_dir: RunDir) -> None:
    """Apply changed settings, losing no request.

    It waits for the outcome. If the settings are wrong or a new process cannot start, the fleet goes on as before.
    """
    supervisor_call(run_dir, Reload())
    click.echo("The fleet has reloaded.")
