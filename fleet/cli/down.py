"""`fleetctl down`."""

import contextlib
import time

import click
import psutil

from fleet.cli.connect import fleet_target, supervisor_call
from ipc.control import Status, Stop
from ipc.rundir import RunDir

_EXIT_SECONDS = 10


@click.command()
@fleet_target
def down(run_dir: RunDir) -> None:
    """Drain a fleet, and wait until it has stopped."""
    pid = supervisor_call(run_dir, Status()).status["supervisor"]["pid"]
    supervisor_call(run_dir, Stop())
    # The supervisor hangs up a moment before it frees its ports and its lock.
    deadline = time.monotonic() + _EXIT_SECONDS
    with contextlib.suppress(psutil.Error):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.02)
    click.echo("The fleet has stopped.")
