"""`fleetctl upgrade`."""

import click

from fleet.cli.connect import fleet_target, supervisor_call
from ipc.control import UPGRADE_COUNTS, Scale, Status, Upgrade
from ipc.rundir import RunDir

_SILENCE_SECONDS = 120  # The supervisor sends nothing while its new code loads.


@click.command()
@fleet_target
def upgrade(run_dir: RunDir) -> None:
    """Move all of Fleet's processes to the installed code, losing no request.

    The supervisor keeps its pid, HTTP engines keep running, and the settings stay as they are. The new code is tried
    first: if it cannot start, the fleet goes on as before.
    """
    if supervisor_call(run_dir, Status()).status["supervisor"].get("upgrades"):
        supervisor_call(run_dir, Upgrade(), _SILENCE_SECONDS)
        version = supervisor_call(run_dir, Status()).status["supervisor"]["version"]
        click.echo(f"The fleet has upgraded to {version or 'the installed code'}.")
    else:
        supervisor_call(run_dir, Scale(UPGRADE_COUNTS))
        click.echo("The fleet has upgraded, except for its supervisor.")
        click.echo(
            "The supervisor is of an earlier release, which cannot replace itself. "
            "It stays on its old code until you restart the fleet."
        )
