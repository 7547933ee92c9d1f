"""`fleetctl restart`."""

import click

from fleet.cli.connect import fleet_target, require_feature, supervisor_call
from ipc.control import RestartProcess
from ipc.logs import printable
from ipc.rundir import RunDir


@click.command()
@click.argument("name")
@fleet_target
def restart(run_dir: RunDir, name: str) -> None:
    """Drain a process and start it again, losing no request.

    NAME is a process in `fleetctl status`. A model, an entry of `engines` or a role such as `frontend` stands for all
    its processes, which restart one at a time. It waits until the last is ready, or until one cannot start.
    """
    require_feature(run_dir, "restarts_processes")
    supervisor_call(run_dir, RestartProcess(name))
    click.echo(f"{printable(name)} has restarted.")
